"""PyTorch forms of the operators behind micro-batches and optimizers."""

FORMS = {
    "Accumulate": lambda op, *terms: sum(terms),
    "SquareSum": lambda op, x: x.square().sum(),
    "MicroBatch": lambda op, x: x.chunk(op.count)[op.index],
}
