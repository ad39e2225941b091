"""PyTorch forms of the structural and indexing operators."""

import itertools
import math

import torch
from torch.nn import functional as F


def strided_slice(op, x):
    """One entry at a time. PyTorch's slices have no negative steps, so they are index lists."""
    dim, entries = 0, list(enumerate(zip(op.begin, op.end, op.strides)))
    for entry, (begin, end, stride) in entries:
        bit = 1 << entry
        if op.ellipsis_mask & bit:
            dim = x.ndim - sum(not op.new_axis_mask >> i & 1 for i, _ in entries[entry + 1 :])
        elif op.new_axis_mask & bit:
            x, dim = x.unsqueeze(dim), dim + 1
        elif op.shrink_axis_mask & bit:
            x = x.select(dim, begin)
        else:
            span = slice(
                None if op.begin_mask & bit else begin, None if op.end_mask & bit else end, stride
            )
            x, dim = x.index_select(dim, torch.tensor(range(x.shape[dim])[span])), dim + 1
    return x


def box(op, x):
    for dim, (begin, size) in enumerate(zip(op.begin, op.size)):
        x = x.narrow(dim, begin, x.shape[dim] - begin if size == -1 else size)
    return x


def gather(op, x, indices):
    axis = op.axis % x.ndim
    rows = x.index_select(axis, indices.flatten())
    return rows.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def lookup(table, indices):
    inside = (indices >= 0) & (indices < len(table))
    rows = F.embedding(indices * inside, table.reshape(len(table), -1)) * inside[..., None]
    return rows.reshape(indices.shape + table.shape[1:])


def field_lookup(op, table, indices):
    blocks = table.split([field.rows for field in op.fields])
    parts = zip(blocks, indices.chunk(len(blocks), -1), op.fields)
    found = [lookup(block, own - field.origin) for block, own, field in parts]
    return torch.cat(found, indices.ndim - 1)


def to_slots(op, rows):
    parts = rows.split(op.counts, 1)
    return torch.stack([F.pad(x, (0, 0, 0, max(op.counts) - x.shape[1])) for x in parts])


def points(indices):
    return indices.long().unbind(-1)


def segments(reduction, start):
    def form(op, x, ids):
        rows = x.flatten(0, ids.ndim - 1)
        table = x.new_full((op.num_segments, *rows.shape[1:]), getattr(op, "initial", start))
        index = ids.long().reshape(-1, *[1] * (rows.ndim - 1)).expand_as(rows)
        return table.scatter_reduce(0, index, rows, reduction)

    return form


def merged(merge, table, indices, updates):
    """The updates one after another, so that the last of equal indices wins."""
    table, rest = table.clone(), table.shape[indices.shape[-1] :]
    for point, update in zip(indices.reshape(-1, indices.shape[-1]), updates.reshape(-1, *rest)):
        key = tuple(point.tolist())
        table[key] = merge(table[key].clone(), update)
    return table


def scatter_forms():
    merges = {
        "Add": torch.add,
        "Sub": torch.sub,
        "Mul": torch.mul,
        "Div": torch.div,
        "Max": torch.maximum,
        "Min": torch.minimum,
        "Update": lambda old, new: new,
    }
    for name, merge in merges.items():
        yield f"Scatter{name}", lambda op, x, i, u, f=merge: merged(f, x, i[..., None], u)
        for prefix in ("TensorScatter", "ScatterNd"):
            yield prefix + name, lambda op, x, i, u, f=merge: merged(f, x, i, u)
        yield (
            f"Inplace{name}",
            lambda op, x, v, f=merge: merged(f, x, torch.tensor(op.indices)[:, None], v),
        )


def diag_part(op, x):
    shape = x.shape[: x.ndim // 2]
    return x.reshape(math.prod(shape), -1).diagonal().reshape(shape)


FORMS = {
    **dict(scatter_forms()),
    "BroadcastTo": lambda op, x: x.expand(op.shape),
    "Concat": lambda op, *parts: torch.cat(parts, op.axis),
    "Diag": lambda op, x: x.flatten().diag().reshape(x.shape * 2),
    "DiagPart": diag_part,
    "EmbeddingLookup": lambda op, table, indices: lookup(table, indices - op.offset),
    "ExpandDims": lambda op, x: x.unsqueeze(op.axis),
    "FieldLookup": field_lookup,
    "Flatten": lambda op, x: x.reshape(len(x), -1),
    "FromSlots": lambda op, slots: torch.cat([x[:, :n] for x, n in zip(slots, op.counts)], 1),
    "ToSlots": to_slots,
    "Gather": gather,
    "GatherD": lambda op, x, index: x.gather(op.dim, index.long()),
    "GatherNd": lambda op, x, indices: x[points(indices)],
    "MaskedFill": lambda op, x, mask, value: x.masked_fill(mask, value),
    "Pad": lambda op, x: F.pad(x, [*itertools.chain(*op.paddings[::-1])]),
    "ReverseV2": lambda op, x: x.flip(op.axis),
    "ScatterNd": lambda op, i, u: u.new_zeros(op.shape).index_put(points(i), u, accumulate=True),
    "Slice": box,
    "Sort": lambda op, x: x.sort(dim=op.axis, descending=op.descending, stable=True),
    "SparseGatherV2": gather,
    "Split": lambda op, x: x.chunk(op.output_num, op.axis),
    "Squeeze": lambda op, x: x.squeeze(op.axis) if op.axis else x.squeeze(),
    "Stack": lambda op, *parts: torch.stack(parts, op.axis),
    "StridedSlice": strided_slice,
    "Tile": lambda op, x: x.repeat(op.multiples),
    "TopK": lambda op, x: x.topk(op.k),
    "Transpose": lambda op, x: x.permute(op.input_perm),
    "UniformCandidateSampler": None,
    "UnsortedSegmentMax": segments("amax", None),
    "UnsortedSegmentMin": segments("amin", None),
    "UnsortedSegmentProd": segments("prod", 1),
    "UnsortedSegmentSum": segments("sum", 0),
    "Unstack": lambda op, x: x.unbind(op.axis),
}
