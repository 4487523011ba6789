"""Running a layer once split and once whole, to see that both give the same. Neither run leaves a trace."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ...errors import MisconfigurationException
from ...integrations.modules import buffer_dict, parameter_dict, without_forward_hooks
from ...integrations.replacing import replacing
from ...utils.random_state import isolate_rng
from ..recompute.recomputing import keeping_results

_HALF_TYPES = (torch.float16, torch.bfloat16)

T = TypeVar("T")
Fault = TypeVar("Fault")
Arguments = tuple[Any, dict[str, Any]]

_probing_groups: ContextVar[tuple[ProcessGroup, ...]] = ContextVar("probing_groups", default=())
is_probing = ContextVar("is_probing", default=False)
compares_values = ContextVar("compares_values", default=True)
"""An estimate turns it off, as its values are made up. Both runs still take their memory."""


def is_cache(value: Any) -> bool:
    """Whether it is one of transformers' caches of keys and values."""
    return hasattr(value, "get_seq_length")


def map_arguments(
    function: Callable[[Any, Any], Any], args: Any, kwargs: dict[str, Any], copies: bool = True
) -> tuple[Any, dict[str, Any]]:
    """A call's arguments with `function(place, value)` for each, also inside tuples, lists and dicts.

    Without `copies`, a container in which nothing changes stays the caller's, who may look for what is put into it.
    """
    return _mapped(function, (), tuple(args), copies), _mapped(function, (), kwargs, copies)


def _mapped(function: Callable[[Any, Any], Any], place: tuple[Any, ...], value: Any, copies: bool) -> Any:
    """No closure: one that calls itself is a cycle, which would keep activations until the next garbage collection."""
    if type(value) not in (tuple, list, dict):
        return function(place, value)
    items = dict(value.items() if type(value) is dict else enumerate(value))
    new = {key: _mapped(function, (*place, key), item, copies) for key, item in items.items()}
    if not copies and all(new[key] is item for key, item in items.items()):
        return value
    if type(value) is dict:
        return new
    return type(value)(new.values())


def without_cache(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments with `None` for a cache, which a call would add to."""
    return map_arguments(lambda _, value: None if is_cache(value) else value, args, kwargs)


@contextmanager
def probing(layer: nn.Module, in_float32: bool = False, keeps_mode: bool = False) -> Iterator[None]:
    """The context of such a run: in evaluation mode, with no forward hooks, and with copies of the buffers."""
    with ExitStack() as stack:
        stack.callback(is_probing.reset, is_probing.set(True))
        for each in layer.modules():
            buffers = {name: buffer.clone() for name, buffer in buffer_dict(each).items() if buffer is not None}
            # In place of the real ones, whose hooks must not fire.
            parameters = {name: weight.detach() for name, weight in parameter_dict(each).items() if weight is not None}
            if in_float32:
                buffers = widened(buffers)
                parameters = widened(parameters)
            stack.enter_context(replacing(buffer_dict(each), **buffers))
            stack.enter_context(replacing(parameter_dict(each), **parameters))
            mode: dict[str, Any] = {} if keeps_mode else {"training": False}
            if isinstance(each, nn.RNNBase):  # cuDNN has no backward pass in evaluation mode
                mode = {"training": True, "dropout": 0.0}
            stack.enter_context(replacing(vars(each), **mode))
            stack.enter_context(without_forward_hooks(each))
            stack.enter_context(keeping_results(vars(each)))
        if in_float32:
            for device_type in _autocast_devices():
                stack.enter_context(torch.autocast(device_type, enabled=False))
        # An enclosing `checkpoint` would count what is saved here.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        stack.enter_context(isolate_rng())
        stack.enter_context(NoDropout())
        yield


def widened(values: Any) -> Any:
    """The values, with float32 copies of the tensors in a half type."""

    def widen(_: Any, value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype in _HALF_TYPES:
            return value.float()
        return value

    return _mapped(widen, (), values, copies=True)


def _autocast_devices() -> list[str]:
    return [device_type for device_type in ("cpu", "cuda") if torch.is_autocast_enabled(device_type)]


def find_fault_together(
    layer: nn.Module, inputs: list[T], find_fault: Callable[[T, bool], Fault | None], group: ProcessGroup
) -> Fault | None:
    """Why the layer does not give the same split as whole, if it does not. All ranks of the group get one answer.

    Args:
        inputs: What stands for a small sample of the arguments, if there is one, and then for all of them. A fault
            counts only if it shows on each, as a layer may not take the sample.
        find_fault: Compares on one of those, and is told whether to do so in float32. What a half type shows may be
            rounding alone. It has to call `stop_if_any_failed` before each collective of the group.
    """
    is_half = bool(_autocast_devices()) or any(each.dtype in _HALF_TYPES for each in layer.parameters())
    fault = None
    for each in inputs:
        for in_float32 in [False, True] if is_half else [False]:
            token = _probing_groups.set((*_probing_groups.get(), group))
            try:
                fault = first_fault(find_fault(each, in_float32), group)
            except _FailedOnAnotherRank as failure:
                (fault,) = failure.args
            finally:
                _probing_groups.reset(token)
            if fault is None:
                return None
    return fault


class _FailedOnAnotherRank(BaseException):
    """No `Exception`, so that it passes through the code that is checked."""


def stop_if_any_failed(group: ProcessGroup) -> None:
    """Inside `find_fault_together`: give up if another rank of the group has. That one is waiting to say so."""
    if group in _probing_groups.get():
        fault: object = first_fault(None, group)
        if fault is not None:
            raise _FailedOnAnotherRank(fault)


class NoDropout(torch.overrides.TorchFunctionMode):
    """Turns off the dropout that is called as a function."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.dropout:
            return args[0]
        if func is F.scaled_dot_product_attention:
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs = {**kwargs, "dropout_p": 0.0}
        return func(*args, **(kwargs or {}))


def first_difference(split: Mapping[str, Tensor], whole: Mapping[str, Tensor], floor: float = 0.0) -> str | None:
    """The first name whose tensors differ by more than rounding. Those smaller than `floor` count as that large."""
    is_half = any(each.element_size() < 4 or torch.is_autocast_enabled(each.device.type) for each in whole.values())
    for name, expected in whole.items():
        if name not in split or split[name].shape != expected.shape:
            return name
        found, expected = (each.detach().float().nan_to_num(0, 0, 0) for each in (split[name], expected))
        allowed = (5e-2 if is_half else 3e-3) * max(float(expected.norm()), floor)
        if (found - expected).norm() > allowed and compares_values.get():
            return name
    return None


def first_fault(fault: Fault | None, group: Any) -> Fault | None:
    """That of the first rank of the group which has found one."""
    faults = [fault] * group.size()
    dist.all_gather_object(faults, fault, group)
    return next(filter(None, faults), None)


def refuse_together(fault: str | None, group: Any) -> None:
    """Raise on all ranks of the group if one has found a fault."""
    if first := first_fault(fault, group):
        raise MisconfigurationException(first)
