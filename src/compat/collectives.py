"""Lightning's objects for a process group of one's own."""

import os
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import torch.distributed as dist
from torch import Tensor

from ..errors import MisconfigurationException
from ..integrations.replacing import replacing
from ..utils.messages import unknown_choice


@runtime_checkable
class CollectibleGroup(Protocol):
    """A group of ranks."""

    def size(self) -> int: ...

    def rank(self) -> int: ...


def _in_group(name: str, changed: str) -> Callable[..., Any]:
    """torch's collective of this name, in the object's group. It returns its first argument, named `changed`."""

    def collective(self: "TorchCollective", *args: Any, **kwargs: Any) -> Any:
        args = tuple(_operation(each) if isinstance(each, str) else each for each in args)
        if "op" in kwargs:
            kwargs["op"] = _operation(kwargs["op"])
        getattr(dist, name)(*args, group=self.group, **kwargs)
        return args[0] if args else kwargs[changed]

    return collective


def _operation(given: Any) -> Any:
    if isinstance(given, str) and not hasattr(dist.ReduceOp, given.upper()):
        raise unknown_choice("op", given, ("sum", "avg", "product", "min", "max"))
    if isinstance(given, str):
        return getattr(dist.ReduceOp, given.upper())
    return given


class TorchCollective:
    """The collectives of `torch.distributed`, bound to one group."""

    _group: Any = None
    _has_started_world = False

    is_available = staticmethod(dist.is_available)
    is_initialized = staticmethod(dist.is_initialized)

    def setup(self, main_address: str | None = None, main_port: Any = None, **kwargs: Any) -> "TorchCollective":
        """Start the default group, unless it runs already. `kwargs` go to `init_process_group`."""
        if not dist.is_initialized():
            given = {"MASTER_ADDR": main_address, "MASTER_PORT": main_port}
            unset = {name: str(value) for name, value in given.items() if value and name not in os.environ}
            with replacing(os.environ, **unset):  # type: ignore[arg-type]
                dist.init_process_group(**kwargs)
            self._has_started_world = True
        return self

    def create_group(self, **kwargs: Any) -> "TorchCollective":
        """Make this object's group. Every rank has to call this. `kwargs` go to `new_group`."""
        if self._group is not None:
            raise MisconfigurationException("This TorchCollective has a group already. Make another one.")
        self._group = dist.new_group(**kwargs)
        return self

    def teardown(self) -> "TorchCollective":
        """End the group, and the default one if `setup` started it."""
        group = self._group
        self._group = None
        if isinstance(group, dist.ProcessGroup):
            dist.destroy_process_group(group)
        if self._has_started_world and dist.is_initialized():
            dist.destroy_process_group()
        self._has_started_world = False
        return self

    @property
    def group(self) -> Any:
        """The group of `create_group`, or else all ranks."""
        if self._group is None:
            return dist.group.WORLD
        return self._group

    @property
    def rank(self) -> int:
        """This process's index in the group, or -1 if it is not in it."""
        return dist.get_rank(self.group)

    @property
    def world_size(self) -> int:
        """The number of ranks in the group."""
        return dist.get_world_size(self.group)

    def barrier(self, device_ids: list[int] | None = None) -> None:
        """Wait for the group's ranks."""
        if self.rank >= 0:
            dist.barrier(self.group, device_ids=device_ids)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """As `barrier`, but the error names the ranks that did not come."""
        dist.monitored_barrier(self.group, timeout, wait_all_ranks)

    def gather(self, tensor: Tensor, gather_list: list[Tensor], dst: int = 0) -> list[Tensor]:
        """Fill rank `dst`'s list with all ranks' tensors."""
        dist.gather(tensor, gather_list, dst, self.group)
        return gather_list

    def gather_object(self, obj: Any, object_gather_list: list[Any], dst: int = 0) -> list[Any]:
        """Fill rank `dst`'s list with all ranks' objects."""
        dist.gather_object(obj, object_gather_list, dst, self.group)
        return object_gather_list

    def send(self, tensor: Tensor, dst: int, tag: int = 0) -> None:
        """Send a tensor to one rank."""
        dist.send(tensor, dst, self.group, tag)

    def recv(self, tensor: Tensor, src: int | None = None, tag: int = 0) -> Tensor:
        """Fill a tensor with what one rank sends."""
        dist.recv(tensor, src, self.group, tag)
        return tensor

    broadcast = _in_group("broadcast", "tensor")
    scatter = _in_group("scatter", "tensor")
    reduce = _in_group("reduce", "tensor")
    all_reduce = _in_group("all_reduce", "tensor")
    all_gather = _in_group("all_gather", "tensor_list")
    reduce_scatter = _in_group("reduce_scatter", "output")
    all_to_all = _in_group("all_to_all", "output_tensor_list")
    all_gather_object = _in_group("all_gather_object", "object_list")
    broadcast_object_list = _in_group("broadcast_object_list", "object_list")
    scatter_object_list = _in_group("scatter_object_list", "scatter_object_output_list")
