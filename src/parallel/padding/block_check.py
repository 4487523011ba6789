"""Whether a block gives the same for packed tokens as in their padded rows."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ...integrations.fsdp.units import is_unit
from ...integrations.modules import AnyRunningNorm, hooks_on_calls
from ...integrations.replacing import replacing
from ...utils.nesting import tensors_by_place
from ...utils.shadowed import Shadowed
from ..checks.probing import Arguments, compares_values, map_arguments, probing, widened, without_cache
from ..recompute.recomputing import is_recomputed
from .packing import Packing

# What these add may be too little to show at first, as when a gate starts at zero.
_MIXING_LAYERS = (nn.Conv1d, nn.Conv2d, nn.RNNBase, nn.GroupNorm, AnyRunningNorm)
_KNOWN_HOOKS = ("fulmen", "torch", "transformers")


def find_obstacle(
    block: nn.Module,
    forward: Callable[..., Any],
    run_packed: Callable[[Any, dict[str, Any]], Any],
    arguments: Arguments,
    packing: Packing,
    shared: frozenset[nn.Module],
) -> str | None:
    """What the block does that needs its padded positions, if anything. `shared` are layers that must not run."""
    for layer in block.modules():
        if isinstance(layer, _MIXING_LAYERS):
            return f"mixes positions, in a {type(layer).__name__}"
        if layer is not block and (is_recomputed(layer) or "Checkpoint" in type(layer).__name__):
            return "has a part that is recomputed by itself"
        if layer is not block and is_unit(layer):  # other ranks may have no padding, and would not join a check
            return "has parts that FSDP gathers one by one"
        if not all(map(_is_known, hooks_on_calls(layer))):
            return "has a hook that would see other values"

    arguments = map_arguments(_plain, *without_cache(*arguments))
    fault = None
    for in_float32 in (True, False):  # a half type would hide much, but a quantized layer may take no other
        args, kwargs = widened(arguments) if in_float32 else arguments
        with probing(block, in_float32), torch.no_grad(), ExitStack() as stack:
            for layer in shared.intersection(block.modules()):
                stack.enter_context(replacing(vars(layer), forward=_unchanged))
            try:
                expected = _run_on_copy(lambda args, kwargs: forward(*args, **kwargs), args, kwargs)
                found = _run_on_copy(run_packed, args, kwargs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                first_line, _, _ = str(error).partition("\n")
                fault = fault or f"cannot run on packed tokens ({first_line})"
                continue
            return _difference(found, expected, _tensors_in((args, kwargs))[0], packing)
    return fault


def _is_known(hook: Any) -> bool:
    function = getattr(hook, "func", hook)
    return str(getattr(function, "__module__", "")).partition(".")[0] in _KNOWN_HOOKS


def _plain(_: Any, value: Any) -> Any:
    return value.real_values if isinstance(value, Shadowed) else value


def _unchanged(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
    return tokens


def _tensors_in(values: object) -> list[Tensor]:
    return [tensor for _, tensor in tensors_by_place(values)]


def _run_on_copy(run: Callable[[Any, dict[str, Any]], Any], args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """A block may change its input in place."""
    hidden = _tensors_in((args, kwargs))[0]
    copy = hidden.clone()
    return _tensors_in(run(*map_arguments(lambda _, value: copy if value is hidden else value, args, kwargs)))


def _difference(found: list[Tensor], expected: list[Tensor], input: Tensor, packing: Packing) -> str | None:
    if [each.shape for each in found] != [each.shape for each in expected] or expected[0].shape != input.shape:
        return "returns more than its hidden states"
    if not compares_values.get():
        return None
    if not all(map(torch.equal, found[1:], expected[1:])):
        return "returns more than its hidden states"
    is_half = input.element_size() < 4 or torch.is_autocast_enabled(input.device.type)
    own, whole, before = (packing.pack(each).float() for each in (found[0], expected[0], input))
    # What a block adds can be far less than what it hands on.
    allowed = (5e-2 if is_half else 1e-4) * (whole - before).norm() + (1e-2 if is_half else 1e-6) * whole.norm()
    if not (own - whole).norm() <= allowed:
        return "mixes positions outside of its attention"
    return None
