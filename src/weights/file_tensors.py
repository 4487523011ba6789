"""Which tensors a model's files hold. transformers renames some, and takes fused or stacked ones apart."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ..integrations.pytree import tree_leaves
from ..integrations.weight_conversions import as_in_files


@dataclass(frozen=True)
class FileTensor:
    """One of them.

    Attributes:
        inputs: The model's tensors that it is made from.
        is_computed: Whether it is more than one of those under another name.
    """

    inputs: tuple[str, ...]
    shape: tuple[int, ...]
    is_computed: bool = False


def file_tensors(model: nn.Module | None, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, FileTensor]:
    """By their names in the files. Those that have the same inputs follow each other."""
    if model is None:
        return {name: FileTensor((name,), shape) for name, shape in shapes.items()}
    empty = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    names = {tensor: name for name, tensor in empty.items()}
    with _Origins(empty) as origins:
        results = as_in_files(model, empty)
    order = {name: index for index, name in enumerate(shapes)}
    tensors = {}
    for name, result in results.items():
        inputs = tuple(sorted(origins.of[result], key=order.__getitem__))
        tensors[name] = FileTensor(inputs, tuple(result.shape), is_computed=result not in names)
    return dict(sorted(tensors.items(), key=lambda item: order[item[1].inputs[0]]))


class _Origins(TorchFunctionMode):
    """Follows which of some named tensors each other one is computed from."""

    def __init__(self, named: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.of = WeakTensorKeyDictionary()
        for name, tensor in named.items():
            self.of[tensor] = frozenset([name])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and each in self.of]
        origins = frozenset().union(*(self.of[each] for each in inputs))
        for tensor in tree_leaves(args[0] if func is Tensor.__setitem__ else result):
            if isinstance(tensor, Tensor):
                self.of[tensor] = origins
        return result
