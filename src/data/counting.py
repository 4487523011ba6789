"""Telling how many samples a loader over a stream has put into a batch."""

from typing import Any

from ..utils.nesting import tensors_by_place


class StreamCount:
    """Finds the dimension that has the loader's batch size, where that is not the first tensor's first.

    A stream has no indices to count, and its last batch may be short.

    Attributes:
        is_on: Whether batches may have such a dimension.
    """

    def __init__(self, batch_size: int | None) -> None:
        self._batch_size = batch_size or 0
        self._where: tuple[tuple[Any, ...], int] | None = None
        self.is_on = self._batch_size > 1

    def of(self, batch: Any) -> int | None:
        """The number of samples in the loader's next batch, if it can be told."""
        shapes = {
            place: tensor.shape for place, tensor in tensors_by_place(batch) if tensor.ndim and not tensor.is_nested
        }
        if self._where is None:
            self._where = self._find(shapes)
        if self._where is None:
            self.is_on = False
            return None
        place, dimension = self._where
        shape = shapes.get(place, ())
        if dimension < len(shape) and shape[dimension] <= self._batch_size:
            return shape[dimension]
        return None

    def _find(self, shapes: dict[tuple[Any, ...], Any]) -> tuple[tuple[Any, ...], int] | None:
        lengths = [shape[0] for shape in shapes.values()]
        is_short = len(set(lengths)) == 1 and lengths[0] < self._batch_size
        if not lengths or lengths[0] == self._batch_size or is_short:
            return None
        for dimension in (0, 1):  # batch first, or time first
            for place, shape in shapes.items():
                if shape[dimension : dimension + 1] == (self._batch_size,):
                    return place, dimension
        return None
