"""Parameters on the meta device that wait for `load_weights`. One whose values the user's code touches is read at once.

So it can be changed, copied from or resized as if the model had been loaded, and all others still take no memory.
"""

import copy
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ..integrations.dispatch import plain_tensor_functions
from ..integrations.modules import parameter_dict
from ..integrations.pytree import tree_leaves
from .converted import read_whole
from .plan import Planned, planned_for, set_planned
from .unfilled import needs_values

_NOTE = "_planned"
# These only move, convert or shard a parameter. Its note stays on the layer, and the values are read afterwards.
_PLACING_CODE = ("fulmen.", "torch.distributed.", "torch.nn.modules.module", "torch.nn.parameter", "torch.optim.")
_PASSING_CODE = ("torch.overrides", "torch._tensor", "torch.utils._device")


class AwaitingParameter(nn.Parameter):
    """A parameter has this class from `load_weights` until it is read, or a strategy places it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        read_if_touched(func, args, kwargs or {})
        with plain_tensor_functions():
            return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _awaiting(self.shape, self.dtype, self.requires_grad, copy.deepcopy(vars(self), memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _awaiting, (self.shape, self.dtype, self.requires_grad, dict(vars(self)))


def _awaiting(shape: torch.Size, dtype: torch.dtype, requires_grad: bool, attributes: dict[str, Any]) -> nn.Parameter:
    parameter = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad)
    vars(parameter).update(attributes)
    parameter.__class__ = AwaitingParameter
    return parameter


def await_values(parameter: Tensor, planned: Planned) -> None:
    """Watch a parameter. One that is a shard already is left as it is."""
    if type(parameter) in (nn.Parameter, AwaitingParameter):
        vars(parameter)[_NOTE] = planned
        planned.is_watched = True
        parameter.__class__ = AwaitingParameter


def read_if_touched(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Before a call of a torch function."""
    awaiting = [each for each in tree_leaves((args, kwargs)) if type(each) is AwaitingParameter]
    if not awaiting:
        return
    name = getattr(func, "__name__", "")
    if _caller(sys._getframe(1)).startswith(_PLACING_CODE) and name != "copy_":
        if name == "empty_like":  # `to_empty` makes new parameters, which must not pass for the user's own
            for parameter in awaiting:
                vars(parameter)[_NOTE].may_be_moved = True
    elif needs_values(func):
        read_now(awaiting)


def _caller(frame: FrameType | None) -> str:
    """The module whose code has called the torch function."""
    while frame is not None:
        module: str = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name != "__torch_function__" and module not in _PASSING_CODE:
            return module
        frame = frame.f_back
    return ""


def read_now(parameters: Iterable[Tensor]) -> None:
    """Give those that wait their values, on the host. They stay the same objects."""
    for parameter in parameters:
        if type(parameter) is AwaitingParameter:
            planned: Planned = vars(parameter).pop(_NOTE)
            values = nn.Parameter(read_whole(planned.stored, parameter.dtype), parameter.requires_grad)
            vars(values).update(vars(parameter))
            torch.utils.swap_tensors(parameter, values)
            planned.is_read = True


class ResizeEmbeddings:
    """Takes the place of a Hugging Face model's `resize_token_embeddings`, which needs the old rows beforehand."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            if layer is not None:
                read_now(list(layer.parameters()))
        with torch.device("cpu"):
            return type(model).resize_token_embeddings(model, *args, **kwargs)


def stop_watching(module: nn.Module) -> None:
    """Before the module is placed: bring the layers' notes up to date with what the user has assigned."""
    watched: list[Any] = []
    for layer in module.modules():
        if isinstance(vars(layer).get("resize_token_embeddings"), ResizeEmbeddings):
            del vars(layer)["resize_token_embeddings"]
        notes = planned_for(layer)
        for name, parameter in parameter_dict(layer).items():
            if type(parameter) is AwaitingParameter:
                set_planned(layer, name, vars(parameter)[_NOTE])  # it may have been tied to this layer since
                watched.append(parameter)
            elif name in notes and _is_assigned(parameter, notes[name]):
                set_planned(layer, name, None)
    for parameter in dict.fromkeys(watched):
        vars(parameter).pop(_NOTE).is_watched = False
        parameter.__class__ = nn.Parameter


def _is_assigned(parameter: Tensor | None, planned: Planned) -> bool:
    """Whether the user has put it in the place of one that waited. A shard is still that one."""
    return planned.is_watched and not planned.may_be_moved and type(parameter) in (nn.Parameter, type(None))
