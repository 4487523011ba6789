"""The state and the gradient norm of a module whose parameters are shards."""

import math
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from ..plugins.io.sharded_checkpoint import StoredTensor
from ..utils.shards import gradient_entries, is_partial, shard_like
from ..weights.state_dicts import clean_name, clean_state_dict


def gradient_norm(
    parameters: Iterable[Tensor], norm_type: float, count_copies: Callable[[Tensor], float], device: torch.device
) -> Tensor:
    """Every rank has to call this. A number that several ranks hold counts once."""
    by_copies: dict[float, list[Tensor]] = {}
    for parameter in parameters:
        if parameter.grad is not None:
            by_copies.setdefault(count_copies(parameter), []).extend(gradient_entries([parameter]))
    total = torch.zeros((), dtype=torch.float64, device=device)
    for copies, gradients in by_copies.items():
        norm = nn.utils.get_total_norm([each for each in gradients if each.numel()], norm_type).to(total)
        if norm_type == math.inf:
            total = torch.maximum(total, norm.nan_to_num(math.inf, math.inf))
        else:
            total = total + norm**norm_type / copies
    if norm_type == math.inf:
        dist.all_reduce(total, dist.ReduceOp.MAX)
        return total
    dist.all_reduce(total)
    return total ** (1 / norm_type)


def state_dict(module: nn.Module, for_saving: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """Each tensor as `for_saving` gives it. Tied parameters stay one tensor."""
    state = clean_state_dict(module)
    first_names: dict[Tensor, str] = {}
    tied_to = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        tied_to[clean_name(name)] = first_names.setdefault(parameter, clean_name(name))
    for key, value in state.items():
        first = tied_to.get(key, key)
        if isinstance(value, Tensor):
            state[key] = state[first] if first != key and first in state else for_saving(value)
    return state


def local_shards(saved: Mapping[str, Any], module: nn.Module) -> dict[str, Any]:
    """What this rank keeps of a saved state dict."""
    targets = clean_state_dict(module)
    state = copy(saved) if isinstance(saved, dict) else dict(saved)  # a copy keeps the layers' versions
    for key, value in saved.items():
        state[key] = laid_out_like(value, targets.get(clean_name(key)))
    return state


def laid_out_like(value: Any, like: Any) -> Any:
    """What this rank keeps of a saved value that belongs to the tensor `like`."""
    if isinstance(value, Tensor) and is_partial(like) and not is_partial(value) and value.shape == like.shape:
        return shard_like(like, value)
    return apply_to_collection(value, StoredTensor, StoredTensor.whole)  # its files may be pruned later
