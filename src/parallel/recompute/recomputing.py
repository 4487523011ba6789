"""Running a submodule again in the backward pass, without repeating what it did to itself."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...errors import MisconfigurationException
from ...utils.nesting import tensors_by_place
from ..fsdp.units import repeated_blocks, select
from .first_pass import FirstPass, copied

BREAKS_GRAPH = "_breaks_graph"
"""An attribute that is true while a module cannot be compiled in one piece, and so runs again as Python code."""


def start_recomputing(root: nn.Module, policy: Any) -> list[nn.Module]:
    """Make the submodules that a policy chooses run again in the backward pass. Returns those that did not before."""
    if policy is True:
        chosen = repeated_blocks(root)
    elif policy:
        chosen = select(root, policy)
    else:
        chosen = set()
    if policy is True and not chosen:
        raise MisconfigurationException(
            f"activation_checkpointing=True looks for repeated blocks in a ModuleList or Sequential, but "
            f"{type(root).__name__} has none. Give the classes to run again, as in activation_checkpointing={{Block}}."
        )
    if policy and not chosen:
        raise MisconfigurationException(
            f"The policy for activation checkpointing, {policy!r}, matches no submodule. Name a class that the module "
            "holds."
        )
    new = [module for module in chosen if not is_recomputed(module)]
    for module in new:  # a wrapper would change the names of parameters
        vars(module)["forward"] = functools.partial(recomputed, module, module.forward)
    return new


def stop_recomputing(modules: list[nn.Module]) -> None:
    """Undo `start_recomputing`, given what it returned."""
    for module in filter(is_recomputed, modules):
        _, forward = vars(module).pop("forward").args
        if forward != module.forward:
            vars(module)["forward"] = forward


def bind_to_replica(replica: nn.Module) -> None:
    """Make a shallow copy of a recomputed module run itself, rather than the original."""
    if is_recomputed(replica):
        vars(replica)["forward"] = functools.partial(recomputed, replica, type(replica).forward.__get__(replica))


def is_recomputed(module: nn.Module) -> bool:
    """Whether `start_recomputing` has chosen it."""
    return getattr(vars(module).get("forward"), "func", None) is recomputed


def recomputed(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward`, and keep only its inputs for the backward pass."""
    if not torch.compiler.is_compiling():
        return _recomputed_eagerly(module, forward, args, kwargs)
    if getattr(module, BREAKS_GRAPH, False):
        return torch.compiler.disable(_recomputed_eagerly)(module, forward, args, kwargs)
    # The compiler applies changes to buffers once.
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)


def _recomputed_eagerly(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    call = functools.partial(forward, **kwargs)
    if not torch.is_grad_enabled():
        return call(*args)
    first = FirstPass(module)
    # Lists and dicts among the arguments may change too. The first pass gets the caller's own, to add to.
    containers = {index: copied(value) for index, value in enumerate(args) if not isinstance(value, Tensor)}
    keywords = {name: copied(value) for name, value in kwargs.items()}
    has_run = False

    def run(_: list[Tensor], *inputs: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            output = call(*inputs)
            first.end()
            return output
        _refuse_cache(module, (*containers.values(), *keywords.values()))
        as_before = [copied(containers.get(index, value)) for index, value in enumerate(inputs)]
        with first.again():
            return forward(*as_before, **{name: copied(value) for name, value in keywords.items()})

    return checkpoint(run, _device_markers(module, (args, kwargs)), *args, use_reentrant=False)


def _device_markers(module: nn.Module, arguments: Any) -> list[Tensor]:
    """torch keeps the random state and autocast only of the devices that it finds among positional arguments."""
    tensors = [tensor for _, tensor in tensors_by_place(arguments)]
    tensors += itertools.islice(module.parameters(), 1)
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
    return [torch.empty(0, device=device) for device in devices]


def _refuse_cache(module: nn.Module, arguments: tuple[Any, ...]) -> None:
    if any(hasattr(argument, "get_seq_length") for argument in arguments):  # as those of transformers have
        raise MisconfigurationException(
            f"{type(module).__name__} cannot run again in the backward pass, as it would add to its cache of keys and "
            "values a second time. Call the model with use_cache=False, or set that in its config."
        )


@contextmanager
def keeping_results(attributes: dict[str, Any]) -> Iterator[None]:
    """Drop the tensors that the block assigns or appends, such as an auxiliary loss, which the next step would find."""
    before = dict(attributes)
    lengths = [(value, len(value)) for value in before.values() if isinstance(value, list)]
    try:
        yield
    finally:
        attributes.update({name: old for name, old in before.items() if isinstance(attributes.get(name), Tensor)})
        for items, length in lengths:
            items[length:] = [item for item in items[length:] if not isinstance(item, Tensor)]
