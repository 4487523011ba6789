"""Keeping what a step writes into gathered parameters, which FSDP would free without a look."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import MisconfigurationException
from ...utils.replacing import replacing
from ...utils.shards import is_sharded, local_part
from .lockstep import parameter_groups

_DATA: Any = vars(torch._C.TensorBase)["data"]


class Gathered(nn.Parameter):
    """A gathered parameter. Writes through `.data` are counted too, and still hidden from autograd."""

    own_data: Any = None  # a copy has none, and acts as any parameter
    is_replaced = True

    @property
    def data(self) -> Any:
        return _DATA.__get__(self) if self.is_replaced else self.own_data.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        _DATA.__set__(self, value)
        self.is_replaced = self.own_data is None or not value.is_set_to(self.own_data)


class InPlaceEdits:
    """Copies changes of the units' gathered parameters to the shards, until the stack is closed."""

    def __init__(self, module: nn.Module, units: Iterable[Any], stack: ExitStack) -> None:
        self._writes: dict[Any, int] = {}
        self._shards: list[list[Any]] = [
            [name, p, *_memory(p)] for name, p in module.named_parameters() if is_sharded(p)
        ]
        # These are cut to their norm anew at each look-up, so rounding does not add up.
        self._renormed = {
            layer.weight
            for layer in module.modules()
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None
        }
        for group in dict.fromkeys(group for unit in units for group in parameter_groups(unit)):
            self._follow(group, stack)

    def _follow(self, group: Any, stack: ExitStack) -> None:
        show, free = group._to_unsharded, group._to_sharded

        def after_gathering() -> None:
            for parameter in group.fsdp_params if group.fsdp_params[0] not in self._writes else ():
                if type(gathered := parameter.unsharded_param) is nn.Parameter:
                    vars(gathered).update(own_data=gathered.data, is_replaced=False)
                    gathered.__class__ = Gathered
                self._writes[parameter] = _count_writes(gathered)
            show()

        def before_freeing() -> None:
            rounded = []
            for parameter in group.fsdp_params if group.is_unsharded and group.fsdp_params[0] in self._writes else ():
                gathered = parameter.unsharded_param
                if _count_writes(gathered) == self._writes[parameter]:
                    continue
                if self._is_rounded(parameter):
                    rounded.append(parameter)
                else:
                    _write_back(parameter)
                if isinstance(gathered, Gathered) and gathered.is_replaced:
                    gathered.data = gathered.own_data  # which the next gather fills
                self._writes[parameter] = _count_writes(gathered)
            free()
            if rounded:
                raise _rounded_change(rounded[0])

        if group.fsdp_params:
            stack.enter_context(replacing(vars(group), _to_unsharded=after_gathering, _to_sharded=before_freeing))

    def _is_rounded(self, parameter: Any) -> bool:
        is_narrower = parameter.unsharded_param.itemsize < parameter.sharded_param.itemsize
        return is_narrower and parameter.sharded_param not in self._renormed

    def check_shards(self) -> None:
        """Raise if `.data` of a shard was assigned to. torch then swaps an empty shell, and drops the values."""
        for entry in self._shards:
            name, parameter, shell, part = entry
            if parameter.untyped_storage() is not shell:
                entry[2:] = _memory(parameter)
                if local_part(parameter) is part:  # else the module was moved
                    raise MisconfigurationException(
                        f"{name}.data was assigned to while that parameter is sharded, which has no effect. Change it "
                        "in place, as with parameter.copy_(value) under torch.no_grad()."
                    )


def _memory(shard: Tensor) -> tuple[Any, Tensor]:
    return shard.untyped_storage(), local_part(shard)


def _count_writes(gathered: Tensor) -> int:
    if not isinstance(gathered, Gathered):
        return gathered._version
    if gathered.untyped_storage() is not gathered.own_data.untyped_storage():  # as after `set_`
        gathered.is_replaced = True
    return -1 if gathered.is_replaced else gathered._version + gathered.own_data._version


@torch.no_grad()
def _write_back(parameter: Any) -> None:
    gathered, shard = parameter.unsharded_param, local_part(parameter.sharded_param)
    dimension = parameter.fsdp_placement.dim
    start = parameter.mesh_info.shard_mesh_rank * parameter.padded_sharded_param_size[dimension]
    if shard.numel():
        part = local_part(gathered).narrow(dimension, start, shard.size(dimension)).to(shard.device)
        # What was not changed keeps the digits that its gathered copy lacks.
        shard.copy_(part if part.dtype == shard.dtype else torch.where(part == shard.to(part.dtype), shard, part))


def _rounded_change(parameter: Any) -> MisconfigurationException:
    return MisconfigurationException(
        f"{parameter._param_fqn.removeprefix('module.')} was changed in place while it was gathered in "
        f"{parameter.unsharded_param.dtype}, which would round a small change away. Make it in a hook between steps, "
        "such as on_train_batch_end, or give the strategy mixed_precision=MixedPrecisionPolicy() to gather in float32."
    )
