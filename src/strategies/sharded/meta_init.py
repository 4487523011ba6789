"""Giving memory and first values to a model that was built on the meta device, one layer at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...errors import MisconfigurationException
from ...utils.shards import broadcast_part, is_sharded, shard_like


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

    def __call__(self, path: str, module: nn.Module) -> None:
        """Materialise the module's own tensors. Those of its submodules have to be done."""
        slots = list(direct_tensors(module))
        if not any(tensor.is_meta for _, _, tensor in slots):
            return
        for holder, name, tensor in slots:
            if not tensor.is_meta:  # it keeps its values
                holder[name] = _as(tensor, tensor.detach().clone())
                continue
            unset = float("nan") if tensor.is_floating_point() else 0
            holder[name] = _as(tensor, torch.full(tensor.shape, unset, dtype=tensor.dtype, device=self._device))
        initialise = self._initialise or _reset_parameters
        has_shards_below = any(map(is_sharded, module.parameters()))
        with torch.no_grad(), _own_random_stream(self._device, has_shards_below and dist.get_rank() > 0):
            initialise(module)
        for holder, name, tensor in slots:
            if tensor.is_meta and tensor not in self._done:  # a tied weight keeps the values of its first owner
                self._done[tensor] = self._finished(tensor, holder[name], f"{path}.{name}".lstrip("."), module)
            holder[name] = self._done.get(tensor, tensor)

    def _finished(self, meta: Tensor, whole: Tensor, name: str, module: nn.Module) -> Tensor:
        if dist.get_rank() == 0 and (whole.is_meta or whole.isnan().any()):  # the others get rank zero's values
            how = "param_init_fn" if self._initialise else f"a reset_parameters() method of {type(module).__name__}"
            raise MisconfigurationException(
                f"{name} is on the meta device, and nothing gave it values. Set them in {how}."
            )
        if not is_sharded(meta):
            return whole
        broadcast_part(whole, self._device)
        return _as(meta, shard_like(meta, whole, self._device))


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
