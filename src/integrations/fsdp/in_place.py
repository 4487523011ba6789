"""Keeping what a step writes into gathered parameters, which FSDP would free without a look."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...errors import MisconfigurationException
from ..dtensor import is_sharded, local_part
from ..replacing import replacing
from .units import parameter_groups

if TYPE_CHECKING:
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

_DATA: Any = vars(torch._C.TensorBase)["data"]


class GatheredParameter(nn.Parameter):
    """A parameter that FSDP gathers into. Writes through `.data` are counted too, and still hidden from autograd.

    Attributes:
        own_data: An alias of its memory. `.data` is a detached view of this, so the alias counts those writes.
        is_replaced: Whether it points at other memory now, as after an assignment to `.data`.
    """

    own_data: Any = None  # a copy has none, and acts as any parameter
    is_replaced = True

    @property
    def data(self) -> Any:
        if self.is_replaced:
            return _DATA.__get__(self)
        return self.own_data.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        _DATA.__set__(self, value)
        self.is_replaced = self.own_data is None or not value.is_set_to(self.own_data)


class _WatchedShard:
    """A sharded parameter and its memory: the `DTensor`'s own storage, which is empty, and the local shard."""

    def __init__(self, name: str, parameter: Tensor) -> None:
        self.name = name
        self.parameter = parameter
        self.note_memory()

    def note_memory(self) -> None:
        self.storage = self.parameter.untyped_storage()
        self.local_shard = local_part(self.parameter)


class InPlaceEdits:
    """Copies changes of the units' gathered parameters to the shards, until the stack is closed."""

    def __init__(self, module: nn.Module, units: Iterable[nn.Module], stack: ExitStack) -> None:
        self._writes: dict[FSDPParam, int] = {}
        self._shards = [_WatchedShard(name, each) for name, each in module.named_parameters() if is_sharded(each)]
        # These are cut to their norm anew at each look-up, so rounding does not add up.
        self._renormed = {
            layer.weight
            for layer in module.modules()
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None
        }
        # Modules that were sharded together, as a list, share their groups.
        groups = dict.fromkeys(group for unit in units for group in parameter_groups(unit))
        for group in groups:
            if group.fsdp_params:
                self._follow(group, stack)

    def _follow(self, group: Any, stack: ExitStack) -> None:
        show_gathered = group._to_unsharded
        free_gathered = group._to_sharded

        def after_gathering() -> None:
            if group.fsdp_params[0] not in self._writes:  # FSDP gathers into the same parameters every time
                self._start_counting(group)
            show_gathered()

        def before_freeing() -> None:
            refused = []
            if group.is_unsharded and group.fsdp_params[0] in self._writes:
                refused = self._keep_edits(group)
            free_gathered()  # first, so that an error leaves the unit sharded
            if refused:
                raise _rounded_change(refused[0])

        stack.enter_context(replacing(vars(group), _to_unsharded=after_gathering, _to_sharded=before_freeing))

    def _start_counting(self, group: FSDPParamGroup) -> None:
        for parameter in group.fsdp_params:
            gathered = parameter.unsharded_param
            if type(gathered) is nn.Parameter:
                vars(gathered).update(own_data=gathered.data, is_replaced=False)
                gathered.__class__ = GatheredParameter
            self._writes[parameter] = _count_writes(gathered)

    def _keep_edits(self, group: FSDPParamGroup) -> list[FSDPParam]:
        """Write what has changed to the shards. Returns the changed parameters whose gathered dtype is too narrow."""
        refused = []
        for parameter in group.fsdp_params:
            gathered = parameter.unsharded_param
            if _count_writes(gathered) == self._writes[parameter]:
                continue
            if self._is_rounded(parameter):
                refused.append(parameter)
            else:
                _write_back(parameter)
            if isinstance(gathered, GatheredParameter) and gathered.is_replaced:
                gathered.data = gathered.own_data  # the next gather fills that memory
            self._writes[parameter] = _count_writes(gathered)
        return refused

    def _is_rounded(self, parameter: FSDPParam) -> bool:
        is_narrower = parameter.unsharded_param.itemsize < parameter.sharded_param.itemsize
        return is_narrower and parameter.sharded_param not in self._renormed

    def check_shards(self) -> None:
        """Raise if `.data` of a shard was assigned to. torch then swaps the empty storage, and drops the values."""
        for shard in self._shards:
            if shard.parameter.untyped_storage() is shard.storage:
                continue
            was_moved = local_part(shard.parameter) is not shard.local_shard  # `module.to` replaces both
            shard.note_memory()
            if not was_moved:
                raise MisconfigurationException(
                    f"{shard.name}.data was assigned to while that parameter is sharded, which has no effect. Change "
                    "it in place, as with parameter.copy_(value) under torch.no_grad()."
                )


def _count_writes(gathered: Tensor) -> int:
    """A number that changes with each write."""
    if not isinstance(gathered, GatheredParameter):
        return gathered._version
    if gathered.untyped_storage() is not gathered.own_data.untyped_storage():  # as after `set_`
        gathered.is_replaced = True
    if gathered.is_replaced:
        return -1
    return gathered._version + int(gathered.own_data._version)


@torch.no_grad()
def _write_back(parameter: Any) -> None:
    """Copy this rank's part of the gathered parameter to its shard."""
    shard = local_part(parameter.sharded_param)
    if not shard.numel():
        return
    dimension = parameter.fsdp_placement.dim
    start = parameter.mesh_info.shard_mesh_rank * parameter.padded_sharded_param_size[dimension]
    edited = local_part(parameter.unsharded_param).narrow(dimension, start, shard.size(dimension)).to(shard.device)
    if edited.dtype != shard.dtype:
        # What was not changed keeps the digits that its gathered copy lacks.
        edited = torch.where(edited == shard.to(edited.dtype), shard, edited)
    shard.copy_(edited)


def _rounded_change(parameter: FSDPParam) -> MisconfigurationException:
    name = str(parameter._param_fqn).removeprefix("module.")
    return MisconfigurationException(
        f"{name} was changed in place while it was gathered in "
        f"{parameter.unsharded_param.dtype}, which would round a small change away. Make it in a hook between steps, "
        "such as on_train_batch_end, or give the strategy mixed_precision=MixedPrecisionPolicy() to gather in float32."
    )
