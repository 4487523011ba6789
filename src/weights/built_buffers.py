"""`empty_init` on the meta device: tensors still get the values that their constructors compute.

The calls on meta tensors are noted. Those that led to a buffer, such as a rotary table, are made again on the host at
once. Parameters take no memory yet: their calls are kept as recipes, for when a strategy fills the layer.
"""

import functools
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks

from ..integrations.modules import buffer_dict, parameter_dict
from ..integrations.pytree import tree_leaves, tree_map
from ..integrations.tensors import storage_id, write_count
from .awaiting import AwaitingParameter, read_if_touched
from .plan import planned_for
from .recipes import Call, Recipe, View, follow, keep_recipe
from .unfilled import needs_values

_ATTRIBUTE = "_built_buffers"
_FRAMES_TO_SEARCH = 8


def take_built(owner: nn.Module) -> dict[str, Tensor]:
    """The values of a module's own meta buffers by name. It gives them once."""
    built: dict[str, Tensor] = vars(owner).pop(_ATTRIBUTE, {})
    return built


@contextmanager
def on_meta_device() -> Iterator[None]:
    """Build modules on the meta device, and keep what gives their tensors values."""
    seen: dict[int, nn.Module] = {}
    recorder = _Recorder()

    def note(owner: nn.Module, name: str, value: Any) -> None:
        seen[id(owner)] = owner
        if _is_ours(value) and (name in parameter_dict(owner) or name in buffer_dict(owner)):
            recorder.replacements.add(storage_id(value))

    with (
        module_hooks.register_module_buffer_registration_hook(note),
        module_hooks.register_module_parameter_registration_hook(note),
        module_hooks.register_module_module_registration_hook(note),
        warnings.catch_warnings(),
        torch.device("meta"),
        recorder,
    ):
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")  # the copy is made later
        yield
    owners: dict[int, nn.Module] = {}
    for top in seen.values():
        if id(top) not in owners:
            owners.update({id(owner): owner for owner in top.modules()})
    _hand_out(recorder, list(owners.values()))


def _hand_out(recorder: "_Recorder", owners: list[nn.Module]) -> None:
    """Give each owner the recipes of its tensors, and the values of those that need no parameter."""
    of_parameters = {storage_id(each) for owner in owners for each in parameter_dict(owner).values() if _is_ours(each)}
    pretrained = {
        storage_id(tensor): planned.stored.name
        for owner in owners
        for name, planned in planned_for(owner).items()
        if _is_ours(tensor := getattr(owner, name, None))
    }
    small: dict[tuple[int, str], Recipe] = {}
    for place, owner in enumerate(owners):
        for name, tensor in (*parameter_dict(owner).items(), *buffer_dict(owner).items(), *vars(owner).items()):
            if not _is_ours(tensor) or (recipe := recorder.recipe_of(tensor)) is None:
                continue
            needed = {storage_id(tensor)}.union(*(call.reads for call in recipe.calls))
            if name not in planned_for(owner) and any(call.name == "copy_" for call in recipe.calls):
                sources = needed & pretrained.keys()
                recipe.pretrained_source = min((pretrained[key] for key in sources), default=None)
            if name not in vars(owner):
                keep_recipe(owner, name, recipe)
            if needed.isdisjoint(of_parameters):
                small[place, name] = recipe
    for (place, name), value in follow(small, torch.device("cpu")).items():
        owner = owners[place]
        if name in buffer_dict(owner):  # it stays on the meta device, with the rest of its layer
            vars(owner).setdefault(_ATTRIBUTE, {})[name] = value
        else:
            vars(owner)[name] = value


def _is_ours(value: Any) -> TypeGuard[Tensor]:
    return type(value) in (Tensor, nn.Parameter, AwaitingParameter) and value.is_meta and value.layout == torch.strided


@functools.cache
def _method_names() -> dict[int, str]:
    return {id(method): name for kind in Tensor.__mro__ for name, method in vars(kind).items() if callable(method)}


class _Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.replacements: set[int] = set()  # tensors that were put in the place of a layer's own
        self._count = 0
        self._writers: dict[int, list[Call]] = defaultdict(list)
        self._memories: list[Any] = []  # kept alive, so that no key is used twice

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        read_if_touched(func, args, kwargs)
        args, kwargs = self._beside_real_tensors(func, args, kwargs)
        if name == "__get__" and getattr(func.__self__, "__name__", "") == "is_meta":
            self._note_skipped_initialiser(sys._getframe(1))
        elif name == "tensor" and type(args[0] if args else None) is list and not args[0]:
            self._run_skipped_initialisation(sys._getframe(1))
        elif name == "__set__" and getattr(func.__self__, "__name__", "") == "data" and _is_ours(args[0]):
            args = (args[0], self._as_replacement(args[1]))
        if name in ("__get__", "__set__"):  # `.data = other` only points a tensor at other memory
            return func(*args, **kwargs)
        inputs = list(filter(_is_ours, tree_leaves((args, kwargs))))
        reads = {storage_id(each) for each in inputs}
        versions = [None if each.is_inference() else write_count(each) for each in inputs]
        result = func(*args, **kwargs)
        written = [each for each, old in zip(inputs, versions, strict=True) if old is None or write_count(each) != old]
        new = [each if _is_ours(each) and storage_id(each) not in reads else None for each in tree_leaves(result)]
        if name == "__deepcopy__":
            func = torch.clone
            args = args[:1]
            kwargs = {}
            written = []
        if written or any(each is not None for each in new):
            self._note(func, args, kwargs, written, new)
        return result

    def _beside_real_tensors(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """A weight that has been read needs real values beside it, as when a row is set to a new tensor."""
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if not tensors or tensors[0].is_meta or not tensors[0].ndim or not needs_values(func):
            return args, kwargs
        recipes = {id(each): self.recipe_of(each) for each in tensors if _is_ours(each)}
        if not recipes or not all(recipes.values()):
            return args, kwargs
        with torch.device("cpu"):
            values = follow(recipes, tensors[0].device)  # type: ignore[arg-type]
        real: tuple[Any, dict[str, Any]] = tree_map(lambda each: values.get(id(each), each), (args, kwargs))
        return real

    def _as_replacement(self, value: Any) -> Any:
        """What a meta tensor's `data` can be set to, so that it gets these values later."""
        if isinstance(value, Tensor) and not value.is_meta:
            with self:  # a mode is off while it handles a call
                value = torch.empty(value.shape, dtype=value.dtype, device="meta").copy_(value.detach())
        if _is_ours(value):
            self.replacements.add(storage_id(value))
        return value

    def _note(self, function: Any, args: Any, kwargs: Any, written: list[Tensor], new: list[Tensor | None]) -> None:
        def kept(value: Any) -> Any:
            if _is_ours(value):
                return self._view_of(value)
            return value.detach().clone() if isinstance(value, Tensor) else value  # the constructor may change it

        arguments = tree_map(kept, (tuple(args), dict(kwargs)))
        reads = {each.memory for each in tree_leaves(arguments) if isinstance(each, View)}
        results = [None if each is None else self._view_of(each) for each in new]
        function = _method_names().get(id(function), function)
        self._count += 1
        call = Call(self._count, function, arguments, torch.get_default_dtype(), results, reads)
        for key in {storage_id(each) for each in (*written, *new) if each is not None}:
            self._writers[key].append(call)

    def _view_of(self, tensor: Tensor) -> View:
        self._memories.append(memory := tensor.untyped_storage())
        offset = int(tensor.storage_offset())
        return View(storage_id(tensor), memory.nbytes(), tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)

    def _note_skipped_initialiser(self, frame: FrameType) -> None:
        """Some of `torch.nn.init`, such as `orthogonal_`, ask whether a tensor is on the meta device, and return."""
        function = vars(nn.init).get(frame.f_code.co_name)
        if getattr(function, "__code__", None) is not frame.f_code or not _is_ours(frame.f_locals.get("tensor")):
            return
        names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
        given = {name: frame.f_locals[name] for name in names}
        self._note(function, (), given, [given["tensor"]], [])

    def _run_skipped_initialisation(self, frame: FrameType | None) -> None:
        """A Hugging Face model makes an empty tensor to learn the device, and skips its initialisation on this one."""
        for _ in range(_FRAMES_TO_SEARCH):
            if frame is None or frame.f_code.co_name == "initialize_weights":
                return
            model = frame.f_locals.get("self") if frame.f_code.co_name == "init_weights" else None
            if hasattr(model, "save_pretrained") and hasattr(model, "initialize_weights"):
                with self:  # a mode is off while it handles a call
                    model.initialize_weights()  # type: ignore[union-attr]
                return
            frame = frame.f_back

    def recipe_of(self, tensor: Tensor) -> Recipe | None:
        """`None` if no call in this block has written the tensor."""
        if not self._writers.get(storage_id(tensor)):
            return None
        chosen: set[Call] = set()
        waiting = [(storage_id(tensor), self._count + 1)]
        followed_to: dict[int, int] = {}
        while waiting:
            key, before = waiting.pop()
            if followed_to.get(key, 0) >= before:
                continue
            followed_to[key] = before
            for call in self._writers[key]:
                if call.number < before and call not in chosen:
                    chosen.add(call)
                    waiting += [(read, call.number) for read in call.reads]
        return Recipe(self._view_of(tensor), list(chosen), is_replacement=storage_id(tensor) in self.replacements)
