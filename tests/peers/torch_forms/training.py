"""PyTorch forms of the operators behind micro-batches and optimizers."""

import torch


def _stepped(kind, weight, gradient, state, **settings):
    """The weight and the optimizer's state after one step from `state`."""
    weight = weight.detach().clone()
    weight.grad = gradient.detach().clone()
    optimizer = kind([weight], **settings)
    optimizer.state[weight] = state = {name: x.detach().clone() for name, x in state.items()}
    optimizer.step()
    return weight, state


def apply_momentum(op, weight, velocity, rate, gradient, momentum):
    weight, state = _stepped(
        torch.optim.SGD,
        weight,
        gradient * op.gradient_scale,
        {"momentum_buffer": velocity},
        lr=rate.item(),
        momentum=momentum.item(),
        weight_decay=op.weight_decay,
        nesterov=op.use_nesterov,
    )
    return weight, state["momentum_buffer"]


def adam_direction(op, weight, m, v, gradient, first, second, decay):
    """What AdamW subtracts at a rate of 1. `first` and `second` must correct the same step."""
    step = (torch.log1p(-1 / first) / torch.tensor(op.beta1).log()).round()
    after, state = _stepped(
        torch.optim.AdamW,
        weight,
        gradient,
        {"step": step - 1, "exp_avg": m, "exp_avg_sq": v},
        lr=1,
        betas=(op.beta1, op.beta2),
        eps=op.eps,
        weight_decay=decay.item(),
    )
    return weight.detach() - after, state["exp_avg"], state["exp_avg_sq"]


FORMS = {
    "AdamDirection": adam_direction,
    "ApplyMomentum": apply_momentum,
    "Choose": lambda op, first, second, flag: torch.where(flag, first, second),
    "MeanOverCopies": lambda op, gradient, copies: gradient / copies,
    "Accumulate": lambda op, *terms: sum(terms),
    "Assign": lambda op, variable, value: value.detach(),
    "Scheduled": lambda op, step: torch.tensor(op.values, dtype=torch.float64)[step],
    "BiasAddGrad": lambda op, dout: dout.sum([0, *range(2, dout.ndim)]),
    "AssignAdd": lambda op, variable, value: variable.detach().clone().add_(value.detach()),
    "AssignSub": lambda op, variable, value: variable.detach().clone().sub_(value.detach()),
    "SquareSum": lambda op, x: x.square().sum(),
    "MicroBatch": lambda op, x: x.chunk(op.count)[op.index],
}
