"""Finding out whether a program depends on some of a tensor's values: all that follows is computed without them too."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..integrations.autograd import in_backward
from ..integrations.compiler import never_compiled
from ..integrations.dispatch import WrapperTensor, new_wrapper_tensor, without_dispatch, written_by
from ..integrations.pytree import tree_leaves, tree_map, tree_map_only
from .random_state import isolate_rng


class Shadows:
    """All that stem from one tensor.

    Args:
        on_read: Is called when a number or a plain tensor depends on the values.
    """

    def __init__(self, on_read: Callable[[], None]) -> None:
        self._on_read = on_read
        self._holders: list[weakref.ref[object]] = []
        self.is_read = False

    def add(self, holder: object) -> None:
        """Note a tensor, or anything else that has some of the values."""
        self._holders.append(weakref.ref(holder))

    @property
    def are_alive(self) -> bool:
        """Whether the program still holds one, and so may yet read it."""
        return not self.is_read and any(each() is not None for each in self._holders)

    def note_read(self) -> None:
        self.is_read = True
        self._on_read()

    def shadowed(self, tensor: Tensor, is_unknown: Tensor) -> Tensor:
        """The tensor with a shadow that has other values where `is_unknown`, which has its leading dimensions."""
        if self.is_read or not is_unknown.any():
            return tensor
        result: Tensor = _Shadow.apply(tensor, is_unknown, self)  # type: ignore[no-untyped-call]
        return result


class _Shadow(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, is_unknown: Tensor, shadows: Shadows) -> Tensor:
        real = tensor.detach().clone()
        shadow = real.clone()
        others = real[is_unknown]
        if real.is_floating_point():
            generator = torch.Generator(real.device).manual_seed(0)
            others += others.abs().mean().clamp(min=1) * torch.empty_like(others).normal_(generator=generator)
        else:  # indices have to stay valid
            others = (others == 0).to(real.dtype)
        shadow[is_unknown] = others
        return Shadowed(real, shadow, shadows)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        return gradients[0], None, None


class Shadowed(WrapperTensor):
    """Acts as `real_values`. Each operator also runs on `shadow`, and a result that is the same for both is plain."""

    real_values: Tensor
    shadow: Tensor
    shadows: Shadows

    @staticmethod
    def __new__(cls, real: Tensor, shadow: Tensor, shadows: Shadows) -> "Shadowed":
        with torch.inference_mode(real.is_inference()):
            self = new_wrapper_tensor(
                cls, real.shape, real.dtype, real.device, real.stride(), int(real.storage_offset())
            )
        self.real_values = real
        self.shadow = shadow
        self.shadows = shadows
        shadows.add(self)
        return self

    def read(self) -> Tensor:
        if not _are_same(self.real_values, self.shadow):
            self.shadows.note_read()
        return self.real_values

    def unknown_rows(self) -> Tensor:
        """Where the two differ, without the last dimension."""
        return (self.real_values != self.shadow).any(-1)

    def without_shadow(self) -> Tensor:
        """For code that keeps track of `unknown_rows` itself. Gradients pass through."""
        plain: Tensor = _Unshadow.apply(self)  # type: ignore[no-untyped-call]
        return plain

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Shadowed)]
        open_questions = [each.shadows for each in given if not each.shadows.is_read]
        written = written_by(func, args, kwargs)
        real_args, real_kwargs = tree_map_only(Shadowed, lambda each: each.real_values, (args, kwargs))
        if torch.Tag.inplace_view in func.tags:
            with without_dispatch():
                func(*args, **kwargs)

        name = func.overloadpacket.__name__
        if in_backward() or not open_questions or "empty" in name:
            result = func(*real_args, **real_kwargs)
        elif "c10d" in func.namespace or "batch_norm" in name:  # these cannot run twice
            for each in given:
                each.read()
            result = func(*real_args, **real_kwargs)
        else:
            copies = {id(each): each.clone() for each in written if not isinstance(each, Shadowed)}
            shadow = _run_on_shadows(func, args, kwargs, copies)
            result = func(*real_args, **real_kwargs)
            spoils_plain_tensor = any(not _are_same(each, copies[id(each)]) for each in written if id(each) in copies)
            if spoils_plain_tensor or _differs_for_good(result, shadow):
                for shadows in open_questions:
                    shadows.note_read()
            elif not written:
                if len(set(open_questions)) > 1:  # the result can answer only one
                    for shadows in set(open_questions) - {open_questions[0]}:
                        shadows.note_read()
                return tree_map(lambda real, other: _paired(real, other, func, open_questions[0]), result, shadow)

        wrappers = {id(each.real_values): each for each in written if isinstance(each, Shadowed)}
        return tree_map_only(Tensor, lambda each: wrappers.get(id(each), each), result) if wrappers else result


class _Unshadow(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Shadowed) -> Tensor:
        return tensor.real_values.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        return gradients[0]


def _run_on_shadows(func: Any, args: Any, kwargs: Any, copies: dict[int, Tensor]) -> Any:
    """Returns the error, if the shadows make it fail."""

    def shadow_of(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Shadowed):
            return tensor.shadow
        return copies.get(id(tensor), tensor)

    args, kwargs = tree_map_only(Tensor, shadow_of, (args, kwargs))
    try:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        with isolate_rng():  # so that both draw the same
            return func(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        return error


def _differs_for_good(result: Any, shadow: Any) -> bool:
    """A later mask can hide a tensor's values, but not a single number, nor a shape."""
    if isinstance(shadow, Exception):
        return True
    for index, (real, other) in enumerate(zip(tree_leaves(result), tree_leaves(shadow), strict=True)):
        if not isinstance(real, Tensor):
            if real != other:
                return True
        elif real.shape != other.shape or (index == 0 and real.ndim == 0 and not _are_same(real, other)):
            return True
    return False


def _paired(real: Any, shadow: Any, func: Any, shadows: Shadows) -> Any:
    if not isinstance(real, Tensor) or (not func.is_view and _are_same(real, shadow)):
        return real
    return Shadowed(real, shadow, shadows)


def _are_same(real: Tensor, shadow: Tensor) -> bool:
    if real.ndim == 0 and real.is_floating_point():  # a GPU may add up in another order each time
        return torch.allclose(real, shadow, rtol=1e-6, atol=0, equal_nan=True)
    return torch.equal(real, shadow)


def row_by_row(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Call a function that cannot run twice, and that works along the last dimension alone."""
    if not isinstance(tensor, Shadowed):
        return function(tensor)
    return tensor.shadows.shadowed(function(tensor.real_values), tensor.unknown_rows())
