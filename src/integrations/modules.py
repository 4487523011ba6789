"""The inside of `nn.Module`, and base classes that torch does not export.

The dicts are the module's own. Unlike `named_parameters` and its kin they have the entries that are `None` or tied, and
writing into them runs no hook and no check.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.utils.hooks import RemovableHandle

from .replacing import replacing

AnyBatchNorm = _BatchNorm
"""The base of every batch norm, also of the lazy ones and of `SyncBatchNorm`."""

AnyRunningNorm = _NormBase
"""The base of the layers that can keep running statistics: batch norms and instance norms."""

BUFFERS_ATTRIBUTE = "_buffers"
"""The key of `buffer_dict` in `vars(module)`."""

CONTENT_ATTRIBUTES = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
"""Two modules that share these attributes have the same submodules, parameters and buffers."""

FORWARD_ATTRIBUTES = frozenset({"training", "_modules", "_forward_hooks", "_forward_pre_hooks"})
"""Those of torch's attributes that, beside parameters and buffers, decide what a call of the module computes."""


def parameter_dict(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters by name."""
    return module._parameters


def buffer_dict(module: nn.Module) -> dict[str, Any]:
    """The module's own buffers by name."""
    return module._buffers


def submodule_dict(module: nn.Module) -> dict[str, Any]:
    """The module's children by name."""
    return module._modules


def non_persistent_buffers(module: nn.Module) -> set[str]:
    """The names of the module's own buffers that its state dict leaves out."""
    return module._non_persistent_buffers_set


def without_forward_hooks(module: nn.Module) -> AbstractContextManager[None]:
    """The context in which the hooks that follow the module's `forward` do not run."""
    return replacing(vars(module), _forward_hooks=OrderedDict())


def hooks_on_calls(module: nn.Module) -> list[Callable[..., Any]]:
    """Those that see the arguments or the result of its `forward`, or their gradients."""
    tables = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    return [hook for table in tables for hook in table.values()]


def clear_forward_hooks(module: nn.Module) -> None:
    """Remove those hooks, as from a copy of a module, for which nobody has their handles."""
    module._forward_hooks.clear()


def after_state_dict(module: nn.Module, hook: Callable[..., None]) -> RemovableHandle:
    """Like `register_state_dict_post_hook`, which sets an attribute on the hook and so takes no method."""
    handle: RemovableHandle = module._register_state_dict_hook(hook)
    return handle


def reset_method(module: nn.Module) -> Callable[[], Any] | None:
    """The method that initialises a layer. That of `MultiheadAttention` and of `Transformer` is private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def renamed_state_dict(state: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    """A state dict with other keys. The versions of layers, which torch keeps beside it by their names, follow."""
    renamed = OrderedDict((rename(key), value) for key, value in state.items())
    if hasattr(state, "_metadata"):
        renamed._metadata = renamed_state_dict(state._metadata, rename)  # type: ignore[attr-defined]
    return renamed


def replicated_parameters(replica: nn.Module) -> dict[str, Tensor]:
    """The copies of a module's own parameters that `nn.parallel.replicate` has given a replica as plain attributes."""
    if isinstance(replica, torch.jit.ScriptModule):
        return {}
    copies: dict[str, Tensor] = vars(replica)["_former_parameters"]
    return copies


class ConversionAwareModule(nn.Module):
    """A module that hears of every move and cast, also of one made on its parent, which does not call its `to`."""

    def _before_conversion(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Is given the function that torch is about to apply to each tensor."""

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        self._before_conversion(fn)
        return super()._apply(fn, *args, **kwargs)  # type: ignore[no-untyped-call]
