"""The base class of strategies whose parameters are sharded over a device mesh."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer

from ..errors import CheckpointError
from ..integrations.fsdp.inference import inference_mode_as_no_grad
from ..integrations.torch_internals import require
from ..integrations.torchao import dequantized, quantizes_state
from ..parallel.fsdp.numbers import ReducedNumbers
from ..parallel.pipeline.optimizer_states import own_states, states_of_all_stages
from ..parallel.sharded_optimizer import adapt_to_shards
from ..parallel.sharded_state import laid_out_like
from ..plugins.io import sharded_checkpoint
from ..plugins.io.checkpoint_io import AsyncCheckpointIO
from ..utils.helpers import garbage_collection_cuda
from ..utils.shards import source_rank
from ..utils.storage import Path
from ..weights.built_buffers import on_meta_device
from .parallel import ParallelStrategy


class MeshStrategy(ParallelStrategy):
    """Optimizers and checkpoints for models whose parameters are `DTensor`s. Subclasses do the sharding."""

    saves_shards = False
    """Whether a checkpoint is a folder with a shard from each rank."""

    _step_hooks: tuple[Any, ...] = ()
    _changes_to_torch: ExitStack | None = None
    _outer_error: BaseException | None = None

    @property
    def device_mesh(self) -> Any:
        """The ranks as a `DeviceMesh`, once they have met."""
        return self.ranks.mesh

    @device_mesh.setter
    def device_mesh(self, mesh: Any) -> None:
        self.ranks.mesh = mesh

    # Setting up

    def setup_environment(self) -> None:
        require("Sharding or splitting a model")
        if self.saves_shards:
            require("A sharded checkpoint")
        self._outer_error = sys.exc_info()[1]  # a run inside an `except` block has not failed for that
        super().setup_environment()
        if self._changes_to_torch is None:  # hooks and a user's own loop need them as much as steps do
            self._changes_to_torch = stack = ExitStack()
            stack.enter_context(inference_mode_as_no_grad())
            ReducedNumbers(self.ranks, stack)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_changes_to_torch": None}

    def model_sharded_context(self) -> AbstractContextManager[Any]:
        return self.precision_plugin.module_init_context()  # on the host, as the whole may not fit the device

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with on_meta_device() if empty_init else torch.device("cpu"), self.precision_plugin.tensor_init_context():
            yield

    def setup_optimizer(self, optimizer: Optimizer) -> None:
        self._step_hooks += adapt_to_shards(optimizer, self.models)

    def capture_obstacle(self) -> str:
        return "the ranks of a sharded model agree on the host, in each backward pass, which parameters were used"

    def teardown(self) -> None:
        has_failed = sys.exc_info()[1] not in (None, self._outer_error)
        hooks = self._step_hooks
        self._step_hooks = ()
        self._outer_error = None
        for hook in hooks:
            hook.remove()
        if self._changes_to_torch is not None:
            self._changes_to_torch.close()
            self._changes_to_torch = None
        if not has_failed:
            for placed in self.models:
                placed.undo()
        if self.saves_shards and not self.is_global_zero:
            self.checkpoint_io.teardown()  # the Trainer does rank zero's
        super().teardown()
        if self.root_device.type == "cuda":
            garbage_collection_cuda()  # FSDP's buffers are in reference cycles

    # State

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        saved = optimizer.state_dict()
        if quantizes_state(optimizer):
            saved = {**saved, "state": apply_to_collection(saved["state"], Tensor, dequantized)}
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        if self.ranks.is_distributed and any(source_rank(each) is not None for each in parameters):
            saved = states_of_all_stages(saved, parameters, self.ranks)
        return {**saved, "state": apply_to_collection(saved["state"], Tensor, self.models.for_saving)}

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        state = own_states(optimizer, state)
        if quantizes_state(optimizer):  # another strategy may have saved the state as it was
            state = {**state, "state": apply_to_collection(state["state"], Tensor, dequantized)}
        indices = [index for group in state["param_groups"] for index in group["params"]]
        parameters = dict(zip(indices, self.precision_plugin.main_params(optimizer), strict=False))
        laid_out = {
            index: apply_to_collection(values, Tensor, laid_out_like, parameters.get(index))
            for index, values in state["state"].items()
        }
        super().load_optimizer_state(optimizer, {**state, "state": laid_out})

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Path, storage_options: Any = None) -> None:
        if not (self.saves_shards and dist.is_initialized()):
            super().save_checkpoint(checkpoint, filepath, storage_options)
        elif not isinstance(self.checkpoint_io, AsyncCheckpointIO):
            sharded_checkpoint.save(checkpoint, filepath, self.ranks.host_group, storage_options)
        else:
            group = self.ranks.side_group("checkpoints")

            def write(snapshot: dict[str, Any]) -> None:
                with suppress(*(() if self.is_global_zero else (OSError,))):  # rank zero tells all, when it waits
                    sharded_checkpoint.save(snapshot, filepath, group, storage_options)

            self.ranks.on_rank_zero(self.checkpoint_io.wait)
            self.checkpoint_io.write_later(checkpoint, write)

    def load_checkpoint(self, checkpoint_path: Path, weights_only: bool | None = None) -> dict[str, Any]:
        if not self.ranks.is_distributed:
            return super().load_checkpoint(checkpoint_path, weights_only)
        checkpoint = {}
        fault = None
        try:
            with sharded_checkpoint.reading_lazily(self.global_rank, self.world_size):
                checkpoint = super().load_checkpoint(checkpoint_path, weights_only)
        except (CheckpointError, FileNotFoundError) as error:
            fault = error
        self.ranks.raise_together(fault)  # each has verified a share of the shards
        return checkpoint
