"""Code that reads a split layer's weight without calling the layer, as Mamba and `nn.MultiheadAttention` do."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...distributed.topology import TENSOR
from ...integrations.dtensor import is_sharded
from ...integrations.function_inputs import converting_function_inputs
from ...integrations.pytree import tree_leaves, tree_map_only

_WRITING = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


class WeightReads(TorchFunctionMode):
    """Runs a method of a module that holds split layers, and gathers a weight where it is read.

    That slows each operation, so the module is spared it once it has run in a mode without such a read.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module = module
        self._has_read = False
        self._watched_modes: set[Hashable] = set()

    def run(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._has_read or self._mode() not in self._watched_modes:
            return torch.compiler.disable(self._watch)(method, args, kwargs)
        return method(*args, **kwargs)

    def _mode(self) -> Hashable:
        """torch's own layers take a fused path in inference."""
        return self._module.training, torch.is_grad_enabled()

    def _watch(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A function of the user's, such as a fused loss, has to get the full weight, for which it returns a gradient.
        with self, converting_function_inputs(_is_split, self._gathered, _split_like):
            output = method(*args, **kwargs)
        self._watched_modes.add(self._mode())
        return output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if not any(map(_is_split, tensors)):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        writes_split = args and _is_split(args[0]) and (name in _WRITING or (name[-1:] == "_" and name[-2:] != "__"))
        # A change to a gathered copy would be lost. torch refuses it instead.
        if not writes_split and any(each.ndim and not is_sharded(each) for each in tensors):
            args, kwargs = tree_map_only(_is_split, self._gathered, (args, kwargs))
        result = func(*args, **kwargs)
        if _is_split(result) and result.ndim == 0:  # such as a penalty on a weight
            return self._gathered(result)
        return result

    def _gathered(self, tensor: Any) -> Any:
        self._has_read = True
        return tensor.full_tensor()


def _split_like(gradient: Tensor, weight: Any) -> Tensor:
    """All ranks have computed the same full gradient, so each keeps its part."""
    from torch.distributed.tensor import DTensor, Replicate

    return DTensor.from_local(gradient, weight.device_mesh, [Replicate()]).redistribute(placements=weight.placements)


def _is_split(value: Any) -> bool:
    return is_sharded(value) and value.device_mesh.mesh_dim_names == (TENSOR,)
