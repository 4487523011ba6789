"""The option objects of the first FSDP, which Lightning's users pass to `FSDPStrategy`."""

from typing import Any

from torch import nn


def is_wrap_policy(policy: object) -> bool:
    """Whether it is a `ModuleWrapPolicy` or a `CustomPolicy`."""
    return hasattr(policy, "_run_policy")


def run_wrap_policy(policy: Any, root: nn.Module) -> dict[nn.Module, dict[str, Any]]:
    """The modules that such a policy chooses, each with the options that it has for that module alone."""
    options: dict[nn.Module, dict[str, Any]] = policy._run_policy(root, set(), {})
    return options


def full_precision_classes(config: object, default: tuple[type, ...]) -> tuple[type, ...]:
    """The classes of layers that a `MixedPrecision` leaves in float32. FSDP2's policy names none."""
    return tuple(getattr(config, "_module_classes_to_ignore", default))
