"""How the tensors of a module that was built on the meta device get the values that its constructor meant.

A recipe is the calls that wrote a tensor's memory, and those that wrote what they read. It is kept on the layer that
owns the tensor, so it lasts when that is converted, split, copied or sent to a spawned rank.
"""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..integrations.pytree import tree_leaves, tree_map
from ..plugins.precision.precision import default_dtype

_ATTRIBUTE = "_recipes"
_LEAVE_GARBAGE = ("empty", "empty_like", "new_empty", "empty_strided")
_MAKE_PLACEHOLDERS = (*_LEAVE_GARBAGE, "zeros", "zeros_like", "ones", "ones_like")


@dataclass(frozen=True)
class View:
    """A tensor as a place in one of the numbered blocks of memory that a constructor has made."""

    memory: int
    memory_bytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def on(self, memories: dict[int, torch.UntypedStorage], device: torch.device) -> Tensor:
        """The real tensor. Memory that no call has written is NaN, or zero for integers."""
        if self.memory not in memories:
            whole = torch.empty(self.memory_bytes // self.dtype.itemsize, dtype=self.dtype, device=device)
            memories[self.memory] = _marked_unset(whole).untyped_storage()
        tensor = torch.empty(0, dtype=self.dtype, device=device)
        return tensor.set_(memories[self.memory], self.offset, self.shape, self.stride)


@dataclass(eq=False)
class Call:
    """One call, with a `View` for each meta tensor.

    Attributes:
        function: The function, or the name of a method of `Tensor`, as not all of those can be pickled.
        results: For each leaf of the result, its view if that is of new memory.
        random_states: By kind of device, the state in which it first drew. A copy of a weight draws the same.
    """

    number: int
    function: Any
    arguments: tuple[Any, Any]
    dtype: torch.dtype
    results: list[View | None]
    reads: set[int]
    random_states: dict[str, Tensor] = field(default_factory=dict)

    @property
    def name(self) -> str:
        if isinstance(self.function, str):
            return self.function
        return getattr(self.function, "__name__", "")

    @property
    def needs_host(self) -> bool:
        """Whether it draws, or has drawn, from a generator of the host."""
        return "cpu" in self.random_states or any(
            isinstance(each, torch.Generator) for each in tree_leaves(self.arguments)
        )

    def run(self, memories: dict[int, torch.UntypedStorage], device: torch.device) -> None:
        """Make the call with real tensors."""

        def real(value: Any) -> Any:
            if isinstance(value, View):
                return value.on(memories, device)
            if isinstance(value, Tensor):
                return value.to(device)
            if isinstance(value, str | torch.device) and str(value) == "meta":
                return device
            return value

        args, kwargs = tree_map(real, self.arguments)
        function = getattr(Tensor, self.function) if isinstance(self.function, str) else self.function
        with default_dtype(self.dtype), self._same_draws(device):
            result = function(*args, **kwargs)
        if self.name in _LEAVE_GARBAGE:
            return
        for view, tensor in zip(self.results, tree_leaves(result), strict=False):
            if view is not None:
                view.on(memories, device).copy_(tensor)

    @contextmanager
    def _same_draws(self, device: torch.device) -> Iterator[None]:
        get_state = torch.get_rng_state
        set_state = torch.set_rng_state
        if device.type != "cpu":
            of_device = torch.get_device_module(device.type)
            get_state = functools.partial(of_device.get_rng_state, device=device)
            set_state = functools.partial(of_device.set_rng_state, device=device)
        before = get_state()
        first = self.random_states.get(device.type)
        if first is not None:
            set_state(first)
        yield
        if first is not None:
            set_state(before)
        elif not torch.equal(before, get_state()):
            self.random_states[device.type] = before


@dataclass(eq=False)
class Recipe:
    """What gives one tensor its values.

    Attributes:
        pretrained_source: The name of a weight from `load_weights` that the calls would need, if there is one.
        is_replacement: Whether the tensor was put in the place of a layer's own, so that even zeros are meant.
    """

    view: View
    calls: list[Call]
    pretrained_source: str | None = None
    is_replacement: bool = False

    @property
    def is_placeholder(self) -> bool:
        """Whether the constructor has only made the tensor, so that `reset_parameters` may be meant to fill it."""
        placeholders = _LEAVE_GARBAGE if self.is_replacement else _MAKE_PLACEHOLDERS
        return all(call.name in placeholders for call in self.calls)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Recipe":
        return self  # a copy of the module gets equal values


def follow(recipes: Mapping[Any, Recipe], device: torch.device) -> dict[Any, Tensor]:
    """The tensors on `device`. Calls come in the constructor's order, and so draw its random numbers."""
    calls = sorted({call for recipe in recipes.values() for call in recipe.calls}, key=lambda call: call.number)
    working = torch.device("cpu") if any(call.needs_host for call in calls) else device
    memories: dict[int, torch.UntypedStorage] = {}
    with torch.no_grad(), working:
        for call in calls:
            call.run(memories, working)
        return {key: recipe.view.on(memories, working).to(device) for key, recipe in recipes.items()}


def keep_recipe(owner: nn.Module, name: str, recipe: Recipe) -> None:
    """Note it for one of a module's own parameters or buffers."""
    vars(owner).setdefault(_ATTRIBUTE, {})[name] = recipe


def take_recipes(owner: nn.Module) -> dict[str, Recipe]:
    """By the names of a module's own parameters and buffers. It gives them once."""
    recipes: dict[str, Recipe] = vars(owner).pop(_ATTRIBUTE, {})
    return recipes


def _marked_unset(tensor: Tensor) -> Tensor:
    return tensor.fill_(float("nan") if tensor.is_floating_point() or tensor.is_complex() else 0)
