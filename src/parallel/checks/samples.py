"""Cutting a layer's arguments down to a few rows or positions, so that a check on them takes little memory."""

from typing import Any

import torch
from torch import Tensor, nn

from ...utils.nesting import tensors_by_place
from .probing import map_arguments


def sequence_dimension(place: Any, tensor: Tensor, rows: int, length: int) -> int | None:
    """That of an argument such as positions or rotary angles. A mask has none, as attention sees it whole."""
    if _is_mask(place, tensor, length):
        return None
    if tensor.shape[:2] in ((rows, length), (1, length)) and (tensor.ndim > 2 or not tensor.is_floating_point()):
        return 1
    return next((index for index, size in enumerate(tensor.shape[: max(tensor.ndim - 1, 1)]) if size == length), None)


def _is_mask(place: Any, tensor: Tensor, length: int) -> bool:
    is_square = tensor.shape[-2:] == (length, length) and tensor.ndim != 3 and tensor.is_floating_point()
    return "mask" in str(place) or tensor.dtype == torch.bool or is_square


def may_hold_indices(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether integers may point into the input. On a GPU, one that points past a shorter input ends the process."""
    tensors = [*tensors_by_place({**dict(enumerate(args)), **kwargs}), *layer.named_buffers()]
    for place, tensor in tensors:
        is_integer = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
        if is_integer and not any(word in str(place) for word in ("mask", "position_ids", "cache_position")):
            return True
    return False


def evenly_spaced(length: int, count: int, device: torch.device) -> Tensor:
    """That many indices below `length`. The first or the last few could all be padding."""
    return torch.arange(count, device=device) * (length - 1) // max(count - 1, 1)


def at_positions(args: Any, kwargs: dict[str, Any], rows: int, length: int, kept: Tensor) -> tuple[Any, Any]:
    """The arguments with only the positions `kept` of a sequence of that length."""

    def cut(place: Any, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if _is_mask(place, value, length):
            first = 1 if value.ndim == 2 and len(value) == rows else max(value.ndim - 2, 0)
            dimensions = [each for each in range(first, value.ndim) if value.size(each) == length]
        else:
            dimension = sequence_dimension(place, value, rows, length)
            dimensions = [] if dimension is None else [dimension]
        for dimension in dimensions:
            value = _selected(value, dimension, kept)
        return value

    return map_arguments(cut, args, kwargs)


def at_rows(args: Any, kwargs: dict[str, Any], rows: int, kept: Tensor) -> tuple[Any, Any]:
    """The arguments with only the rows `kept` of a batch of that many."""

    def cut(_: Any, value: Any) -> Any:
        if isinstance(value, Tensor) and value.shape[:1] == (rows,):
            return _selected(value, 0, kept)
        return value

    return map_arguments(cut, args, kwargs)


def _selected(tensor: Tensor, dimension: int, indices: Tensor) -> Tensor:
    selected = tensor.detach().index_select(dimension, indices.to(tensor.device))
    return selected.requires_grad_(tensor.requires_grad)


def sample_of(layer: nn.Module, args: Any, kwargs: dict[str, Any], shrink: int) -> tuple[Any, Any] | None:
    """The arguments with `shrink` times fewer positions, or else rows. It is `None` where they cannot be cut."""
    _, first = next(tensors_by_place((args, kwargs)), ((), None))
    if first is None or first.ndim < 2 or may_hold_indices(layer, args, kwargs):
        return None
    rows, length = first.shape[:2]
    if first.ndim == 3 and length >= rows:
        count = max(length // shrink, 3)
        if count < length:
            return at_positions(args, kwargs, rows, length, evenly_spaced(length, count, first.device))
    count = max(rows // shrink, 2)
    if count < rows:
        return at_rows(args, kwargs, rows, evenly_spaced(rows, count, first.device))
    return None
