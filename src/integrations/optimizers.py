"""The hooks of torch's optimizers, and what they tell a gradient scaler."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle


def takes_step_hooks(optimizer: Optimizer) -> bool:
    """Whether it has the tables of hooks, which `Optimizer.__init__` makes."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def is_hook_table(name: str) -> bool:
    """Whether an optimizer's attribute of this name is one of those tables."""
    return name.startswith("_optimizer_") and name.endswith("_hooks")


class InnermostStepHooks:
    """Runs `before` after all other pre-hooks of a step, even later ones, and `after` before all other post-hooks.

    torch runs the hooks in the order of two `OrderedDict`s, and has no `prepend` for them.
    """

    def __init__(self, optimizer: Optimizer, before: Callable[..., Any], after: Callable[..., None]) -> None:
        self._optimizer: Any = optimizer
        self._before_handle = optimizer.register_step_pre_hook(before)
        self._after_handle = optimizer.register_step_post_hook(after)
        post_hooks: Any = optimizer._optimizer_step_post_hooks
        post_hooks.move_to_end(self._after_handle.id, last=False)
        vars(optimizer)["register_step_pre_hook"] = self._register_other_pre_hook

    def remove(self) -> None:
        """Take both off."""
        self._before_handle.remove()
        self._after_handle.remove()
        vars(self._optimizer).pop("register_step_pre_hook", None)

    def _register_other_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        handle: RemovableHandle = type(self._optimizer).register_step_pre_hook(self._optimizer, hook)
        self._optimizer._optimizer_step_pre_hooks.move_to_end(self._before_handle.id)
        return handle


def leave_unscaling_to_scaler(optimizer: Optimizer) -> None:
    """Withdraw a fused optimizer's offer to unscale the gradients, and to skip a step, inside its own kernel."""
    vars(optimizer).pop("_step_supports_amp_scaling", None)
