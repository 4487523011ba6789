"""Finding a statistic of the batch, such as `mask.mean()`, that goes into the loss without a gradient.

The autograd graph does not show one, and the first batch may hide its effect, as when it has no padding. It is known
by its shape, which does not change with the number of samples, although that of its input does.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..integrations.pytree import tree_leaves

_TAKE_ONLY_DTYPE_OR_DEVICE = ("new", "to", "type_as")
_REORDERING = ("randperm", "flip", "roll", "batch_norm", "sort", "argsort")  # as mixup does


class _Operation(NamedTuple):
    """`sources` are the positions of the operations that have made its inputs."""

    position: int
    name: str
    sources: list[int]
    input_shapes: list[torch.Size]
    output_shapes: list[torch.Size]
    has_gradient: bool


class Recording(torch.overrides.TorchFunctionMode):
    """Notes the operations of one run of the step."""

    def __init__(self) -> None:
        super().__init__()
        self._operations: list[_Operation] = []
        self._made_by = WeakIdKeyDictionary()
        self._loss: int | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        if outputs:
            name = getattr(func, "__name__", "")
            inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
            if name.partition("_")[0] in _TAKE_ONLY_DTYPE_OR_DEVICE or name in _TAKE_ONLY_DTYPE_OR_DEVICE:
                inputs = [] if name.startswith("new") else inputs[:1]
            operation = _Operation(
                len(self._operations),
                name,
                sources=[self._made_by[each] for each in inputs if each in self._made_by],
                input_shapes=[each.shape for each in inputs],
                output_shapes=[each.shape for each in outputs],
                has_gradient=any(each.requires_grad for each in outputs),
            )
            for each in outputs:
                self._made_by[each] = len(self._operations)
            self._operations.append(operation)
        return result

    def end_with(self, loss: Tensor | None) -> None:
        """Say what the step has returned."""
        self._loss = None if loss is None else self._made_by.get(loss)

    def statistic_in_loss(self, other: "Recording") -> str | None:
        """The name of the operation that computes one, given a run on another number of samples."""
        own_way = self._way_to_loss()
        other_way = other._way_to_loss()
        if [each.name for each in own_way] != [each.name for each in other_way]:
            return None  # nothing can be told from shapes here; the values are compared too
        for own, others in zip(own_way, other_way, strict=True):
            reduces_samples = own.input_shapes != others.input_shapes and own.output_shapes == others.output_shapes
            if reduces_samples and not own.has_gradient:
                return own.name
        return None

    def keeps_samples_apart(self, other: "Recording", ratio: float) -> bool:
        """Whether no sample's part of the loss depends on another, given a run on `ratio` times the samples.

        It is false wherever shapes cannot show that.
        """
        own_way = self._way_to_loss()
        other_way = other._way_to_loss()
        if [each.name for each in own_way] != [each.name for each in other_way] or self.statistic_in_loss(other):
            return False
        of_batch: set[int] = set()  # the operations whose results all samples have gone into
        for own, others in reversed(list(zip(own_way, other_way, strict=True))):
            has_samples = own.output_shapes != others.output_shapes
            is_of_batch = not of_batch.isdisjoint(own.sources)
            pairs = zip(own.output_shapes, others.output_shapes, strict=False)
            has_pairs = any(more.numel() > 1.01 * ratio * fewer.numel() for fewer, more in pairs)
            if has_samples and (is_of_batch or has_pairs or own.name in _REORDERING):
                return False
            if is_of_batch or (own.input_shapes != others.input_shapes and not has_samples):
                of_batch.add(own.position)
        return True

    def _way_to_loss(self) -> list[_Operation]:
        needed = {self._loss}
        way = []
        for index in reversed(range(len(self._operations))):
            if index in needed:
                way.append(self._operations[index])
                needed.update(self._operations[index].sources)
        return way
