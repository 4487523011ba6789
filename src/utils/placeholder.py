"""A tensor whose values are on another stage of a pipeline."""

import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..errors import MisconfigurationException
from ..integrations.dispatch import ValuelessTensor, is_foreach, mutates_arguments, new_wrapper_tensor, returns_values
from ..integrations.pytree import tree_leaves, tree_map_only


class Placeholder(ValuelessTensor):
    """Has a shape, a dtype and a device, but no memory. What is computed from one is one too, and reading it raises.

    Attributes:
        origin: What it stands for, such as `"the output of blocks.0"`.
    """

    origin: str

    @staticmethod
    def __new__(cls, shape: Any, dtype: torch.dtype, device: Any, origin: str, strides: Any = None) -> "Placeholder":
        self = new_wrapper_tensor(cls, shape, dtype, device, strides)
        self.origin = origin
        return self

    def __init__(self, *args: Any) -> None:
        pass

    @property
    def grad(self) -> Tensor | None:
        """`None` to optimizers, which then leave the weight to its stage. A hook's sum must not pass over it."""
        reader = sys._getframe(1)
        if reader.f_globals.get("__name__") == "torch.nn.utils.clip_grad":
            raise MisconfigurationException(
                "torch's clipping functions see only the gradients of this stage of the pipeline. Use the Trainer's "
                "gradient_clip_val, self.clip_gradients or fabric.clip_gradients."
            )
        if not (self.requires_grad and self.is_leaf and _is_users_hook(reader)):
            return None
        gradient = Placeholder(self.shape, self.dtype, self.device, f"the gradient of {self.origin}")
        vars(gradient)["source_rank"] = vars(self).get("source_rank")
        return gradient

    @grad.setter
    def grad(self, value: Any) -> None:
        if value is not None and not isinstance(value, Placeholder):
            raise self.refusal()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        device = kwargs.get("device") or first.device
        source = vars(first).get("source_rank")
        if mutates_arguments(func):
            if is_foreach(func) and not all(map(_is_placeholder, args[0])):
                return _on_own_tensors(func, args, kwargs, first)
            target = kwargs.get("out", args[0])
            if not all(isinstance(each, cls) for each in tree_leaves(target)):
                raise first.refusal()
            return target if returns_values(func) else None
        args, kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
        if name.startswith("new_") or (name.endswith("_like") and source is None):  # these need no values
            return func(*args, **{**kwargs, "device": device})
        try:
            result = func(*args, **{key: value for key, value in kwargs.items() if key != "device"})
        except (RuntimeError, NotImplementedError) as error:
            raise first.refusal() from error

        def wrapped(meta: Tensor) -> Tensor:
            new = cls(meta.shape, meta.dtype, device, first.origin, meta.stride())
            if source is not None and new.shape == first.shape:
                vars(new)["source_rank"] = source
            return new

        return tree_map_only(Tensor, wrapped, result)

    def refusal(self) -> MisconfigurationException:
        """The error for reading it."""
        return MisconfigurationException(
            f"The values of {self.origin} are needed here, but are on another stage of the pipeline. Only a block's "
            "output crosses a cut, and weights are used by calling their layer. In a hook, gradient_clip_val, "
            "self.clip_gradients and fulmen.utilities.grad_norm cover all stages; to work on this one's parameters "
            "alone, take those for which fulmen.strategies.is_on_this_rank is true."
        )

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise self.refusal()

    tolist = numpy = __reduce_ex__ = _refuse

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Placeholder({self.origin}, shape={tuple(self.shape)})"


def is_on_this_rank(tensor: object) -> bool:
    """Whether this rank holds a weight, or a shard of it. Under pipeline parallelism, other stages hold some."""
    return not isinstance(tensor, Placeholder)


def _is_placeholder(value: object) -> bool:
    return isinstance(value, Placeholder)


def _is_users_hook(reader: FrameType) -> bool:
    """Whether the code is neither torch's nor Fulmen's, and is not run by an optimizer."""
    if _package(reader) in ("torch", "fulmen"):
        return False
    frame: FrameType | None = reader
    while frame is not None and _package(frame) != "fulmen":  # which a hook inside a closure is called by
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), Optimizer):
            return False
        frame = frame.f_back
    return True


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _on_own_tensors(func: Any, args: Any, kwargs: dict[str, Any], first: Placeholder) -> None:
    """Run an operation that changes a list of tensors in place, on those that are here."""
    own = [index for index, target in enumerate(args[0]) if not _is_placeholder(target)]
    args = [[value[index] for index in own] if isinstance(value, list | tuple) else value for value in args]
    if any(map(_is_placeholder, tree_leaves((args, kwargs)))):
        raise first.refusal()
    func(*args, **kwargs)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
