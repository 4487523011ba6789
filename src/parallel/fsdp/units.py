"""Choosing the submodules that FSDP gathers and frees as one: its units."""

import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ...errors import MisconfigurationException
from ...integrations.fsdp.fsdp1 import is_wrap_policy, run_wrap_policy

_SMALLEST_LAYER = 2**18
"""A single layer with fewer parameters is not worth collectives of its own."""


def check_policy(name: str, policy: Any) -> None:
    """Raise unless `select` understands the policy."""
    if isinstance(policy, set | frozenset | list | tuple):
        is_valid = all(isinstance(item, type) and issubclass(item, nn.Module) for item in policy)
    elif isinstance(policy, int):
        is_valid = policy > 0 and not isinstance(policy, bool)
    else:
        is_valid = policy is None or is_wrap_policy(policy) or callable(policy)
    if not is_valid or isinstance(policy, nn.Module):
        raise MisconfigurationException(
            f"{name}={policy!r} is not valid. Give a set of module classes, a least number of parameters, or a "
            "function that takes a module and returns whether to choose it."
        )


def select(root: nn.Module, policy: Any) -> set[nn.Module]:
    """The submodules that a policy chooses. Only those that can be called count."""
    if isinstance(policy, type | set | frozenset | list | tuple):
        classes = (policy,) if isinstance(policy, type) else tuple(policy)
        chosen = {module for module in root.modules() if isinstance(module, classes)}
    elif isinstance(policy, int):
        chosen = _by_recursion(
            root, lambda module, recurse, nonwrapped_numel: _is_large(module, recurse, nonwrapped_numel, policy)
        )
    elif is_wrap_policy(policy):
        options = run_wrap_policy(policy, root)
        for names in filter(None, options.values()):
            raise MisconfigurationException(
                f"A CustomPolicy returned the options {list(names)} for one unit, but all units share the strategy's. "
                "Return True, or call fully_shard on that unit in configure_model."
            )
        chosen = set(options)
    elif "recurse" in inspect.signature(policy).parameters:
        chosen = _by_recursion(root, policy)
    else:
        chosen = {module for module in root.modules() if policy(module)}
    return {module for module in chosen if module is not root and _has_forward(module)}


def _is_large(module: nn.Module, recurse: bool, size: int, least: int) -> bool:
    # Attention reads the weights of its output layer without calling it.
    return size >= least and not (recurse and isinstance(module, nn.MultiheadAttention))


def _by_recursion(root: nn.Module, policy: Callable[..., bool]) -> set[nn.Module]:
    """Ask as FSDP1 does: whether to look inside a module, and then whether to take what its units have left."""
    chosen = set()

    def visit(module: nn.Module) -> int:
        size = sum(parameter.numel() for parameter in module.parameters())
        looks_inside = policy(module=module, recurse=True, nonwrapped_numel=size)
        taken = sum(map(visit, module.children())) if looks_inside else 0
        if _has_forward(module) and policy(module=module, recurse=False, nonwrapped_numel=size - taken):
            chosen.add(module)
            return size
        return taken

    visit(root)
    return chosen


def repeated_blocks(root: nn.Module) -> set[nn.Module]:
    """The outermost items of `ModuleList`s and `Sequential`s whose class occurs there more than once."""
    lists = [module for module in root.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
    blocks = {item for items in lists for item in items.children() if _is_block(item)}
    counts = Counter(type(block) for block in blocks)

    def outermost(module: nn.Module) -> set[nn.Module]:
        if module in blocks and counts[type(module)] > 1:
            return {module}
        return {block for child in module.children() for block in outermost(child)}

    return outermost(root)


def _is_block(module: nn.Module) -> bool:
    size = sum(parameter.numel() for parameter in module.parameters())
    holds_blocks = isinstance(module, nn.Sequential) and any(map(_has_layers, module))
    return _has_forward(module) and not holds_blocks and size >= (1 if _has_layers(module) else _SMALLEST_LAYER)


def _has_layers(module: nn.Module) -> bool:
    return any(True for child in module.children() for _ in child.parameters())


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def shared_between(root: nn.Module, units: set[nn.Module]) -> list[tuple[nn.Module, str]]:
    """The owner and name of each parameter that more than one unit uses, the root included."""
    users: dict[Tensor, set[nn.Module]] = {}
    slots: dict[Tensor, tuple[nn.Module, str]] = {}

    def visit(module: nn.Module, unit: nn.Module) -> None:
        unit = module if module in units else unit
        for name, parameter in module.named_parameters(recurse=False):
            users.setdefault(parameter, set()).add(unit)
            slots.setdefault(parameter, (module, name))
        for child in module.children():
            visit(child, unit)

    visit(root, root)
    return [slots[parameter] for parameter, using in users.items() if len(using) > 1]
