"""Stepping an optimizer on the host, for parameters that are whole on a GPU. Its state then takes no room there."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.optim import Optimizer

from ..integrations.replacing import replacing

_OF_SCALER = ("found_inf", "grad_scale")  # what a gradient scaler hands to a fused optimizer


@contextmanager
def on_host(optimizer: Optimizer, parameters: Iterable[Tensor]) -> Iterator[None]:
    """The context in which those and their gradients are copies on the host. What is done to them is copied back."""
    away = [(parameter, parameter.data, parameter.grad) for parameter in parameters if not parameter.is_cpu]
    attributes = vars(optimizer)
    of_scaler = {name: attributes[name].cpu() for name in _OF_SCALER if isinstance(attributes.get(name), Tensor)}
    try:
        for parameter, values, gradient in away:
            parameter.grad = None
            parameter.data = values.cpu()
            parameter.grad = None if gradient is None else gradient.cpu()
        with replacing(attributes, **of_scaler):
            yield
    finally:
        for parameter, values, gradient in away:
            values.copy_(parameter.data)
            parameter.grad = None
            parameter.data = values
            parameter.grad = gradient
