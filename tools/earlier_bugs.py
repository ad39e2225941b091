"""Model-written bugs in the form of blind_bugs.py. The generator was tuned on these."""

from bug_list import Bug

# These change a sharded result alone, so generated cases can show them.
SHARDED = {
    "planner": [
        Bug(
            "uneven-blocks-taken-to-nest",
            "layout/redistribute.py",
            "if after not in ends or (before and after and before != after):",
            "if after not in ends:",
        ),
        Bug(
            "sum-stays-pending-beside-other-layouts",
            "planner/partition.py",
            "if layout.partial and not others:",
            "if layout.partial:",
        ),
        Bug(
            "follower-adopts-an-uneven-split-that-it-cannot-take",
            "planner/placement.py",
            '(split == "even" or rule.needs_even(factor))',
            'split == "even"',
        ),
        Bug(
            "optimizer-shards-on-a-used-axis",
            "planner/optimizer_shards.py",
            "[axis.size * axis.stride for axis in used]",
            "[axis.stride for axis in used]",
        ),
        Bug(
            "mean-counts-the-optimizer-s-copies",
            "planner/partition.py",
            "return self.as_used(leaf.like).copies",
            "return self.home(leaf.like).copies",
        ),
        Bug(
            "halo-from-the-input-s-spans",
            "planner/placement.py",
            "spans = layout.spans(dim, rule.sizes[tie.factor])",
            "spans = layout.spans(dim, size)",
        ),
        Bug(
            "fetch-ignores-explicit-ranges",
            "planner/lower.py",
            "(now.dims == layout.dims and now == layout)",
            "(now.dims, now.partial, now.ranks) == (layout.dims, layout.partial, layout.ranks)",
        ),
    ],
    "bus": [
        Bug(
            "long-reduction-drops-its-tail",
            "bus/collectives.py",
            "range(0, total.size, CHUNK)",
            "range(0, total.size - CHUNK + 1, CHUNK)",
        ),
        Bug("minimum-skips-nan", "bus/collectives.py", '"min": np.minimum', '"min": np.fmin'),
        Bug(
            "large-all-to-all-keeps-its-pieces",
            "bus/simulated.py",
            "for pieces in zip(*sent)]",
            "for pieces in sent]",
        ),
        Bug(
            "exchange-shares-by-shape",
            "bus/simulated.py",
            "key = (block, *[id(",
            "key = (shape, *[id(",
        ),
        Bug(
            "stacked-product-is-a-sum",
            "bus/stacked.py",
            'collective.reduction == "sum" and',
            'collective.reduction in ("sum", "prod") and',
        ),
        Bug(
            "stacked-cut-of-a-late-dimension",
            "bus/stacked.py",
            "math.prod(shape[1 : dim + 1]), count",
            "shape[1], count",
        ),
        Bug(
            "broadcast-from-the-last-rank",
            "bus/simulated.py",
            'parts[0] if kind == "broadcast"',
            'parts[-1] if kind == "broadcast"',
        ),
    ],
    "kernels": [
        Bug("deep-convolution-keeps-its-last-slab", "kernels/conv.py", "min(index, 1)", "0"),
        Bug(
            "split-log-softmax-shifts-by-the-mean",
            "operators/softmax.py",
            "shifted = wide - ReduceMax(True, self.axis)(wide)",
            "shifted = wide - self.total(wide) / x.shape[np.ravel(self.axis)[0]]",
        ),
        Bug(
            "argmax-never-finds-nan",
            "kernels/scan.py",
            " or (value != value and wanted[line] != wanted[line]):",
            ":",
        ),
        Bug(
            "random-offset-without-its-stride",
            "kernels/random.py",
            "[held * stride, start * stride, 1]",
            "[held * stride, start, 1]",
        ),
        Bug(
            "nesterov-adam-looks-ahead-from-the-old-mean",
            "kernels/adaptive.py",
            "m = keep1 * m + take1 * g",
            "m = keep1 * mean[i] + take1 * g",
        ),
        Bug(
            "masked-class-makes-the-loss-nan",
            "kernels/loss.py",
            " if target[i] != 0 else 0.0",
            "",
        ),
        Bug(
            "ascending-sort-reverses-ties",
            "kernels/indexed.py",
            "return i < j",
            "return (i < j) == descending",
        ),
        Bug(
            "integer-maximum-starts-at-zero",
            "operators/reduce.py",
            "ends = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max",
            "ends = 0, np.iinfo(x.dtype).max",
        ),
    ],
}

# Both runs share these, or no comparison sees them, so the test suite has to.
SHARED = {
    "planner": [
        Bug(
            "nested-split-from-the-minor-axis",
            "layout/layout.py",
            "        for axis in axes:\n            sizes = [part",
            "        for axis in reversed(axes):\n            sizes = [part",
        ),
    ],
    "frontend": [
        Bug(
            "loss-scale-falls-below-one",
            "frontend/nn/loss_scale.py",
            "Maximum()(scale / self.scale_factor, 1)",
            "scale / self.scale_factor",
        ),
        Bug(
            "subclass-decay-is-not-scaled",
            "frontend/nn/optim.py",
            "scalar(decay, p.dtype) * self.loss_scale",
            "scalar(decay, p.dtype)",
        ),
        Bug(
            "centralisation-over-one-dimension",
            "frontend/nn/optim.py",
            "ReduceMean(True, tuple(range(1, gradient.ndim)))",
            "ReduceMean(True, 1)",
        ),
        Bug(
            "frozen-statistics-follow-training",
            "frontend/nn/normalization.py",
            "self.training if self.use_batch_statistics is None else self.use_batch_statistics",
            "self.use_batch_statistics or self.training",
        ),
        Bug(
            "max-norm-is-not-squared",
            "frontend/nn/embedding.py",
            "self.max_norm**2)",
            "self.max_norm)",
        ),
        Bug(
            "uneven-gather-s-gradient-as-if-even",
            "tracing/comm.py",
            "start = sum(_sizes(match, dim)[: members.index[self.rank]])",
            "start = data.shape[dim] * members.index[self.rank]",
        ),
        Bug(
            "freezing-a-parameter-goes-unnoticed",
            "tracing/snapshot.py",
            "return found + [parameter.requires_grad for parameter in self._parameters]",
            "return found",
        ),
    ],
}
