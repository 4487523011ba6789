"""Giving memory and first values to a model that was built on the meta device, one layer at a time."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..distributed.ranks import Ranks
from ..errors import MisconfigurationException
from ..integrations.dtensor import is_sharded, local_part
from ..integrations.modules import buffer_dict, non_persistent_buffers, parameter_dict, reset_method
from ..integrations.tensors import write_count
from ..integrations.transformers import layer_initialiser
from ..utils.libraries import check_built_empty
from ..utils.shards import as_part_of, broadcast_part, shard_like
from .adapters import empty_adapters
from .awaiting import stop_watching
from .built_buffers import take_built
from .plan import all_planned, planned_for, set_planned
from .recipes import Recipe, follow, take_recipes


def direct_tensors(module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    """A module's own parameters and buffers, each after the dict that holds it and its name there."""
    for holder in (parameter_dict(module), buffer_dict(module)):
        yield from ((holder, name, tensor) for name, tensor in list(holder.items()) if tensor is not None)


def children_first(module: nn.Module, path: str = "", seen: set[nn.Module] | None = None) -> Iterator[Any]:
    """Each submodule's name and itself, in the order in which their constructors finish."""
    seen = set() if seen is None else seen
    seen.add(module)
    for name, child in module.named_children():
        if child not in seen:
            yield from children_first(child, f"{path}.{name}".lstrip("."), seen)
    yield path, module


class Materialiser:
    """Initialises each layer whole and only then cuts it, as shards drawn from one seed would all be the same.

    Tensors that wait for `load_weights` only get memory here.

    Args:
        device: Where the tensors go.
        initialise: Fills a module's own tensors. By default they get what the constructor did to them under
            `empty_init`, and failing that what the module's `reset_parameters` does.
    """

    def __init__(self, device: torch.device, initialise: Callable[[nn.Module], Any] | None = None) -> None:
        self._device = device
        self._initialise = initialise
        self._done: dict[Tensor, Tensor] = {}
        self._untied: set[Tensor] = set()
        self._is_pretrained = False
        self._of_library: dict[nn.Module, Callable[[nn.Module], Any]] = {}
        self._empty_on_rank_zero: set[str] | None = None
        self._on_rank_zero: Callable[[Callable[[], None]], None] = lambda check: check()

    @classmethod
    def agreed(
        cls, module: nn.Module, ranks: Ranks, initialise: Callable[..., Any] | None = None, sends: bool = True
    ) -> Materialiser:
        """One with which the ranks act alike, whatever each has on the meta device. Rank zero `sends` its values."""
        check_built_empty(module)
        stop_watching(module)
        self = cls(ranks.device, initialise)
        uses = Counter(tensor for each in module.modules() for _, _, tensor in direct_tensors(each) if tensor.is_meta)
        self._untied = {tensor for tensor, count in uses.items() if count == 1}
        self._is_pretrained = any(all_planned(module))
        self._of_library = _library_initialisers(module)
        if initialise is None:
            for owners, initialise_adapter in empty_adapters(module):
                self._fill_together(owners, initialise_adapter)
        empty = {path for path, each in children_first(module) if any(t.is_meta for _, _, t in direct_tensors(each))}
        self._empty_on_rank_zero = ranks.broadcast(empty)
        self._on_rank_zero = ranks.on_rank_zero
        if not sends and ranks.any(bool(empty - self._empty_on_rank_zero)):
            raise MisconfigurationException(
                "Some ranks have built the module on the meta device, and sync_module_states=False keeps rank zero's "
                "weights from them. Remove that argument."
            )
        return self

    def __call__(self, path: str, module: nn.Module) -> None:
        """Materialise the module's own tensors. Those of its submodules have to be done."""
        slots = list(direct_tensors(module))
        is_empty = any(tensor.is_meta for _, _, tensor in slots)
        built = take_built(module)
        planned = planned_for(module)
        recipes = take_recipes(module)
        if self._is_pretrained and all(name in planned or name in built for _, name, t in slots if t.is_meta):
            is_empty = False
            self._allocate(slots, built)
            if self._empty_on_rank_zero is not None:
                self._empty_on_rank_zero.discard(path)
        needs_values = is_empty if self._empty_on_rank_zero is None else path in self._empty_on_rank_zero
        due = {name: t for _, name, t in slots if t.is_meta and name not in planned and t not in self._done}
        recipes = {
            name: recipes[name] for name in due if name in recipes and recipes[name].view.shape == due[name].shape
        }
        if is_empty:
            for holder, name, tensor in slots:
                # One that has values keeps them, whatever happens to this copy.
                if tensor.is_meta:
                    start = _unset(tensor, self._device, built.get(name))
                else:
                    start = tensor.detach().clone()
                holder[name] = _as(tensor, start)
        if is_empty and needs_values:
            initialise = self._initialise or functools.partial(self._as_constructed, path, due, recipes, built)
            has_shards_below = any(map(is_sharded, module.parameters()))
            with torch.no_grad(), _own_random_stream(self._device, has_shards_below and dist.get_rank() > 0):
                initialise(module)
        # A tied weight keeps the values of its first owner.
        new = {name: holder[name] for holder, name, tensor in slots if tensor.is_meta and tensor not in self._done}
        if needs_values:  # the others get rank zero's
            self._on_rank_zero(
                lambda: self._check(path, module, {name: new[name] for name in new if name not in planned})
            )
        if is_empty:
            for holder, name, tensor in slots:
                if name in new and tensor not in self._done:
                    self._done[tensor] = self._finished(tensor, new[name])
                holder[name] = self._done.get(tensor, tensor)
        for tensor in self._untied.intersection(tensor for _, _, tensor in slots):
            self._done.pop(tensor, None)  # or the whole model would pile up here

    def _as_constructed(
        self, path: str, due: dict[str, Tensor], recipes: dict[str, Recipe], built: dict[str, Tensor], module: nn.Module
    ) -> None:
        """Fill the `due` tensors as the constructor did. `reset_parameters` is for those that it left open."""
        for name, recipe in recipes.items():
            if recipe.pretrained_source is not None:
                raise MisconfigurationException(
                    f"{f'{path}.{name}'.lstrip('.')} is copied from {recipe.pretrained_source}, which load_weights "
                    "reads only later under empty_init. Call load_weights for it too, or build without empty_init."
                )
        values = follow({name: recipes[name] for name in recipes if name not in built}, self._device)
        values |= {name: built[name] for name in recipes if name in built}
        values = {name: value for name, value in values.items() if not value.isnan().any()}
        sure = {name for name in values if not recipes[name].is_placeholder}
        if sure != due.keys():
            _reset_parameters(module, then=self._of_library.get(module))
        for _, name, tensor in direct_tensors(module):
            if name in sure or (name in values and _is_untouched(tensor)):
                tensor.copy_(values[name])

    def _allocate(self, slots: list[Any], built: dict[str, Tensor]) -> None:
        for holder, name, tensor in slots:
            if tensor.is_meta and tensor not in self._done:
                part = torch.empty_like(local_part(tensor), device=self._device)
                self._done[tensor] = _as(tensor, as_part_of(tensor, part.copy_(built[name]) if name in built else part))
            holder[name] = self._done.get(tensor, tensor)

    def _fill_together(self, owners: list[nn.Module], initialise: Callable[[], None]) -> None:
        slots = [slot for owner in owners for slot in direct_tensors(owner) if slot[2].is_meta]
        for holder, name, tensor in slots:
            holder[name] = _as(tensor, _unset(tensor, self._device))
        with torch.no_grad():
            initialise()
        for holder, name, tensor in slots:
            holder[name] = self._finished(tensor, holder[name])

    def _check(self, path: str, module: nn.Module, tensors: dict[str, Tensor]) -> None:
        if self._initialise:
            how = "param_init_fn"
        else:
            how = f"a reset_parameters() method of {type(module).__name__}"
        for name, tensor in tensors.items():
            fault = f"{path}.{name} is on the meta device, and nothing gave it values. Set them in {how}.".lstrip(".")
            if tensor.is_meta or tensor.isnan().any():
                raise MisconfigurationException(fault)
            if tensor.numel() > 1 and _is_untouched(tensor):  # integers have no NaN, and a counter starts from zero
                raise MisconfigurationException(fault)

    def _finished(self, meta: Tensor, whole: Tensor) -> Tensor:
        vars(whole).pop("_is_unset", None)
        if not is_sharded(meta):
            return whole
        broadcast_part(whole, self._device)
        return _as(meta, shard_like(meta, whole, self._device))


def _is_integral(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _is_untouched(tensor: Tensor) -> bool:
    """Whether it is still as `_unset` made it."""
    if not _is_integral(tensor):
        return bool(tensor.isnan().all())
    return hasattr(tensor, "_is_unset") and not write_count(tensor) and not tensor.any()


def _unset(meta: Tensor, device: torch.device, built: Tensor | None = None) -> Tensor:
    if built is not None and built.shape == meta.shape:
        return built.to(device, meta.dtype, copy=True)
    tensor = torch.full(meta.shape, 0 if _is_integral(meta) else float("nan"), dtype=meta.dtype, device=device)
    vars(tensor)["_is_unset"] = True
    return tensor


def allocate(module: nn.Module) -> None:
    """Give tensors on the meta device zeroed memory on the host, for a state dict to be loaded into."""
    stop_watching(module)
    done: dict[Tensor, Tensor] = {}
    of_library = _library_initialisers(module)
    for owner in module.modules():
        built = take_built(owner)
        slots = list(direct_tensors(owner))
        take_recipes(owner)
        for holder, name, tensor in slots:
            set_planned(owner, name, None)
            if tensor.is_meta and name in built:
                holder[name] = built[name].to(tensor.dtype)
            elif tensor.is_meta and (name not in non_persistent_buffers(owner) or owner in of_library):
                holder[name] = done.setdefault(tensor, _as(tensor, torch.zeros_like(tensor, device="cpu")))
        if owner in of_library and any(buffer_dict(owner)[name] is not None for name in non_persistent_buffers(owner)):
            with torch.no_grad():
                of_library[owner](owner)


def _as(old: Tensor, data: Tensor) -> Tensor:
    if isinstance(old, nn.Parameter):
        return nn.Parameter(data, old.requires_grad)
    return data


def _library_initialisers(root: nn.Module) -> dict[nn.Module, Any]:
    """For the layers of pretrained Hugging Face models: the method with which the innermost model initialises them."""
    initialisers = {}
    for model in root.modules():  # an inner model comes later, and so has the last word
        initialise = layer_initialiser(model)
        if initialise is not None and any(all_planned(model)):
            initialisers.update(dict.fromkeys(model.modules(), initialise))
    return initialisers


def _reset_parameters(module: nn.Module, then: Callable[[nn.Module], Any] | None = None) -> None:
    reset = reset_method(module)
    if reset is not None:
        reset()
    if then is not None:
        then(module)


@contextmanager
def _own_random_stream(device: torch.device, is_needed: bool) -> Iterator[None]:
    """For a parent that initialises its children again. On CUDA, torch itself gives shards different values."""
    with torch.random.fork_rng([], enabled=is_needed and device.type == "cpu"):
        if is_needed and device.type == "cpu":
            torch.default_generator.manual_seed(int(torch.randint(2**62, (), device="cpu")) + dist.get_rank())
        yield
