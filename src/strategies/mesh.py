"""The base class of strategies whose parameters are sharded over a device mesh."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, cast

import torch
import torch.distributed as dist
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.optim import LBFGS, SGD, Adafactor, Optimizer

from ..errors import CheckpointError, MisconfigurationException
from ..parallel.coupling import couples_parameters
from ..parallel.explanations import EXPLANATIONS
from ..parallel.fsdp.inference import inference_mode_as_no_grad
from ..parallel.fsdp.numbers import ReducedNumbers
from ..parallel.optimizer_rules import GroupAgreement, check_takes_hooks
from ..parallel.sharded_sync import MeshModel, laid_out_like
from ..plugins.io import sharded_checkpoint
from ..plugins.io.checkpoint_io import AsyncCheckpointIO, TorchCheckpointIO
from ..plugins.precision import MixedPrecision, Precision
from ..plugins.precision.fsdp import ShardedScaler
from ..utils.helpers import garbage_collection_cuda
from ..utils.shards import gather_whole, is_partial
from ..utils.storage import Path
from ..utils.torch_internals import require
from ..weights.built_buffers import on_meta_device
from .parallel import ParallelStrategy


class MeshStrategy(ParallelStrategy):
    """Optimizers and checkpoints for models whose parameters are `DTensor`s. Subclasses do the sharding."""

    placed_class = MeshModel
    explanations = EXPLANATIONS
    allows_inference_mode = False  # gathered parameters are refilled in place
    restores_after_prepare = True
    saves_shards = False
    """Whether a checkpoint is a folder with a shard from each rank."""

    _step_hooks: tuple[Any, ...] = ()
    _changes_to_torch: ExitStack | None = None
    _wants_whole_state = False
    _outer_error: BaseException | None = None

    # Setting up

    def precision_named(self, name: str) -> Precision:
        if name == "16-mixed":
            return MixedPrecision(name, self.root_device.type, ShardedScaler(self.root_device.type))
        return super().precision_named(name)

    def check_precision(self, precision: Precision) -> None:
        precision.caches_casts = False  # the copies would add up to the whole model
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

    def setup_environment(self) -> None:
        require("Sharding or splitting a model")
        if self.saves_shards:
            require("A sharded checkpoint")
        self._outer_error = sys.exc_info()[1]  # a run inside an `except` block has not failed for that
        super().setup_environment()
        if self._changes_to_torch is None:  # hooks and a user's own loop need them as much as steps do
            self._changes_to_torch = stack = ExitStack()
            stack.enter_context(inference_mode_as_no_grad())
            ReducedNumbers(self, stack)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "device_mesh": None, "_changes_to_torch": None}

    def model_sharded_context(self) -> AbstractContextManager[Any]:
        return self.precision_plugin.module_init_context()  # on the host, as the whole may not fit the device

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with on_meta_device() if empty_init else torch.device("cpu"), self.precision_plugin.tensor_init_context():
            yield

    def watch(self, data_group: Any, entry: nn.Module | None = None) -> None:
        """`MeshModel.watch` for the Trainer's module."""
        cast(MeshModel, self.placed).watch(data_group, entry)

    def enter_step(self, method: str, *args: Any) -> Any:
        """An older name for `run_step`."""
        return self.placed.run(method, method == "training_step", *args)

    def setup_optimizer(self, optimizer: Optimizer) -> None:
        if isinstance(optimizer, LBFGS | Adafactor):
            raise MisconfigurationException(
                f"{type(optimizer).__name__} needs whole parameters, but {type(self).__name__} shards them. Use "
                "another optimizer, or strategy='ddp'."
            )
        check_takes_hooks(optimizer, self)
        own_groups, agreement, is_sgd = [], GroupAgreement(optimizer, self), isinstance(optimizer, SGD)
        is_coupled = couples_parameters(optimizer, self)  # it has to see each group in one piece
        if is_sgd:  # torch has no fused SGD for shards, and only that takes the scaler's numbers
            vars(optimizer).pop("_step_supports_amp_scaling", None)

        def before_step(*_: Any) -> None:
            self.reshard()  # a gathered copy would outlive the update
            fused = [group for group in optimizer.param_groups if is_sgd and group.get("fused")]
            for group in fused:
                group["fused"] = None  # torch then chooses between its other two kinds
            parts = [[group] if is_coupled else _by_mesh(group) for group in optimizer.param_groups]
            own_groups.append((optimizer.param_groups, parts, fused))
            optimizer.param_groups = [part for of_group in parts for part in of_group]

        def after_step(*args: Any) -> None:
            optimizer.param_groups, parts, fused = own_groups.pop()
            for group, (first, *_) in zip(optimizer.param_groups, parts, strict=True):
                group.update(first, params=group["params"])  # some optimizers keep counters there
            for group in fused:
                group["fused"] = True
            if not own_groups:  # a subclass's step calls its parent's
                agreement.check(parts)

        self._step_hooks += (
            optimizer.register_step_pre_hook(before_step),
            optimizer.register_step_post_hook(after_step),
        )

    def capture_obstacle(self) -> str:
        return "the ranks of a sharded model agree on the host, in each backward pass, which parameters were used"

    def reshard(self) -> None:
        """Free the gathered parameters, so that `parameters()` gives the sharded ones."""
        for placed in self.placed_models:
            cast(MeshModel, placed).reshard()

    def after_good_run(self) -> None:
        """Called in `teardown` unless the run has failed, when other ranks may be gone."""
        for placed in self.placed_models:
            cast(MeshModel, placed).finish()

    def teardown(self) -> None:
        has_failed = sys.exc_info()[1] not in (None, self._outer_error)
        hooks, self._step_hooks, self._outer_error = self._step_hooks, (), None
        for hook in hooks:
            hook.remove()
        if self._changes_to_torch is not None:
            self._changes_to_torch.close()
            self._changes_to_torch = None
        if not has_failed:
            self.after_good_run()
        if self.saves_shards and not self.is_global_zero:
            self.checkpoint_io.teardown()  # the Trainer does rank zero's
        super().teardown()
        if self.root_device.type == "cuda":
            garbage_collection_cuda()  # FSDP's buffers are in reference cycles

    # State

    @contextmanager
    def whole_state(self) -> Iterator[None]:
        before, self._wants_whole_state = self._wants_whole_state, True
        try:
            yield
        finally:
            self._wants_whole_state = before

    def for_saving(self, tensor: Tensor) -> Tensor:
        if self.saves_shards and not self._wants_whole_state:
            return tensor
        if not is_partial(tensor):
            return tensor.cpu()  # with the rest, or `load_from_checkpoint` would put the whole model on one GPU
        whole = gather_whole(tensor)
        keeps = self.is_global_zero or (self._wants_whole_state and self.local_rank == 0)
        return whole.cpu() if keeps else whole.to("meta")

    def optimizer_state_dict(self, optimizer: Optimizer) -> dict[str, Any]:
        """With the same entries on all ranks, and this rank's part of each tensor."""
        return optimizer.state_dict()

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        saved = self.optimizer_state_dict(optimizer)
        return {**saved, "state": apply_to_collection(saved["state"], Tensor, self.for_saving)}

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        indices = [index for group in state["param_groups"] for index in group["params"]]
        parameters = dict(zip(indices, self.precision_plugin.main_params(optimizer), strict=False))
        laid_out = {
            index: apply_to_collection(values, Tensor, laid_out_like, parameters.get(index))
            for index, values in state["state"].items()
        }
        optimizer.load_state_dict({**state, "state": laid_out})

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Path, storage_options: Any = None) -> None:
        if not (self.saves_shards and dist.is_initialized()):
            super().save_checkpoint(checkpoint, filepath, storage_options)
        elif not isinstance(self.checkpoint_io, AsyncCheckpointIO):
            sharded_checkpoint.save(checkpoint, filepath, self.host_group, storage_options)
        else:
            group = self.side_group("checkpoints")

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


def _by_mesh(group: dict[str, Any]) -> list[dict[str, Any]]:
    """Split a parameter group, as one kernel cannot take whole and sharded tensors, or those of different meshes."""
    alike = defaultdict(list)
    for parameter in group["params"]:
        alike[getattr(parameter, "device_mesh", None)].append(parameter)
    return [{**group, "params": parameters} for parameters in alike.values()] if len(alike) > 1 else [group]
