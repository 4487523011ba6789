"""Gloo under the name "nccl", with the rules that NCCL adds.

- It takes only CUDA tensors, on the device that the group was bound to: `device_id`, or else `cuda:LOCAL_RANK`.
- Every operation, a send too, holds its rank until the others have come to it. A real one holds the device, and the
  host only once that waits for anything. A program that passes here is safe wherever it waits.
- So two ranks must start the operations that they share in one order, over all groups. Where a real job could hang,
  this raises.
"""

import ctypes
import itertools
import os
import threading
from collections import defaultdict

_ANNOUNCE = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p
)
_kept = []  # torch holds only the C++ half of a group, and the backend only the address of the callback
_counters = defaultdict(itertools.count)
_lock = threading.Lock()


def install(c10d, backend):
    """Register it with `torch.distributed.distributed_c10d`."""

    class ProcessGroupNCCL(c10d.ProcessGroupGloo):
        Options = type("Options", (), {"split_from": None})

        def __init__(self, store, rank, size, options):
            if not backend.start_driver():
                raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
            if options.split_from is not None:
                self.perform_nocolor_split(None)
            super().__init__(store, rank, size, timeout=options._timeout)
            self.options.global_ranks_in_group = options.global_ranks_in_group
            self.options.group_name = options.group_name
            _kept.append(self)

        def eager_connect_single_device(self, device):
            backend.touch_device(device.index)

        def perform_nocolor_split(self, device):
            _meet(c10d, range(c10d.get_world_size()), "split the default communicator")

    def announce(name, operation, peer, device, text):
        try:
            group = c10d._resolve_process_group(name.decode())
            if "nccl" not in c10d.get_backend_config(group):
                return 0
            _check_device(group, device, backend.count_devices())
            _check_order(c10d, group, operation.decode().removeprefix("c10d::"), peer)
        except Exception as error:
            message = f"Pretend NCCL: {error}".encode()[:1000] + b"\0"
            ctypes.memmove(text, message, len(message))
            return -1
        return 1

    def split_group(parent_pg=None, split_ranks=None, timeout=None, **_):
        return c10d.new_subgroups_by_enumeration(split_ranks, timeout)[0]

    c10d.split_group = split_group  # which would copy gloo's options
    _kept.append(_ANNOUNCE(announce))
    backend.set_announce(_kept[-1])
    c10d.ProcessGroupNCCL, c10d._NCCL_AVAILABLE = ProcessGroupNCCL, True


def _check_device(group, device, count):
    bound = int(os.environ.get("LOCAL_RANK", 0)) % count
    if group.bound_device_id is not None:
        bound = group.bound_device_id.index
    if device != bound:
        raise RuntimeError(f"the tensor is on cuda:{device}, but the communicator is bound to cuda:{bound}")


def _check_order(c10d, group, operation, peer):
    ranks = c10d.get_process_group_ranks(group)
    if operation == "send":
        ranks, operation = [ranks[peer]], f"send from {c10d.get_rank()}"
    elif operation == "recv_":
        ranks, operation = [ranks[peer]], f"send from {ranks[peer]}"
    _meet(c10d, ranks, f"{operation} in group {group.group_name}")


def _meet(c10d, ranks, action):
    """Wait until each of the ranks has come to the next operation that it shares with this one, and compare."""
    store, own = c10d._get_default_store(), c10d.get_rank()
    with _lock:
        turns = {rank: next(_counters[c10d.group.WORLD, rank]) for rank in ranks if rank != own}
    for rank, turn in turns.items():
        store.set(f"pretend nccl/{own}/{rank}/{turn}", action)
    for rank, turn in turns.items():
        other = store.get(key := f"pretend nccl/{rank}/{own}/{turn}").decode()
        store.delete_key(key)
        if other != action:
            raise RuntimeError(f"rank {own} has come to '{action}', but rank {rank} to '{other}'. This can deadlock.")
