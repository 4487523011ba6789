"""Counting the tokens of a cross-entropy inside a reentrant checkpoint, whose first pass builds no autograd graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.weak import WeakIdKeyDictionary

from .loss_graph import Summands, note_summands, summands_of
from .loss_operations import OTHER_TERM, mean_of, unscaled_operands
from .observing import Observer
from .replacing import replacing_on_class


@contextmanager
def counting_checkpointed_tokens() -> Iterator[None]:
    """The context of a training step. Afterwards, `tokens_of_mean` knows the losses that checkpoints have returned."""
    torchs_forward = CheckpointFunction.forward
    returned: list[tuple[Tensor, Summands]] = []

    def forward(*args: Any) -> Any:
        with _Sums() as sums:
            outputs = torchs_forward(*args)  # type: ignore[no-untyped-call]
        for each in outputs if isinstance(outputs, tuple) else (outputs,):
            if isinstance(each, Tensor) and each in sums.summands:
                returned.append((each, sums.summands[each]))
        return outputs

    with replacing_on_class(CheckpointFunction, "forward", staticmethod(forward)):
        yield
    for loss, summands in returned:  # only now do they have a node
        note_summands(loss, summands)


class _Sums(Observer):
    """Follows each mean cross-entropy through what is added to it."""

    def __init__(self) -> None:
        super().__init__()
        self.summands = WeakIdKeyDictionary()

    def observe(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        if not isinstance(result, Tensor) or result.numel() != 1:
            return
        mean = mean_of(name, args, kwargs)
        if mean is not None and not mean.target.is_floating_point():
            self.summands[result] = [mean.tokens()]
            return
        operands = unscaled_operands(name, args, kwargs)
        self.summands[result] = [each for operand in operands for each in self._summands_of(operand)] or [None]

    def _summands_of(self, operand: Any) -> Summands:
        if not isinstance(operand, Tensor):
            return [None] if operand is OTHER_TERM else []
        known: Summands | None = self.summands.get(operand)
        return known or summands_of(operand) or [None]
