"""A module whose parameters are sharded over a device mesh."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import copy
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer

from ..plugins.io.sharded_checkpoint import StoredTensor
from ..plugins.precision import cast_floats
from ..utils.nesting import tensors_by_place
from ..utils.shards import (
    as_part_of,
    broadcast_part,
    count_parts,
    gradient_entries,
    is_partial,
    is_sharded,
    local_part,
    scale_to_norm,
    shard_like,
)
from ..weights.state_dicts import clean_name, clean_state_dict, load_clean_state_dict
from .fsdp.auxiliary_losses import follow_side_results
from .fsdp.exports import gather_for_exports
from .fsdp.gather_streams import GatherStreams
from .fsdp.in_place import InPlaceEdits
from .fsdp.lockstep import Lockstep, is_unit, reshard_unit
from .fsdp.order import CollectiveOrder
from .fsdp.recurrent import keep_weights_in_place
from .fsdp.sharded_weights import ShardedModel
from .model import PlacedModel, runs_own_backward


class MeshModel(PlacedModel):
    """Steps, clipping and state of `DTensor` parameters. Subclasses supply the stages that shard them.

    Between steps every parameter is sharded. Gradients are reduced in every backward pass, also inside an
    accumulation window, where holding them back would take the memory of a whole model.
    """

    strategy: Any
    is_sharded = True
    _lockstep: Lockstep | None = None
    _order: CollectiveOrder | None = None
    _edits: InPlaceEdits | None = None
    _watching: ExitStack | None = None
    _units: tuple[Any, ...] = ()

    def watch(self, data_group: Any, entry: nn.Module | None = None, stage_group: Any = None) -> None:
        """Start to keep the ranks in step. Subclasses call this once `wrapper` is sharded.

        Args:
            data_group: As for `Lockstep`, or `None` if the subclass averages the gradients itself.
            entry: As for `Lockstep`.
            stage_group: In a pipeline, the ranks that run the same units, over gloo.
        """
        self._units = tuple(module for module in self.wrapper.modules() if is_unit(module))
        self._is_own_wrapper = is_unit(self.module)  # the user has made the module itself the root unit
        if self.strategy.is_distributed and data_group is not None:
            flag_group, device = stage_group or self.strategy.side_group("flags"), self.strategy.root_device
            self._lockstep = Lockstep(self.wrapper, data_group, flag_group, device, entry)
            self._lockstep.joins_any_pass = not self.is_connected
        self._watching = stack = ExitStack()
        inner = {unit: name for name, unit in self.module.named_modules() if is_unit(unit) and name}
        self._edits = InPlaceEdits(self.module, self._units, stack)
        for unit in inner:
            follow_side_results(unit, stack)
        keep_weights_in_place(self.module)
        if self.strategy.root_device.type == "cuda":
            GatherStreams(self.module, inner, self.strategy.root_device, stack)
        if inner and self.strategy.is_distributed and not stage_group:
            self._order = CollectiveOrder({self.wrapper: "the root", **inner}, self.strategy, stack)
        gather_for_exports(self.module, self.strategy, stack)

    def reshard(self) -> None:
        """Free the gathered parameters, so that `parameters()` gives the sharded ones."""
        for unit in self._units:
            reshard_unit(unit)

    def finish(self) -> None:
        """At the end of a run that has not failed. Every rank has to call this."""
        lockstep = self._lockstep
        self.reshard()
        if self._edits is not None:
            self._edits.check_shards()
        self.release()
        if lockstep is not None:
            lockstep.check_last_step()

    def release(self) -> None:
        if self._lockstep is not None:
            self._lockstep.release()
        if self._watching is not None:
            self._watching.close()
        self._lockstep = self._order = self._edits = self._watching = None
        self._units = ()
        super().release()

    # Forward

    def run(self, method: str, trains: bool, /, *args: Any, **kwargs: Any) -> Any:
        sharded = ShardedModel.of(self.module)
        if sharded is not None and sharded.options.dtypes.casts_batch and sharded.options.dtypes.parameters:
            args, kwargs = cast_floats((args, kwargs), sharded.options.dtypes.parameters)
        lockstep = self._lockstep if trains else None
        if lockstep is not None:
            lockstep.begin_training_step()
        with self.strategy.explaining(), self._pass(method):
            output = super().run(method, trains, *args, **kwargs)
        if self._edits is not None:
            self._edits.check_shards()
        if lockstep is not None:
            lockstep.end_training_step()
        has_loss = (output.get("loss", output) if isinstance(output, Mapping) else output) is not None
        backward_follows = trains and not runs_own_backward(self.module) and (has_loss or lockstep is not None)
        if backward_follows and not self.is_connected:  # a frozen model may well be run with gradients enabled
            backward_follows = any(each.requires_grad for _, each in tensors_by_place(output))
        if not backward_follows:  # which would free them
            self.reshard()
        return output

    def _pass(self, kind: str) -> AbstractContextManager[Any]:
        return self._order.of(kind) if self._order else nullcontext()

    def skip_forward(self) -> None:
        if self._lockstep is not None:
            self._lockstep.begin_training_step()
            with self._pass("training_step"):
                if self.wrapper is not self.module:  # the others gather the root
                    self.enter(lambda: None)
            self._lockstep.end_training_step()

    def retry_obstacle(self) -> str:
        return "its ranks wait for each other in every layer"

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        for buffer in self.module.buffers() if self.strategy.is_distributed else ():
            if not is_sharded(buffer):
                broadcast_part(buffer, self.strategy.root_device)
        yield
        if self._lockstep is not None:
            self._lockstep.check_now()

    def blocks_to_compile(self) -> list[nn.Module]:
        return list(_blocks_without_inner_units(self.module))

    # Gradients

    def join_backward(self, loss: Tensor | None, sends_flags: bool = False) -> Tensor | None:
        joined, order = super().join_backward(loss, sends_flags), self._order
        if self._lockstep is None:
            return joined
        if order is None or order.is_open:  # under manual optimization, backward is a part of the step
            return self._lockstep.join(joined, loss is None, lambda: None)
        joined = self._lockstep.join(joined, loss is None, order.end)
        joined.register_hook(lambda _: order.begin("backward"))
        return joined

    def count_copies(self, parameter: Tensor) -> float:
        """How many ranks hold each of a parameter's numbers."""
        return float(self.strategy.world_size // count_parts(parameter))

    def gradient_norm(self, parameters: Iterable[Tensor], norm_type: float = 2.0) -> Tensor:
        by_copies: dict[float, list[Tensor]] = {}
        for parameter in parameters:
            if parameter.grad is not None:
                by_copies.setdefault(self.count_copies(parameter), []).extend(gradient_entries([parameter]))
        total, is_largest = (
            torch.zeros((), dtype=torch.float64, device=self.strategy.root_device),
            norm_type == math.inf,
        )
        for copies, alike in by_copies.items():
            norm = nn.utils.get_total_norm([each for each in alike if each.numel()], norm_type).to(total)
            total = (
                torch.maximum(total, norm.nan_to_num(math.inf, math.inf))
                if is_largest
                else total + norm**norm_type / copies
            )
        dist.all_reduce(total, dist.ReduceOp.MAX if is_largest else dist.ReduceOp.SUM)
        return total if is_largest else total ** (1 / norm_type)

    def clip_gradients(self, optimizer: Optimizer, clip_val: float, algorithm: str = "norm") -> None:
        parameters = list(self.strategy.precision_plugin.main_params(optimizer))
        if algorithm == "value":
            for part in gradient_entries(parameters):
                part.clamp_(-clip_val, clip_val)
            return
        scale_to_norm(parameters, clip_val, self.gradient_norm(parameters))

    # State

    def state_dict(self) -> dict[str, Any]:
        if self._lockstep is not None:
            self._lockstep.check_last_step()
        self.strategy.reshard()
        state = clean_state_dict(self.module)
        first_names: dict[Tensor, str] = {}
        tied = {
            clean_name(name): first_names.setdefault(parameter, clean_name(name))
            for name, parameter in self.module.named_parameters(remove_duplicate=False)
        }
        for key, value in state.items():
            if isinstance(value, Tensor):
                is_repeat = tied.get(key, key) != key and tied[key] in state
                state[key] = state[tied[key]] if is_repeat else self.strategy.for_saving(value)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        self.strategy.reshard()
        targets = clean_state_dict(self.module)
        state = copy(state_dict) if isinstance(state_dict, dict) else dict(state_dict)  # with the layers' versions
        state.update({key: laid_out_like(value, targets.get(clean_name(key))) for key, value in state_dict.items()})
        return load_clean_state_dict(self.module, state, strict)

    @property
    def gradient_layout(self) -> str:
        return "sharded " + " ".join(str(count_parts(each)) for each in self.module.parameters())

    def get_gradients(self) -> dict[int, Tensor]:
        # Copied, as a part is a view of all that was reduced with it.
        return {index: local_part(gradient).clone() for index, gradient in super().get_gradients().items()}

    def load_gradients(self, gradients: Mapping[int, Tensor]) -> None:
        for index, parameter in enumerate(self.module.parameters()):
            part = gradients[index].to(local_part(parameter), copy=True) if index in gradients else None
            parameter.grad = None if part is None else as_part_of(parameter, part)


def _blocks_without_inner_units(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost submodules with parameters that have no unit inside, whose gathering would break the graph."""
    for child in module.children():
        has_units = any(is_unit(inner) for inner in child.modules() if inner is not child)
        if has_units or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _blocks_without_inner_units(child)
        elif any(True for _ in child.parameters()):
            yield child


def laid_out_like(value: Any, like: Any) -> Any:
    """What this rank keeps of a saved value that belongs to the tensor `like`."""
    if isinstance(value, Tensor) and is_partial(like) and not is_partial(value) and value.shape == like.shape:
        return shard_like(like, value)
    return apply_to_collection(value, StoredTensor, StoredTensor.whole)  # its files may be pruned later
