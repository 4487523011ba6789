"""Small functions that training code expects to find in `utilities`."""

import gc
import os
import pickle
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from ..errors import MisconfigurationException
from ..integrations.dtensor import is_sharded
from .shards import gather_whole, source_rank

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "CUDNN_STATUS_NOT_SUPPORTED", "CUBLAS_STATUS_ALLOC_FAILED")


def grad_norm(module: nn.Module, norm_type: float | int | str, group_separator: str = "/") -> dict[str, Tensor]:
    """The norm of each parameter's gradient, and of all together, with names for `self.log_dict`."""
    order = float(norm_type)
    if not order > 0:
        raise MisconfigurationException(f"norm_type={norm_type!r} must be a positive number, or 'inf'.")
    gradients = {name: each.grad for name, each in module.named_parameters() if each.grad is not None}
    norms = {f"grad_{order}_norm{group_separator}{name}": _whole(each.norm(order)) for name, each in gradients.items()}
    if any(source_rank(each) is not None for each in module.parameters()):  # other stages have the rest
        device = next(module.parameters()).device
        everyones = [norms] * dist.get_world_size()
        dist.all_gather_object(everyones, {name: norm.cpu() for name, norm in norms.items()})
        norms = {name: norm.to(device) for each in everyones for name, norm in each.items()}
    if norms:
        return norms | {f"grad_{order}_norm_total": torch.stack(list(norms.values())).norm(order)}
    return {}


def _whole(tensor: Any) -> Any:
    return gather_whole(tensor) if is_sharded(tensor) else tensor


def is_oom_error(exception: BaseException) -> bool:
    """Whether the exception says that the device or the host ran out of memory."""
    is_named = isinstance(exception, RuntimeError) and any(words in str(exception) for words in _OUT_OF_MEMORY)
    return is_named or isinstance(exception, torch.OutOfMemoryError)


def garbage_collection_cuda() -> None:
    """Free unreachable tensors, and give their GPU memory back."""
    gc.collect()
    torch.cuda.empty_cache()


def recursive_detach(in_dict: Any, to_cpu: bool = False) -> Any:
    """A collection with its tensors detached, and with `to_cpu` on the CPU."""
    return apply_to_collection(in_dict, Tensor, lambda tensor: tensor.detach().cpu() if to_cpu else tensor.detach())


def is_picklable(obj: object) -> bool:
    """Whether `pickle` can save the object."""
    try:
        pickle.dumps(obj)
    except Exception:  # a `__reduce__` may raise anything
        return False
    return True


def suggested_max_num_workers(local_world_size: int) -> int:
    """The loader workers that each of this machine's ranks can have, with a core left for itself."""
    if local_world_size < 1:
        raise MisconfigurationException(f"local_world_size={local_world_size} must be 1 or more.")
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    return max(cores // local_world_size - 1, 1)


def find_usable_cuda_devices(num_devices: int = -1) -> list[int]:
    """The indices of this many GPUs on which a tensor can be made, or with -1 of all such."""
    usable: list[int] = []
    for index in range(torch.cuda.device_count()):
        if len(usable) != num_devices:
            try:
                torch.zeros(1, device=torch.device("cuda", index))
            except RuntimeError:
                continue
            usable.append(index)
    if len(usable) < (1 if num_devices == -1 else num_devices):
        raise MisconfigurationException(
            f"num_devices={num_devices}, but {len(usable)} GPUs can be used. Ask for fewer."
        )
    return usable
