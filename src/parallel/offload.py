"""Stepping an optimizer on the host, for parameters that are whole on a GPU. Its state then takes no room there."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.optim import Optimizer

from ..integrations.replacing import replacing

_OF_SCALER = ("found_inf", "grad_scale")  # what a gradient scaler hands to a fused optimizer


@contextmanager
def on_host(optimizer: Optimizer, parameters: Iterable[Tensor]) -> Iterator[None]:
    """The context in which the optimizer has copies of those on the host. What it does to them is copied back.

    Moving the parameters themselves would give each a new `AccumulateGrad` node, without the hook that DDP put there.
    """
    copies = {parameter: _host_copy(parameter) for parameter in parameters if not parameter.is_cpu}
    attributes = vars(optimizer)
    of_scaler = {name: attributes[name].cpu() for name in _OF_SCALER if isinstance(attributes.get(name), Tensor)}
    _replace_parameters(optimizer, copies)
    try:
        with replacing(attributes, **of_scaler):
            yield
    finally:
        _replace_parameters(optimizer, {copy: parameter for parameter, copy in copies.items()})
        for parameter, copy in copies.items():
            parameter.detach().copy_(copy.detach())


def _host_copy(parameter: Tensor) -> Tensor:
    copy = nn.Parameter(parameter.detach().cpu())
    vars(copy).update(vars(parameter))  # some optimizers read marks on a parameter
    copy.grad = None if parameter.grad is None else parameter.grad.cpu()
    return copy


def _replace_parameters(optimizer: Optimizer, replacements: dict[Tensor, Tensor]) -> None:
    """In its groups and state, and in those of the optimizers that it wraps."""
    for group in optimizer.param_groups:
        group["params"][:] = [replacements.get(parameter, parameter) for parameter in group["params"]]
    for old, new in replacements.items():
        if old in optimizer.state:
            optimizer.state[new] = optimizer.state.pop(old)
    for inner in vars(optimizer).values():
        if isinstance(inner, Optimizer):
            _replace_parameters(inner, replacements)
