"""Taking `fully_shard` off a module again, for which torch has no function."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .recurrent import allow_flattening

_HOOK_TABLES = [name for name, value in vars(nn.Module()).items() if "hooks" in name and isinstance(value, dict)]


class BeforeSharding:
    """One module's class, attributes and hooks as they are now, without its submodules and its tensors."""

    def __init__(self, module: nn.Module) -> None:
        attributes = vars(module)
        self._module = module
        self._class = type(module)
        self._names = set(attributes)
        self._forward = attributes.get("forward")
        self._hook_ids = {table: set(attributes[table]) for table in _HOOK_TABLES}

    def restore(self, hooks_of: str) -> None:
        """Remove what FSDP has added since, and any new `forward`. What the user has added stays.

        Args:
            hooks_of: The name of a Python module whose hooks go with FSDP's.
        """
        from torch.distributed._composable_state import _module_state_mapping

        module = self._module
        attributes = vars(module)
        module.__class__ = self._class
        _module_state_mapping.pop(module, None)
        allow_flattening(module)
        for name in attributes.keys() - self._names:
            if name == "forward" or "fsdp" in name or "composable_api" in name:
                del attributes[name]
        if self._forward is not None:
            attributes["forward"] = self._forward

        for table in _HOOK_TABLES:
            for hook_id, hook in list(attributes[table].items()):
                if hook_id in self._hook_ids[table]:
                    continue
                home = _home_of(hook)
                if home == hooks_of or home.startswith("torch.distributed.fsdp"):
                    self._remove_hook(hook_id)

    def _remove_hook(self, hook_id: int) -> None:
        """A hook's options, such as `with_kwargs`, are under its id in other tables."""
        for table in _HOOK_TABLES:
            vars(self._module)[table].pop(hook_id, None)


def _home_of(hook: Callable[..., Any]) -> str:
    function = getattr(hook, "hook", hook)  # torch wraps the hooks for loading a state dict
    return str(getattr(function, "__module__", ""))
