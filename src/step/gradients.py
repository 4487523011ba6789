"""Correcting gradients, and keeping those of one batch apart from the ones before it."""

from collections.abc import Iterable

from torch import Tensor

from ..utils.shards import gradient_entries
from .window import Number


class EarlierGradients:
    """Takes the gradients off the parameters. Meanwhile, they take memory beside the new ones."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._earlier: dict[Tensor, Tensor | None] = {}
        self.add(parameters)

    def add(self, parameters: Iterable[Tensor]) -> None:
        """Do so for those that are not known yet."""
        for parameter in parameters:
            if parameter not in self._earlier:
                self._earlier[parameter] = parameter.grad
                parameter.grad = None

    def drop_new_gradients(self) -> None:
        for parameter in self._earlier:
            parameter.grad = None

    def scale_new_gradients(self, factor: Number) -> None:
        scale_gradients(self._earlier, factor)

    def add_back(self) -> None:
        """Leave each parameter with the sum."""
        for parameter, earlier in self._earlier.items():
            if earlier is not None:
                parameter.grad = earlier if parameter.grad is None else earlier.add_(parameter.grad)


def scale_gradients(parameters: Iterable[Tensor], factor: Number) -> None:
    """Multiply them in place, wherever they lie: an offloaded one is on the host."""
    if isinstance(factor, Tensor):
        for gradient in gradient_entries(parameters):
            gradient.mul_(factor.to(gradient.device))
    elif factor != 1:
        for gradient in gradient_entries(parameters):
            gradient.mul_(factor)
