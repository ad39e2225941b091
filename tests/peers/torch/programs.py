"""Programs of collectives as data, and what they do on one rank of any backend."""

import numpy as np
import torch
import torch.distributed as dist
from hypothesis import strategies as st

RANKS = 3
GROUPS = [(0, 1, 2), (0, 1), (1, 2), (0, 2)]
REDUCING = ("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_single", "coalesced")
ROOTED = ("broadcast", "reduce", "gather", "scatter", "message")
KINDS = sorted({*REDUCING, *ROOTED, "all_gather", "all_gather_single", "all_to_all", "objects"})

calls = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(KINDS),
        "group": st.integers(0, len(GROUPS) - 1),
        "root": st.integers(0, 1),
        "op": st.sampled_from(["SUM", "MAX", "MIN", "PRODUCT"]),
        "dtype": st.sampled_from(["float32", "float64", "bfloat16", "int64", "int32"]),
        "rows": st.integers(1, 3),
        "later": st.booleans(),
        "seed": st.integers(0, 99),
    }
)
programs = st.lists(calls, min_size=1, max_size=6)


def perform(program, rank, groups):
    """Each call's results. Small whole numbers make every order of a reduction exact."""
    results, works = [], []
    for call in program:
        if rank in GROUPS[call["group"]]:
            outputs, work = _perform(call, rank, groups[call["group"]])
            results.append(outputs)
            works += [work] if work else []
    for work in works:
        work.wait()
    return [[x.tolist() for x in outputs] for outputs in results]


def _perform(call, rank, group):
    members, kind = GROUPS[call["group"]], call["kind"]
    size, root, op = len(members), members[call["root"]], getattr(dist.ReduceOp, call["op"])
    numbers = np.random.default_rng([call["seed"], rank])

    def tensor(rows=call["rows"]):
        return torch.tensor(numbers.integers(-4, 5, (rows, 2))).to(getattr(torch, call["dtype"]))

    x, parts, whole = tensor(), [tensor() for _ in members], tensor(size * call["rows"])
    at_root, options = parts if rank == root else None, {"group": group, "async_op": call["later"]}
    if kind == "objects":
        dist.all_gather_object(found := [None] * size, x, group)
        return found, None
    if kind == "message":
        other = members[call["root"] - 1]
        if rank in (root, other):
            dist.send(x, other, group) if rank == root else dist.recv(x, root, group)
        return [x], None
    if kind == "all_to_all":
        rows = np.random.default_rng(call["seed"]).integers(0, 3, (size, size)) + call["rows"] - 1
        sent, received = rows[members.index(rank)].tolist(), rows[:, members.index(rank)].tolist()
        x = tensor(sum(received))
        return [x], dist.all_to_all_single(x, tensor(sum(sent)), received, sent, **options)
    outputs, function, *arguments = {
        "all_reduce": ([x], dist.all_reduce, x, op),
        "coalesced": (parts, dist.all_reduce_coalesced, parts, op),
        "reduce": ([x] if rank == root else [], dist.reduce, x, root, op),
        "broadcast": ([x], dist.broadcast, x, root),
        "all_gather": (parts, dist.all_gather, parts, x),
        "all_gather_single": ([whole], dist.all_gather_single, whole, x),
        "reduce_scatter": ([x], dist.reduce_scatter, x, parts, op),
        "reduce_scatter_single": ([x], dist.reduce_scatter_single, x, whole, op),
        "gather": (at_root or [], dist.gather, x, at_root, root),
        "scatter": ([x], dist.scatter, x, at_root, root),
    }[kind]
    return outputs, function(*arguments, **options)


def new_groups():
    return [dist.new_group(list(ranks)) for ranks in GROUPS]
