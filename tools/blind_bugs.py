"""Bugs that a model wrote, and sorted into two kinds, without reading the generator or the tests.

The generator must not be tuned on them: that would end their use as a measure of its power.
"""

from bug_list import Bug

# fmt: off
# Each changes a sharded result alone, so a comparison with the reference can see it.
SHARDED: dict[str, list[Bug]] = {
    "planner": [
        Bug("reduction-before-exchange-forgets-the-split", "layout/redistribute.py",
            "Layout(source.ranks, source.dims, split=source.split, ranges=source.ranges)",
            "Layout(source.ranks, source.dims, ranges=source.ranges)"),
        Bug("uneven-blocks-taken-to-nest", "layout/redistribute.py",
            "if after not in ends or (before and after and before != after):",
            "if after not in ends:"),
        Bug("short-gather-taken-for-a-broadcast", "layout/redistribute.py",
            "shape[move.joined] == 1:", "shape[move.joined] < ways(move.axes):"),
        Bug("widening-cast-taken-for-narrowing", "planner/pending.py",
            "node.outputs[0].dtype.itemsize > node.inputs[0].dtype.itemsize",
            "node.inputs[0].dtype.itemsize > node.outputs[0].dtype.itemsize"),
        Bug("copies-counted-after-optimizer-sharding", "planner/partition.py",
            "self.as_used(leaf.like).copies", "self.home(leaf.like).copies"),
        Bug("fetch-overlooks-the-stage", "planner/lower.py",
            "(now.dims == layout.dims and now == layout)",
            "(now.dims, now.partial, now.ranges) == (layout.dims, layout.partial, layout.ranges)"),
        Bug("unused-axes-from-unsorted-ones", "planner/optimizer_shards.py",
            "sorted(sum(layout.dims, ()), key=lambda axis: axis.stride)",
            "sum(layout.dims, ())[::-1]"),
        Bug("balanced-split-puts-long-blocks-last", "layout/layout.py",
            "[least + 1] * longer + [least] * (count - longer)",
            "[least] * (count - longer) + [least + 1] * longer"),
    ],
    "bus": [
        Bug("long-reduction-drops-its-last-chunk", "bus/collectives.py",
            "range(0, total.size, CHUNK)", "range(0, total.size - CHUNK + 1, CHUNK)"),
        Bug("minimum-over-ranks-drops-nan", "bus/collectives.py",
            '"min": np.minimum', '"min": np.fmin'),
        Bug("large-all-to-all-keeps-its-own-pieces", "bus/simulated.py",
            "for pieces in zip(*sent)]", "for pieces in sent]"),
        Bug("exchange-shares-blocks-of-one-shape", "bus/simulated.py",
            "key = (block, *[", "key = (*shape, *["),
        Bug("stacked-product-is-summed", "bus/stacked.py",
            'collective.reduction == "sum" and', 'collective.reduction in ("sum", "prod") and'),
        Bug("stacked-cut-taken-to-be-even", "bus/stacked.py",
            "(type(bounds) is not range or bounds[-1] != block.shape[divided + 1])",
            "bounds[-1] != block.shape[divided + 1]"),
    ],
    "kernels": [
        Bug("softmax-peak-skips-one-of-the-tail", "kernels/softmax.py",
            "for i in range(n):\n        rank =",
            "for i in range(n - (n % 4 > 0 and n > 1)):\n        rank ="),
        Bug("max-pool-passes-over-nan", "kernels/pool.py",
            "(held == held) & (not value <= held)", "value > held"),
        Bug("average-pool-gradient-counts-local-rows", "kernels/pool.py",
            "upstream[j] / (tall * wide)", "upstream[j] / (max(bottom - top, 1) * wide)"),
        Bug("layer-norm-restarts-a-long-beta", "kernels/norm.py",
            "at(beta, start % gamma.size)", "at(beta, 0)"),
        Bug("convolution-keeps-only-its-last-slab", "kernels/conv.py",
            "min(index, 1), *tile.y[:2])", "0, *tile.y[:2])"),
        Bug("random-strides-from-the-shard", "kernels/random.py",
            "stride *= size", "stride *= held"),
        Bug("integer-maximum-starts-at-zero", "operators/reduce.py",
            "ends = np.iinfo(x.dtype).min,", "ends = 0,"),
    ],
    "frontend": [
        Bug("own-rows-are-dealt-in-turn", "frontend/calling.py",
            "whole.reshape(devices, -1, *whole.shape[1:])[index]", "whole[index::devices]"),
        Bug("published-parameters-bind-late", "tracing/stepping.py",
            "partial(_whole, run.params[name])", "lambda: _whole(run.params[name])"),
    ],
}

# Each is in code that both runs share, or changes nothing that they compare. Only a test with a
# reference of its own can see it.
SHARED: dict[str, list[Bug]] = {
    "bus": [
        Bug("all-to-all-bytes-taken-to-be-even", "bus/simulated.py",
            "part.nbytes - kept.nbytes", "part.nbytes - part.nbytes // len(parts)"),
    ],
    "kernels": [
        Bug("segment-ties-each-get-the-whole-gradient", "operators/gather.py",
            "dout / (ties + Indicator()(ties, 0))", "dout"),
    ],
    "frontend": [
        Bug("loss-scale-falls-below-one", "frontend/nn/loss_scale.py",
            "Maximum()(scale / self.scale_factor, 1)", "scale / self.scale_factor"),
        Bug("sgd-dampens-its-first-step", "frontend/nn/optim.py",
            "Choose()(gradient * (1 - self.dampening), gradient, begun)",
            "gradient * (1 - self.dampening)"),
        Bug("centralisation-over-one-dimension", "frontend/nn/optim.py",
            "tuple(range(1, gradient.ndim))", "1"),
        Bug("polynomial-decay-restarts-a-step-early", "frontend/nn/schedules.py",
            "ops.Maximum()(ops.Ceil()(periods), 1)", "(ops.Floor()(periods) + 1)"),
        Bug("fan-out-leaves-out-the-window", "tracing/recipes.py",
            "math.prod(shape) // shape[1]", "shape[0]"),
    ],
}
# fmt: on
