"""PyTorch forms of the operators behind micro-batches and optimizers."""

FORMS = {
    "Accumulate": lambda op, *terms: sum(terms),
    "Assign": lambda op, variable, value: value.detach(),
    "Scheduled": None,
    "BiasAddGrad": lambda op, dout: dout.sum([0, *range(2, dout.ndim)]),
    "MaxPoolGradWithArgmax": None,
    "AssignAdd": lambda op, variable, value: variable.detach().clone().add_(value.detach()),
    "AssignSub": lambda op, variable, value: variable.detach().clone().sub_(value.detach()),
    "SquareSum": lambda op, x: x.square().sum(),
    "MicroBatch": lambda op, x: x.chunk(op.count)[op.index],
}
