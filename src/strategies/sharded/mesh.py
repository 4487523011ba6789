"""The base class of strategies whose parameters are sharded over a device mesh."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from copy import copy
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.optim import LBFGS, Adafactor, Optimizer

from ...errors import CheckpointError, MisconfigurationException
from ...plugins.io import sharded_checkpoint
from ...plugins.io.checkpoint_io import AsyncCheckpointIO, TorchCheckpointIO
from ...plugins.io.sharded_checkpoint import StoredTensor
from ...plugins.precision import MixedPrecision, Precision
from ...plugins.precision.fsdp import ShardedScaler
from ...utils.helpers import garbage_collection_cuda
from ...utils.shards import (
    as_part_of,
    broadcast_part,
    count_parts,
    gather_whole,
    is_sharded,
    local_part,
    shard_like,
)
from ...utils.storage import Path
from ..parallel import ParallelStrategy
from ..state_dicts import clean_name, clean_state_dict, load_clean_state_dict
from ..strategy import Strategy
from .lockstep import Lockstep, is_unit, reshard_unit


class MeshStrategy(ParallelStrategy):
    """Steps, clipping and state for a model whose parameters are `DTensor`s. Subclasses do the sharding.

    Between steps every parameter is sharded. Gradients are reduced in every backward pass, also inside an
    accumulation window, where holding them back would take the memory of a whole model.
    """

    allows_inference_mode = False  # gathered parameters are refilled in place
    restores_after_prepare = True
    saves_shards = False
    """Whether a checkpoint is a folder with a shard from each rank."""

    _side_groups: ClassVar[dict[tuple[Any, str], Any]] = {}
    _lockstep: Lockstep | None = None
    _units: tuple[Any, ...] = ()
    _step_hooks: tuple[Any, ...] = ()
    _wants_whole_state = False
    _outer_error: BaseException | None = None

    # Setting up

    def precision_named(self, name: str) -> Precision:
        if name == "16-mixed":
            return MixedPrecision(name, self.root_device.type, ShardedScaler(self.root_device.type))
        return super().precision_named(name)

    def check_precision(self, precision: Precision) -> None:
        scaler = getattr(precision, "scaler", None)
        if scaler is not None and not isinstance(scaler, ShardedScaler) and not hasattr(scaler, "process_group"):
            raise MisconfigurationException(
                f"Under {type(self).__name__} a rank sees only its part of the gradients, so a {type(scaler).__name__} "
                "might skip a step on some ranks only. Use precision='16-mixed', or give the plugin a "
                "fulmen.plugins.ShardedScaler."
            )

    def check_checkpoint_io(self) -> None:
        plugin = self.checkpoint_io
        writer = plugin.checkpoint_io if isinstance(plugin, AsyncCheckpointIO) else plugin
        if self.saves_shards and type(writer).save_checkpoint is not TorchCheckpointIO.save_checkpoint:
            raise MisconfigurationException(
                f"Sharded checkpoints are written by all ranks together, which {type(writer).__name__} "
                "cannot do. Remove that plugin, or have the strategy save one file."
            )

    def model_sharded_context(self) -> AbstractContextManager[Any]:
        return self.precision_plugin.module_init_context()  # on the host, as the whole may not fit the device

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with torch.device("meta" if empty_init else "cpu"), self.precision_plugin.tensor_init_context():
            yield

    def watch(self, data_group: Any, entry: nn.Module | None = None) -> None:
        """Start to keep the ranks in step. Subclasses call this once `self.model` is sharded."""
        self._outer_error = sys.exc_info()[1]
        self._units = tuple(module for module in self.model.modules() if is_unit(module))
        if self.is_distributed:
            self._lockstep = Lockstep(self.model, data_group, self._side_group("flags"), self.root_device, entry)

    def _side_group(self, purpose: str) -> Any:
        """A gloo group for messages that are under way beside others, with which they must not be paired."""
        key = (dist.group.WORLD, purpose)
        if key not in self._side_groups:
            self._side_groups[key] = dist.new_group(backend="gloo", timeout=self.timeout)
        return self._side_groups[key]

    def setup_optimizer(self, optimizer: Optimizer) -> None:
        if isinstance(optimizer, LBFGS | Adafactor):
            raise MisconfigurationException(
                f"{type(optimizer).__name__} needs whole parameters, but {type(self).__name__} shards them. Use "
                "another optimizer, or strategy='ddp'."
            )
        own_groups = []

        def before_step(*_: Any) -> None:
            self.reshard()  # a gathered copy would outlive the update
            parts = [_by_mesh(group) for group in optimizer.param_groups]
            own_groups.append((optimizer.param_groups, parts))
            optimizer.param_groups = [part for of_group in parts for part in of_group]

        def after_step(*args: Any) -> None:
            optimizer.param_groups, parts = own_groups.pop()
            for group, (first, *_) in zip(optimizer.param_groups, parts, strict=True):
                group.update(first, params=group["params"])  # some optimizers keep counters there

        self._step_hooks += (
            optimizer.register_step_pre_hook(before_step),
            optimizer.register_step_post_hook(after_step),
        )

    def capture_obstacle(self) -> str:
        return "the ranks of a sharded model agree on the host, in each backward pass, which parameters were used"

    def blocks_to_compile(self) -> list[nn.Module]:
        return list(_blocks_without_inner_units(self.lightning_module))

    def reshard(self) -> None:
        """Free the gathered parameters, so that `parameters()` gives the sharded ones."""
        for unit in self._units:
            reshard_unit(unit)

    def after_good_run(self) -> None:
        """Called in `teardown` unless the run has failed, when other ranks may be gone."""

    def teardown(self) -> None:
        has_failed = sys.exc_info()[1] not in (None, self._outer_error)
        lockstep, hooks = self._lockstep, self._step_hooks
        self._lockstep, self._units, self._step_hooks, self._outer_error = None, (), (), None
        for hook in hooks:
            hook.remove()
        if lockstep is not None:
            lockstep.release()
        if lockstep is not None and not has_failed:
            lockstep.check_last_step()
        del lockstep  # it holds the shards, whose memory is given back below
        if not has_failed:
            self.after_good_run()
        if self.saves_shards and not self.is_global_zero:
            self.checkpoint_io.teardown()  # the Trainer does rank zero's
        super().teardown()
        if self.root_device.type == "cuda":
            garbage_collection_cuda()  # FSDP's buffers are in reference cycles

    # Steps

    def run_step(self, method: str, *args: Any) -> Any:
        try:
            output = self.enter_step(method, *args)
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" not in str(error):
                raise
            raise MisconfigurationException(
                f"{method} used a sharded parameter outside the forward pass of its unit, where it is not gathered. "
                "Call the unit itself, or shard so that the module which uses the parameter is the unit (under FSDP, "
                "see auto_wrap_policy)."
            ) from error
        if method != "training_step":
            self.reshard()
        return output

    def enter_step(self, method: str, *args: Any) -> Any:
        """Run a step method with the root unit's parameters gathered."""
        if not is_unit(self.lightning_module):
            return super().run_step(method, *args)
        with self.precision_plugin.forward_context():  # the user has made the module itself the root
            output = Strategy.enter_wrapper(self, getattr(self.lightning_module, method), *args)
        return self.precision_plugin.convert_output(output)

    def training_step(self, *args: Any) -> Any:
        if self._lockstep is not None:
            self._lockstep.begin_training_step()
        output = super().training_step(*args)
        if self._lockstep is not None:
            self._lockstep.end_training_step()
        is_manual = not getattr(self.lightning_module, "automatic_optimization", True)
        has_loss = (output.get("loss") if isinstance(output, Mapping) else output) is not None
        if is_manual or not (has_loss or self.is_distributed):
            self.reshard()  # else the backward pass does
        return output

    def join_backward(self, loss: Tensor | None, sends_bulletin: bool = False) -> Tensor | None:
        super().join_backward(loss, sends_bulletin)
        return loss if self._lockstep is None else self._lockstep.join(loss)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        for buffer in self.lightning_module.buffers() if self.is_distributed else ():
            if not is_sharded(buffer):
                broadcast_part(buffer, self.root_device)
        yield
        if self._lockstep is not None:
            self._lockstep.check_now()

    def clip_gradients(self, optimizer: Optimizer, clip_val: float, algorithm: str) -> None:
        by_copies: dict[int, list[Tensor]] = {}
        for parameter in self.precision_plugin.main_params(optimizer):
            if parameter.grad is not None:
                by_copies.setdefault(self.world_size // count_parts(parameter), []).append(local_part(parameter.grad))
        parts = [part for alike in by_copies.values() for part in alike]
        if algorithm == "value":
            for part in parts:
                part.clamp_(-clip_val, clip_val)
            return
        squares = torch.zeros((), dtype=torch.float64, device=self.root_device)
        for copies, alike in by_copies.items():
            squares += nn.utils.get_total_norm(alike).to(squares).square() / copies
        dist.all_reduce(squares)
        factor = (clip_val / (squares.sqrt() + 1e-6)).clamp(max=1.0)
        for device in {part.device for part in parts}:
            torch._foreach_mul_([part for part in parts if part.device == device], factor.to(device))

    # State

    @contextmanager
    def whole_state(self) -> Iterator[None]:
        before, self._wants_whole_state = self._wants_whole_state, True
        try:
            yield
        finally:
            self._wants_whole_state = before

    def _for_saving(self, tensor: Tensor) -> Tensor:
        if self.saves_shards and not self._wants_whole_state:
            return tensor
        if not is_sharded(tensor):
            return tensor.cpu()  # with the rest, or `load_from_checkpoint` would put the whole model on one GPU
        whole = gather_whole(tensor)
        keeps = self.is_global_zero or (self._wants_whole_state and self.local_rank == 0)
        return whole.cpu() if keeps else whole.to("meta")

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        if self._lockstep is not None:
            self._lockstep.check_last_step()
        self.reshard()
        state = clean_state_dict(module)
        first_names: dict[Tensor, str] = {}
        tied = {
            clean_name(name): first_names.setdefault(parameter, clean_name(name))
            for name, parameter in module.named_parameters(remove_duplicate=False)
        }
        for key, value in state.items():
            if isinstance(value, Tensor):
                is_repeat = tied.get(key, key) != key and tied[key] in state
                state[key] = state[tied[key]] if is_repeat else self._for_saving(value)
        return state

    def load_module_state_dict(self, module: nn.Module, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        self.reshard()
        targets = clean_state_dict(module)
        state = copy(state_dict) if isinstance(state_dict, dict) else dict(state_dict)  # with the layers' versions
        state.update({key: _laid_out(value, targets.get(clean_name(key))) for key, value in state_dict.items()})
        load_clean_state_dict(module, state, strict)

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        saved = optimizer.state_dict()
        return {**saved, "state": apply_to_collection(saved["state"], Tensor, self._for_saving)}

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        indices = [index for group in state["param_groups"] for index in group["params"]]
        parameters = dict(zip(indices, self.precision_plugin.main_params(optimizer), strict=False))
        laid_out = {
            index: apply_to_collection(values, Tensor, _laid_out, parameters.get(index))
            for index, values in state["state"].items()
        }
        optimizer.load_state_dict({**state, "state": laid_out})

    @property
    def gradient_layout(self) -> str:
        return "sharded " + " ".join(str(count_parts(each)) for each in self.lightning_module.parameters())

    def get_gradients(self, module: nn.Module) -> dict[int, Tensor]:
        # Copied, as a part is a view of all that was reduced with it.
        return {index: local_part(gradient).clone() for index, gradient in super().get_gradients(module).items()}

    def load_gradients(self, module: nn.Module, gradients: Mapping[int, Tensor]) -> None:
        for index, parameter in enumerate(module.parameters()):
            part = gradients[index].to(local_part(parameter), copy=True) if index in gradients else None
            parameter.grad = None if part is None else as_part_of(parameter, part)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Path, storage_options: Any = None) -> None:
        if not (self.saves_shards and dist.is_initialized()):
            super().save_checkpoint(checkpoint, filepath, storage_options)
        elif not isinstance(self.checkpoint_io, AsyncCheckpointIO):
            sharded_checkpoint.save(checkpoint, filepath, self.host_group, storage_options)
        else:
            group = self._side_group("checkpoints")

            def write(snapshot: dict[str, Any]) -> None:
                with suppress(*(() if self.is_global_zero else (OSError,))):  # rank zero tells all, when it waits
                    sharded_checkpoint.save(snapshot, filepath, group, storage_options)

            self.on_rank_zero(self.checkpoint_io.wait)
            self.checkpoint_io.write_later(checkpoint, write)

    def load_checkpoint(self, checkpoint_path: Path, weights_only: bool | None = None) -> dict[str, Any]:
        if not self.is_distributed:
            return super().load_checkpoint(checkpoint_path, weights_only)
        checkpoint, fault = {}, None
        try:
            with sharded_checkpoint.reading_lazily(self.global_rank, self.world_size):
                checkpoint = super().load_checkpoint(checkpoint_path, weights_only)
        except (CheckpointError, FileNotFoundError) as error:
            fault = error
        if first := next(filter(None, self.all_gather_object(fault)), None):  # each has verified a share of the shards
            raise fault or first
        return checkpoint


def _blocks_without_inner_units(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost submodules with parameters that have no unit inside, whose gathering would break the graph."""
    for child in module.children():
        has_units = any(is_unit(inner) for inner in child.modules() if inner is not child)
        if has_units or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _blocks_without_inner_units(child)
        elif any(True for _ in child.parameters()):
            yield child


def _by_mesh(group: dict[str, Any]) -> list[dict[str, Any]]:
    """Split a parameter group, as one kernel cannot take whole and sharded tensors, or those of different meshes."""
    alike = defaultdict(list)
    for parameter in group["params"]:
        alike[getattr(parameter, "device_mesh", None)].append(parameter)
    return [{**group, "params": parameters} for parameters in alike.values()] if len(alike) > 1 else [group]


def _laid_out(value: Any, like: Any) -> Any:
    """What this rank keeps of a saved value that belongs to the tensor `like`."""
    if isinstance(value, Tensor) and is_sharded(like) and not is_sharded(value) and value.shape == like.shape:
        return shard_like(like, value)
    return apply_to_collection(value, StoredTensor, StoredTensor.whole)  # its files may be pruned later
