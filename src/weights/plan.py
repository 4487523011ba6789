"""Weights that `load_weights` has promised to tensors on the meta device.

The note is kept on the layer that owns the tensor. So it lasts when the tensor is converted or sharded, and when the
layer is wrapped, copied or sent to a spawned rank.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from ..errors import CheckpointError
from ..integrations.dtensor import is_sharded, local_part, local_region
from .converted import Weight

_ATTRIBUTE = "_planned_weights"


@dataclass
class Planned:
    """Where a tensor's values are.

    Attributes:
        awaits_checkpoint: Whether they are to be read only should a checkpoint lack them.
        is_watched: Whether the tensor is an `AwaitingParameter`, so that another in its place is the user's.
        may_be_moved: Whether torch itself may have put another in its place.
        is_read: Whether it has its values already.
    """

    stored: Weight
    awaits_checkpoint: bool = False
    is_watched: bool = False
    may_be_moved: bool = False
    is_read: bool = False


def planned_for(owner: nn.Module) -> dict[str, Planned]:
    """By the names of a module's own parameters and buffers."""
    return {name: planned for name, planned in vars(owner).get(_ATTRIBUTE, {}).items() if not planned.is_read}


def set_planned(owner: nn.Module, name: str, planned: Planned | None) -> None:
    """Make or drop the note for one tensor."""
    rest = {other: each for other, each in planned_for(owner).items() if other != name}
    vars(owner)[_ATTRIBUTE] = rest if planned is None else {**rest, name: planned}
    if not vars(owner)[_ATTRIBUTE]:
        del vars(owner)[_ATTRIBUTE]


def all_planned(module: nn.Module) -> Iterator[tuple[str, nn.Module, str, Planned]]:
    """For each note in the module: the tensor's full name, its owner, its name there, and the note."""
    for path, owner in module.named_modules():
        for name, planned in planned_for(owner).items():
            yield f"{path}.{name}".lstrip("."), owner, name, planned


def read_share(stored: Weight, tensor: Tensor) -> None:
    """Fill the part of a tensor that this rank holds."""
    if tuple(tensor.shape) != stored.shape:
        raise CheckpointError(
            f"{stored.name} has the shape {stored.shape} in {stored.file}, but has been changed to "
            f"{tuple(tensor.shape)} since load_weights. Change it first, and name it in `new`."
        )
    if (part := local_part(tensor).detach()).numel():
        stored.read_into(part, local_region(tensor) if is_sharded(tensor) else None)
