"""Keeping the ranks that work on one batch together alike: in their random numbers, and in their batches."""

import random
import zlib
from collections import Counter
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ...errors import MisconfigurationException
from ...utils.digests import tensor_checksum
from ...utils.nesting import tensors_by_place
from ...utils.random_state import RandomState

_COMPARED_BATCHES = 3


class SameBatch:
    """The ranks of `group`, a gloo group."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group = group
        self._device = device
        self._calls: Counter[str] = Counter()

    def begin(self, method: str, trains: bool, arguments: Any) -> None:
        """Before a step. Code that runs on rank zero alone may have drawn numbers, which would change its dropout."""
        if trains and not self._are_alike(_random_digest(self._device)):
            box = [RandomState(device=self._device).state_dict()]
            dist.broadcast_object_list(box, group=self._group, group_src=0)
            RandomState.from_state_dict(box[0]).restore(device=self._device)
            self._calls.clear()  # the batch may have been made from those numbers
        if self._calls[method] < _COMPARED_BATCHES:
            self._calls[method] += 1
            if not self._are_alike(_batch_digest(arguments)):
                raise MisconfigurationException(
                    f"The ranks {dist.get_process_group_ranks(self._group)} share one copy of the model, but got "
                    "different batches. Divide the data, and seed its randomness, by "
                    "strategy.distributed_sampler_kwargs rather than by the global rank. Give code that draws random "
                    "numbers on only some ranks a generator of its own."
                )

    def _are_alike(self, digest: int) -> bool:
        extremes = torch.tensor([digest, -digest], device="cpu")
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self._group)
        return not extremes.sum()


def _random_digest(device: torch.device) -> int:
    of_numpy: Any = np.random.get_state()
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    digests = [zlib.crc32(of_numpy[1].data), *map(tensor_checksum, states)]
    return hash((random.getstate()[1], of_numpy[2], *digests)) % 2**62


def _batch_digest(arguments: Any) -> int:
    tensors = [each for _, each in tensors_by_place(arguments) if type(each) is Tensor and not each.is_sparse]
    return hash(tuple((each.shape, tensor_checksum(each)) for each in tensors if not each.requires_grad)) % 2**62
