"""Giving memory and first values to a model that was built on the meta device, one layer at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...errors import MisconfigurationException
from ...utils.messages import rank_zero_warn
from ...utils.shards import broadcast_part, is_sharded, shard_like
from ..strategy import Strategy


def direct_tensors(module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    """A module's own parameters and buffers, each after the dict that holds it and its name there."""
    holder: dict[str, Any]
    for holder in (module._parameters, module._buffers):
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

    Args:
        device: Where the tensors go.
        initialise: Fills a module's own tensors. The default is the module's `reset_parameters`.
    """

    def __init__(self, device: torch.device, initialise: Callable[[nn.Module], Any] | None = None) -> None:
        self._device, self._initialise = device, initialise
        self._done: dict[Tensor, Tensor] = {}
        self._empty_on_rank_zero: set[str] | None = None
        self._on_rank_zero: Callable[[Callable[[], None]], None] = lambda check: check()

    @classmethod
    def agreed(
        cls, module: nn.Module, strategy: Strategy, initialise: Callable[..., Any] | None = None, sends: bool = True
    ) -> "Materialiser":
        """One with which the ranks act alike, whatever each has on the meta device. Rank zero `sends` its values."""
        self = cls(strategy.root_device, initialise)
        empty = {path for path, each in children_first(module) if any(t.is_meta for _, _, t in direct_tensors(each))}
        self._empty_on_rank_zero, self._on_rank_zero = strategy.broadcast(empty), strategy.on_rank_zero
        if not sends and strategy.reduce_boolean_decision(bool(empty - self._empty_on_rank_zero), all=False):
            raise MisconfigurationException(
                "Some ranks have built the module on the meta device, and sync_module_states=False keeps rank zero's "
                "weights from them. Remove that argument."
            )
        return self

    def __call__(self, path: str, module: nn.Module) -> None:
        """Materialise the module's own tensors. Those of its submodules have to be done."""
        slots = list(direct_tensors(module))
        is_empty = any(tensor.is_meta for _, _, tensor in slots)
        needs_values = is_empty if self._empty_on_rank_zero is None else path in self._empty_on_rank_zero
        for holder, name, tensor in slots if is_empty else ():
            # One that has values keeps them, whatever happens to this copy.
            holder[name] = _as(tensor, _unset(tensor, self._device) if tensor.is_meta else tensor.detach().clone())
        if is_empty and needs_values:
            initialise = self._initialise or _reset_parameters
            has_shards_below = any(map(is_sharded, module.parameters()))
            with torch.no_grad(), _own_random_stream(self._device, has_shards_below and dist.get_rank() > 0):
                initialise(module)
        # A tied weight keeps the values of its first owner.
        new = {name: holder[name] for holder, name, tensor in slots if tensor.is_meta and tensor not in self._done}
        if needs_values:  # the others get rank zero's
            self._on_rank_zero(lambda: self._check(path, module, new))
        for holder, name, tensor in slots if is_empty else ():
            if name in new and tensor not in self._done:
                self._done[tensor] = self._finished(tensor, new[name])
            holder[name] = self._done.get(tensor, tensor)

    def _check(self, path: str, module: nn.Module, tensors: dict[str, Tensor]) -> None:
        how = "param_init_fn" if self._initialise else f"a reset_parameters() method of {type(module).__name__}"
        for name, tensor in tensors.items():
            fault = f"{path}.{name} is on the meta device, and nothing gave it values. Set them in {how}.".lstrip(".")
            if tensor.is_meta or tensor.isnan().any():
                raise MisconfigurationException(fault)
            # Integers have no NaN. A counter starts from zero, and so may a table.
            is_untouched = hasattr(tensor, "_is_unset") and not tensor._version and not tensor.any()
            if is_untouched and tensor.numel() > 1:
                rank_zero_warn(f"{fault} It holds zeros now.")

    def _finished(self, meta: Tensor, whole: Tensor) -> Tensor:
        vars(whole).pop("_is_unset", None)
        if not is_sharded(meta):
            return whole
        broadcast_part(whole, self._device)
        return _as(meta, shard_like(meta, whole, self._device))


def _is_integral(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _unset(meta: Tensor, device: torch.device) -> Tensor:
    tensor = torch.full(meta.shape, 0 if _is_integral(meta) else float("nan"), dtype=meta.dtype, device=device)
    vars(tensor)["_is_unset"] = True
    return tensor


def allocate(module: nn.Module) -> None:
    """Give tensors on the meta device zeroed memory on the host, for a state dict to be loaded into."""
    done: dict[Tensor, Tensor] = {}
    for owner in module.modules():
        for holder, name, tensor in direct_tensors(owner):
            if tensor.is_meta and name not in owner._non_persistent_buffers_set:
                holder[name] = done.setdefault(tensor, _as(tensor, torch.zeros_like(tensor, device="cpu")))


def _as(old: Tensor, data: Tensor) -> Tensor:
    return nn.Parameter(data, old.requires_grad) if isinstance(old, nn.Parameter) else data


def _reset_parameters(module: nn.Module) -> None:
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if reset is not None:
        reset()


@contextmanager
def _own_random_stream(device: torch.device, is_needed: bool) -> Iterator[None]:
    """For a parent that initialises its children again. On CUDA, torch itself gives shards different values."""
    with torch.random.fork_rng([], enabled=is_needed and device.type == "cpu"):
        if is_needed and device.type == "cpu":
            torch.default_generator.manual_seed(int(torch.randint(2**62, (), device="cpu")) + dist.get_rank())
        yield
