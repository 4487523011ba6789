"""Watching the operations of a real step: whether they need the host, and whether they are those of the last one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from .guards import PLAIN, is_wrapper
from .obstacle import Authors, Obstacle, Place

aten = torch.ops.aten

_ON_DEVICE = "Keep values on the device: use torch.where in place of `if` or a mask, and give self.log the tensor."
_SWITCHES = {
    "torch.distributions": "Pass validate_args=False to the distribution.",
    "torch.nn.modules.transformer": "Say whether the mask is causal, with is_causal.",
    "transformers": "Use attn_implementation='sdpa' with the latest transformers, or pass a ready 4-D attention_mask.",
}


class Trace(TorchDispatchMode):
    """Records each operation on the device with its constants, and which earlier results it works on.

    Attributes:
        obstacle: The first thing seen that a graph cannot hold.
        written: The memory that operations have changed in place.
    """

    supports_higher_order_operators = True

    def __init__(self, device: torch.device, authors: Authors) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.obstacle: Obstacle | None = None
        self.written: set[StorageWeakRef] = set()
        self._device_type = device.type
        self._authors = authors
        self._entries: list[tuple[str, Any, Place | None]] = []
        self._numbers: dict[StorageWeakRef, int] = {}
        self._from_outside: dict[StorageWeakRef, Place | None] = {}
        self._is_aside = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or else compiled code would run uncompiled here, and round differently

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "namespace", None) == "profiler":
            return func(*args, **kwargs)
        given = tensors_in((args, kwargs))
        if any(map(is_wrapper, types)) and all(tensor.layout == torch.strided for tensor in given):
            return NotImplemented  # the subclass goes first, and its own operations then come here
        target = kwargs.get("device") or (given[0].device if given else torch.device("cpu"))
        is_on_device = self._device_type in {target.type, *(tensor.device.type for tensor in given)}
        self._check(func, args, kwargs, given, target, is_on_device)
        if is_on_device:
            self.note(str(func), (args, kwargs), by_value=func is aten.lift_fresh.default)
        self.written.update(storages(tensors_in(_written_by(func, args, kwargs))))
        result = func(*args, **kwargs)
        if is_on_device:
            for storage in storages(tensors_in(result)):
                self._numbers.setdefault(storage, len(self._numbers))
        return result

    def _check(
        self, func: Any, args: Any, kwargs: Any, given: list[Tensor], target: torch.device, is_on_device: bool
    ) -> None:
        tags = getattr(func, "tags", ())
        name = str(func).removeprefix("aten.").partition(".")[0]
        is_random = torch.Tag.nondeterministic_seeded in tags
        crosses = name in ("_to_copy", "copy_") and len({target.type, *(each.device.type for each in given)}) > 1
        is_sized = kwargs.get("output_size") is not None or (name == "index" and not _has_mask(args[1]))
        if not is_on_device:
            if is_random:
                self.refuse("it draws random numbers on the host", "Draw them on the device: pass device=self.device.")
        elif torch.Tag.data_dependent_output in tags or (crosses and target.type != self._device_type):
            self._refuse_wait("it reads a tensor's value")
        elif torch.Tag.dynamic_output_shape in tags and not is_sized:
            self._refuse_wait(f"the shape of a result ({name}) depends on a tensor's values")
        elif crosses:
            advice = "Make the tensor on the device, as torch.full does, or once in __init__ with register_buffer."
            self.refuse("it copies a tensor from the host", advice)
        elif is_random and kwargs.get("generator") is not None:
            self.refuse("it draws from a random generator of its own", "Use the device's default generator.")
        elif name == "_cudnn_rnn" and all(_by_name(func, args, kwargs)[each] for each in ("dropout", "train")):
            advice = "Stack single layers with nn.Dropout between them."
            self.refuse("cuDNN keeps the dropout state of a recurrent layer where no graph can follow it", advice)
        elif is_random and _is_recomputed_draw(func, args, kwargs):
            advice = "Use no dropout inside activation checkpointing."
            self.refuse("it draws random numbers in the backward pass, from a state that the host restores", advice)
        elif any(tensor.layout != torch.strided for tensor in given):
            self.refuse("it works on sparse tensors, whose size varies", "Use dense ones, as with sparse=False.")

    def refuse(self, cause: str, advice: str) -> None:
        """Note an obstacle at the user's line that is running. The step goes on."""
        if self.obstacle is None:
            self.obstacle = Obstacle(cause, advice, self._authors.here())

    def _refuse_wait(self, cause: str) -> None:
        library = self._authors.library_here() or ""
        advice = next((advice for prefix, advice in _SWITCHES.items() if library.startswith(prefix)), _ON_DEVICE)
        self.refuse(f"{cause}, in {library}" if library else cause, advice)

    def note_wait(self) -> None:
        """Note that the host has just waited for the device."""
        if not self._is_aside:
            self._refuse_wait("an operation makes the host wait for the device")

    def note(self, name: str, arguments: Any, by_value: bool = False) -> None:
        """Add an entry that later steps have to repeat."""
        place = self._authors.here()
        self._entries.append((name, [self._describe(each, place, by_value) for each in tree_leaves(arguments)], place))

    def _describe(self, value: Any, place: Place | None, by_value: bool) -> Any:
        if not isinstance(value, Tensor):
            if isinstance(value, PLAIN):
                return repr(value)
            return type(value)
        storage = next(iter(storages([value])), None)
        if storage is not None and storage not in self._numbers:
            # What the host has computed is frozen into a graph.
            if value.device.type == "cpu" and (by_value or self._device_type != "cpu"):
                return repr(value.tolist())
            self._numbers[storage] = len(self._numbers)
            self._from_outside[storage] = place
        return self._numbers.get(storage), None if value.is_nested else value.shape, value.dtype  # type: ignore[arg-type]

    @contextmanager
    def aside(self) -> Iterator[None]:
        """The context of work that will be done on the host after each replay, and so may do anything."""
        self._is_aside = True
        try:
            with _disable_current_modes():
                yield
        finally:
            self._is_aside = False

    def has_used(self, tensors: Iterable[Tensor]) -> bool:
        """Whether an operation has worked on any of these."""
        return any(storage in self._numbers for storage in storages(tensors))

    def finish(self, passing: Iterable[Tensor]) -> None:
        """Keep, of the tensors that came from outside the step, those that a graph would go on pointing at."""
        fed = set(storages(passing))
        self._from_outside = {
            storage: place
            for storage, place in self._from_outside.items()
            if storage not in fed and not storage.expired()
        }
        self._numbers = {}
        self.written = set()

    def difference(self, earlier: Trace) -> Obstacle | None:
        """What this step did differently from an earlier one."""
        advice = "Whatever changes from step to step has to be in the batch, or in a tensor that is updated in place."
        for own, other in zip_longest(self._entries, earlier._entries):
            if own is None or other is None or own[:2] != other[:2]:
                name, _, place = own or other
                if own and other and name == other[0]:
                    what = f"the arguments of {name}"
                else:
                    what = "the operations"
                return Obstacle(f"{what} differ from step to step", advice, place)
        for storage, place in self._from_outside.items():
            if storage not in earlier._from_outside:
                return Obstacle("it works on another tensor in each step", advice, place)
        return None


def storages(tensors: Iterable[Tensor]) -> list[StorageWeakRef]:
    """The memory behind tensors, as keys that do not keep it alive."""
    dense = (each for each in tensors if each.layout == torch.strided and torch._C._has_storage(each))
    return [StorageWeakRef(tensor.untyped_storage()) for tensor in dense]


def tensors_in(data: Any) -> list[Tensor]:
    """The tensors in nested containers, in order."""
    return [leaf for leaf in tree_leaves(data) if isinstance(leaf, Tensor)]


def _by_name(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operator's arguments. Those left at their default are `None`."""
    return dict(zip_longest((each.name for each in func._schema.arguments), args)) | kwargs


def _written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    if not isinstance(func, torch._ops.OpOverload) or torch.Tag.inplace_view in func.tags:
        return []
    return [_by_name(func, args, kwargs)[each.name] for each in func._schema.arguments if each.is_write]


def _is_recomputed_draw(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    given = _by_name(func, args, kwargs)
    draws = "backward" not in str(func) and given.get("dropout_p", True) and given.get("dropout", True)
    return bool(draws) and torch._C._current_graph_task_id() != -1


def _has_mask(indices: Iterable[Tensor | None]) -> bool:
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)
