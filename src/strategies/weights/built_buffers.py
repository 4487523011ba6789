"""`empty_init` on the meta device: buffers still get the values that their constructors compute.

No file holds a rotary table or a causal mask. So the calls on meta tensors are noted, and those that led to a buffer
are made again on the host. Parameters never take memory.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.utils._pytree import tree_leaves, tree_map

from ...plugins.precision.precision import default_dtype

_ATTRIBUTE = "_built_buffers"
_LEAVE_GARBAGE = ("empty", "empty_like", "new_empty", "empty_strided")


def take_built(owner: nn.Module) -> dict[str, Tensor]:
    """The values of a module's own meta buffers by name. It gives them once."""
    built: dict[str, Tensor] = vars(owner).pop(_ATTRIBUTE, {})
    return built


@contextmanager
def on_meta_device() -> Iterator[None]:
    """Build modules on the meta device, and keep the values of their buffers for `take_built`."""
    seen: dict[int, nn.Module] = {}
    recorder = _Recorder()

    def note(owner: nn.Module, name: str, value: Any) -> None:
        seen[id(owner)] = owner

    with (
        module_hooks.register_module_buffer_registration_hook(note),
        module_hooks.register_module_parameter_registration_hook(note),
        module_hooks.register_module_module_registration_hook(note),
        torch.device("meta"),
        recorder,
    ):
        yield
    owners = {id(owner): owner for top in seen.values() for owner in top.modules()}.values()
    holders = [(owner, holder) for owner in owners for holder in (owner._buffers, vars(owner))]
    slots: list[Any] = [
        (owner, holder, name, each) for owner, holder in holders for name, each in holder.items() if _is_ours(each)
    ]
    values = _replay(recorder.calls, [tensor for *_, tensor in slots])
    for owner, holder, name, tensor in slots:
        if (value := values.get(id(tensor))) is not None and value.shape == tensor.shape:
            # A buffer stays on the meta device, so that `reset_parameters` can still set it. An attribute cannot wait.
            (vars(owner).setdefault(_ATTRIBUTE, {}) if holder is owner._buffers else holder)[name] = value.detach()


def _is_ours(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.is_meta and value.layout == torch.strided


def _memory(tensors: list[Tensor]) -> set[int]:
    return {tensor.untyped_storage()._cdata for tensor in tensors}


@dataclass
class _Call:
    function: Any
    arguments: Any
    dtype: torch.dtype
    results: list[Any]
    reads: set[int]
    writes: set[int]


class _Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        given: Any = ((args[0],), {}) if name == "__deepcopy__" else (args, kwargs or {})
        arguments = tree_map(lambda each: each, given)  # a copy, as the caller may go on to change its lists
        inputs = list(filter(_is_ours, tree_leaves(arguments)))
        versions = [0 if each.is_inference() else each._version for each in inputs]
        result = func(*args, **(kwargs or {}))
        written = [
            each
            for each, version in zip(inputs, versions, strict=True)
            if name == "__set__" or each.is_inference() or each._version != version
        ]
        results = tree_leaves(result)
        if writes := _memory([*written, *filter(_is_ours, results)]):
            function = torch.clone if name == "__deepcopy__" else func
            self.calls.append(_Call(function, arguments, torch.get_default_dtype(), results, _memory(inputs), writes))
        return result


def _replay(calls: list[_Call], wanted: list[Tensor]) -> dict[int, Tensor]:
    """Real tensors by the `id` of their meta ones. Those that depend on parameters or on chance are left out."""
    needed, chosen = _memory(wanted), []
    for call in reversed(calls):
        if call.writes & needed:
            needed |= call.reads
            chosen.append(call)
    real: dict[int, Tensor] = {}
    unknown: set[int] = set()

    def on_host(value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_meta:
            return real[id(value)]
        return torch.device("cpu") if isinstance(value, str | torch.device) and str(value) == "meta" else value

    with torch.random.fork_rng([]), torch.device("cpu"), torch.no_grad():
        for call in reversed(chosen):
            before = torch.get_rng_state()
            metas = [each for each in tree_leaves(call.arguments) if isinstance(each, Tensor) and each.is_meta]
            if call.reads & unknown or any(id(each) not in real for each in metas):
                unknown |= call.writes
                continue
            args, kwargs = tree_map(on_host, call.arguments)
            with default_dtype(call.dtype):
                result = call.function(*args, **kwargs)
            if getattr(call.function, "__name__", "") in _LEAVE_GARBAGE:
                result.fill_(float("nan") if result.is_floating_point() else 0)
            if not torch.equal(before, torch.get_rng_state()):
                unknown |= call.writes
            real |= {id(meta): each for meta, each in zip(call.results, tree_leaves(result), strict=False)}
    return {id(each): real[id(each)] for each in wanted if id(each) in real and not _memory([each]) & unknown}
