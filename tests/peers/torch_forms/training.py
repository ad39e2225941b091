"""PyTorch forms of the operators behind micro-batches and optimizers."""

FORMS = {
    "Accumulate": lambda op, *terms: sum(terms),
    "MicroBatch": lambda op, x: x.chunk(op.count)[op.index],
}
