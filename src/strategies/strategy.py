"""The base class of strategies. On its own it runs one process on one device."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any, TypeVar, cast

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer

from ..distributed.ranks import Ranks
from ..distributed.topology import DATA, Topology
from ..errors import MisconfigurationException
from ..integrations.torchao import quantizes_state, requantize
from ..parallel.model import Front, ParallelModel
from ..parallel.models import Models
from ..parallel.plan import LanguageModelPlan, ParallelPlan
from ..plugins.accelerators import Accelerator
from ..plugins.environments import ClusterEnvironment
from ..plugins.io.checkpoint_io import CheckpointIO, TorchCheckpointIO, load_with
from ..plugins.precision import Precision
from ..plugins.registry import Registry
from ..plugins.transfer import move_batch, move_data_to_device
from ..utils.shards import gradient_entries, scale_to_norm
from ..utils.storage import Path
from ..weights.unfilled import SkipInitialisers
from .launchers.launcher import Launcher

T = TypeVar("T")


class Strategy:
    """Starts the processes, and turns its arguments into the `plan` by which modules are placed on them.

    A run calls `launcher.launch`, and then in each process `setup_environment`, `place` for each module,
    `setup_optimizer` for each optimizer, and at its end `teardown`.

    Args:
        accelerator: The kind of device. The default is the Trainer's.
        checkpoint_io: How checkpoints are stored. The default is the Trainer's.
        precision_plugin: The precision. The default is the Trainer's.
        precision: Fabric's name for `precision_plugin`.

    Attributes:
        ranks: This process among the others.
        models: The modules that the run has placed.
    """

    sync_batchnorm = False
    """Whether batch statistics are to be shared between processes. The Trainer sets it."""

    activation_checkpointing_policy: Any = None
    """Chooses the submodules that run again in the backward pass. The flag `activation_checkpointing` sets it."""

    language_model_plan = LanguageModelPlan()
    """The flags `fused_loss` and `skip_padding` set it."""

    placed_class = ParallelModel
    """What `place` turns a module into."""

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        *,
        precision: Precision | None = None,
    ) -> None:
        if precision is not None and (precision_plugin is not None or not isinstance(precision, Precision)):
            raise MisconfigurationException(
                "A strategy takes one Precision object, as precision or as precision_plugin. A name such as "
                "'bf16-mixed' goes to the Trainer or to Fabric."
            )
        precision_plugin = precision_plugin or precision
        self.accelerator = accelerator
        self.checkpoint_io = checkpoint_io or TorchCheckpointIO()
        self.precision_plugin = precision_plugin or Precision()
        self.has_own_checkpoint_io = checkpoint_io is not None
        self.has_own_precision = precision_plugin is not None
        self.parallel_devices: list[torch.device] = []
        self.cluster_environment: ClusterEnvironment | None = None
        self.num_nodes = 1
        self.launcher = Launcher()
        self._start_empty(None)

    def _start_empty(self, module: nn.Module | None) -> None:
        self.ranks = Ranks(self)
        self.models = Models(self, lambda each: self.placed_class(each, self), module)
        self.optimizers: list[Optimizer] = []
        self.lr_scheduler_configs: list[Any] = []

    @property
    def precision(self) -> Any:
        """Fabric's name for `precision_plugin`."""
        return vars(self).get("precision", self.precision_plugin)

    @precision.setter
    def precision(self, value: Any) -> None:
        if isinstance(value, Precision):
            self.precision_plugin = value
            self.has_own_precision = True
        else:  # a subclass's own attribute of this name
            vars(self)["precision"] = value

    @classmethod
    def register_strategies(cls, strategy_registry: Registry) -> None:
        """Add this class's names to the registry."""

    def __getstate__(self) -> dict[str, Any]:
        of_one_run = ("ranks", "models", "optimizers", "lr_scheduler_configs")
        kept = {name: value for name, value in vars(self).items() if name not in of_one_run}
        return kept | {"lightning_module": self.lightning_module}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_empty(vars(self).pop("lightning_module"))

    # Where this process stands

    @property
    def root_device(self) -> torch.device:
        """The device of this process."""
        if self.parallel_devices:
            return self.parallel_devices[self.local_rank]
        return torch.device("cpu")

    @root_device.setter
    def root_device(self, device: torch.device) -> None:
        self.parallel_devices = [device]

    @property
    def world_size(self) -> int:
        """The number of processes."""
        return 1

    @property
    def global_rank(self) -> int:
        """This process's index among all processes."""
        return 0

    @property
    def local_rank(self) -> int:
        """This process's index on its node."""
        return 0

    @property
    def node_rank(self) -> int:
        """The index of this process's node."""
        return 0

    @property
    def is_global_zero(self) -> bool:
        """Whether this is the process that writes logs and checkpoints."""
        return self.global_rank == 0

    @property
    def is_filling(self) -> bool:
        """Whether this rank runs a padding batch, whose results are dropped."""
        return self.ranks.on_padding_gather is not None

    @property
    def topology(self) -> Topology:
        """Which ranks work together on what. By default each reads a part of the data."""
        return Topology(self.global_rank, {DATA: self.world_size})

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int] | None:
        """`num_replicas` and `rank` for splitting a data set, or `None` to leave it whole."""
        return None

    @property
    def plan(self) -> ParallelPlan:
        """How modules are placed under this strategy's arguments."""
        return ParallelPlan(
            recompute=self.activation_checkpointing_policy,
            sync_batchnorm=self.sync_batchnorm,
            language_model=self.language_model_plan,
        )

    # The Trainer's module

    @property
    def placed(self) -> ParallelModel:
        """The module that was given to `connect`, as this strategy runs it."""
        return self.models.connected

    @property
    def lightning_module(self) -> Any:
        """The module that the run is about."""
        return self.placed.module

    @lightning_module.setter
    def lightning_module(self, module: Any) -> None:
        self.placed.module = module

    @property
    def model(self) -> Any:
        """The module inside its wrapper, if it has one."""
        return self.placed.wrapper

    @model.setter
    def model(self, wrapper: Any) -> None:
        self.placed.wrapper = wrapper

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        """Whether a checkpoint's weights are loaded after the module is placed, rather than before."""
        return self.placed.plan.is_sharded

    # Setting up

    def configure(self, devices: list[torch.device], num_nodes: int, environment: ClusterEnvironment) -> None:
        """Take the hardware that the Trainer's flags ask for, or raise if this strategy cannot use it."""
        if len(devices) > 1 or num_nodes > 1:
            raise MisconfigurationException(
                f"{type(self).__name__} runs on one device, but devices={len(devices)} and num_nodes={num_nodes}. "
                "Use devices=1, or a strategy such as 'ddp'."
            )
        self.parallel_devices = devices
        self.cluster_environment = environment

    def setup_environment(self) -> None:
        """Claim the device and meet the other processes."""
        if self.accelerator is not None:
            self.accelerator.setup_device(self.root_device)

    def tensor_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[Any]:
        """The context in which new tensors are made on the device, in the precision's dtype."""
        return _nested(self.root_device, self.precision_plugin.tensor_init_context(), _skipping_init(bool(empty_init)))

    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[Any]:
        """The context in which Fabric's `init_module` builds layers."""
        return _nested(self.tensor_init_context(empty_init), self.precision_plugin.module_init_context())

    def model_sharded_context(self) -> AbstractContextManager[Any]:
        """The context in which `configure_model` builds layers."""
        return _nested(self.root_device, self.precision_plugin.module_init_context())

    def place(self, module: nn.Module, training: bool = True, moves: bool = True) -> ParallelModel:
        """Convert, move and wrap or shard a module. A run can place several. Optimizers are built after this."""
        return self.models.place(module, training, moves)

    def connect(self, model: nn.Module) -> None:
        """Name the module that the next run of a Trainer is about."""
        self.models.connect(model)
        self.precision_plugin.converts_at_module = False

    def model_to_device(self) -> None:
        """Move the Trainer's module to this process's device."""
        self.module_to_device(self.lightning_module)

    def module_to_device(self, module: nn.Module) -> None:
        """Move the module to this process's device."""
        module.to(self.root_device)

    def setup_module(self, module: nn.Module) -> nn.Module:
        """Return the module, or a wrapper through whose `forward` the step methods are then entered."""
        plan = self.plan
        needs_placing = plan.is_sharded or plan.replica_devices is not None or self.placed_class is not ParallelModel
        if needs_placing and self.models.of(module) not in self.models:
            return Front(self.place(module))
        return module

    def setup_optimizers(self, trainer: Any) -> None:
        """Call `configure_optimizers`, and train with what it returns. Call it again to start the optimizers over."""
        trainer._configure_optimizers()
        for optimizer in self.optimizers:
            self.precision_plugin.check_optimizer(optimizer)
            self.setup_optimizer(optimizer)

    def setup_optimizer(self, optimizer: Optimizer) -> None:
        """Adapt an optimizer in place, so that its schedulers stay bound to it."""

    def teardown(self) -> None:
        """Unwrap the modules, and give back the device."""
        is_away = self.root_device.type != "cpu"
        for placed in self.models:
            placed.release()
            tensors = chain(placed.module.parameters(), placed.module.buffers())
            if is_away and not any(tensor.is_meta for tensor in tensors):  # such a module has never been moved
                placed.module.cpu()
        if is_away:
            for optimizer in self.optimizers:
                for parameter, state in optimizer.state.items():
                    optimizer.state[parameter] = move_data_to_device(state, "cpu")
        self.models.forget_others()
        self.ranks.end_run()
        self.precision_plugin.teardown()
        if self.accelerator is not None:
            self.accelerator.teardown()
        if self.cluster_environment is not None:
            self.cluster_environment.teardown()

    def on_exception(self, exception: BaseException) -> None:
        """Called when a run fails, after the callbacks. Other ranks may be gone."""

    # Steps

    def process_dataloader(self, dataloader: Any) -> Any:
        """Return what is iterated in place of a loader that has been split over the ranks."""
        return dataloader

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        """Move a batch to `device`, by default this process's."""
        return move_batch(batch, torch.device(device) if isinstance(device, str) else device or self.root_device)

    def training_step(self, *args: Any) -> Any:
        """Run the module's method of this name, through its wrapper and in the precision's context."""
        return self.placed.run("training_step", True, *args)

    def validation_step(self, *args: Any) -> Any:
        """As `training_step`."""
        return self.placed.run("validation_step", False, *args)

    def test_step(self, *args: Any) -> Any:
        """As `training_step`."""
        return self.placed.run("test_step", False, *args)

    def predict_step(self, *args: Any) -> Any:
        """As `training_step`."""
        return self.placed.run("predict_step", False, *args)

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        """Run the backward pass of a loss that is scaled already. `optimizer` is `None` under manual optimization."""
        if self.placed.own_backward is not None:
            self.placed.own_backward(closure_loss, *args, **kwargs)
        else:
            self.precision_plugin.backward(closure_loss, self.lightning_module, optimizer, *args, **kwargs)
        return closure_loss

    def block_backward_sync(self) -> AbstractContextManager[Any]:
        """The context of passes whose gradients need no sync yet. FSDP reduces them all the same."""
        return self.placed.no_sync()

    def clip_gradients(self, optimizer: Optimizer, clip_val: float, algorithm: str) -> None:
        """Clip the unscaled gradients of the Trainer's module by `"norm"` or by `"value"`."""
        self.placed.clip_gradients(optimizer, clip_val, algorithm)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: nn.Module | None = None, **kwargs: Any
    ) -> Any:
        """Update the weights. `closure` has yet to compute the gradients."""
        model = self.lightning_module if model is None else model
        return self.precision_plugin.optimizer_step(optimizer, model=model, closure=closure, **kwargs)

    def forward_backward(
        self, batch: Any, forward: Callable[..., Tensor | None], backward: Callable[..., None]
    ) -> None:
        """Add one batch's gradients to those of its accumulation window.

        `forward(batch)` returns the loss as it counts in the window, or `None`, and `backward(loss)` takes that. To
        work in micro-batches, call `forward(micro_batch, fraction_of_batch)` for each, and
        `backward(loss, is_last=False)` for all but the last, both inside `block_backward_sync`. Hooks get the outputs
        of the last one.
        """
        backward(forward(batch))

    def run_backward(self, loss: Tensor, model: nn.Module | None = None, **kwargs: Any) -> None:
        """In a loop of your own: the backward pass through the placed models, with loss scaling and gradient sync.

        The precision plugin is told `model`, and `Tensor.backward` gets `kwargs`.
        """
        precision = self.precision_plugin
        models = list(self.models) if self.ranks.is_distributed else []
        scaled = precision.pre_backward(loss, model)
        scaled = joined = loss if scaled is None else scaled  # a plugin written for Lightning's Fabric returns nothing
        for placed in models:
            joined = cast(Tensor, placed.sync.join_backward(joined))
        precision.backward(joined, model, **kwargs)
        precision.post_backward(scaled, model)
        for placed in models:
            if placed.syncs:
                placed.sync.finish_backward()
                placed.sync.synced_passes += 1

    def clip_gradients_norm(
        self,
        module: nn.Module | None,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        """In a loop of your own: unscale the gradients and clip their joint norm. Returns the norm that they had."""
        precision = self.precision_plugin
        precision.unscale_gradients(optimizer)
        parameters = list(precision.main_params(optimizer))
        norm = self.models.of(module or nn.Module()).gradient_norm(parameters, float(norm_type))
        may_overflow = getattr(precision, "scaler", None) is not None  # the scaler then skips the step
        if error_if_nonfinite and not may_overflow and not norm.isfinite():
            raise RuntimeError(
                f"The norm of the gradients is non-finite ({norm.item()}), so they cannot be clipped. Look for the "
                "cause in the loss, or pass error_if_nonfinite=False."
            )
        scale_to_norm(parameters, max_norm, norm)
        return norm

    def clip_gradients_value(self, module: nn.Module | None, optimizer: Optimizer, clip_val: float) -> None:
        """In a loop of your own: unscale the gradients and clamp each element."""
        self.precision_plugin.unscale_gradients(optimizer)
        for part in gradient_entries(self.precision_plugin.main_params(optimizer)):
            part.clamp_(-clip_val, clip_val)

    def sync_gradients(self, module: nn.Module) -> None:
        """Average the gradients that no wrapper does. All ranks call it, before unscaling and clipping."""

    def capture_obstacle(self) -> str | None:
        """Why a training step cannot be a CUDA graph under this strategy, or `None` if it can."""
        return None

    # Collectives

    def barrier(self, name: str | None = None) -> None:
        """Wait for all processes. `name` shows in the error if some never come."""
        self.ranks.barrier(name)

    def broadcast(self, obj: T, src: int = 0) -> T:
        """Return rank `src`'s object in every process."""
        return self.ranks.broadcast(obj, src)

    def all_gather(self, tensor: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Stack the tensors of all processes along a new first dimension. One process gets its tensors back."""
        if sync_grads:
            return tensor
        return apply_to_collection(tensor, Tensor, Tensor.detach)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Combine a tensor over all processes by `"mean"`, `"sum"`, `"max"`, `"min"` or a `ReduceOp`."""
        return tensor

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Another name for `reduce`."""
        return self.reduce(tensor, group, reduce_op)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Whether all processes say yes, or with `all=False` whether any does."""
        if all:
            return self.ranks.all(decision)
        return self.ranks.any(decision)

    # State

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint has to keep of this strategy on this rank, such as counters."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take up what `state_dict` returned, after `setup_optimizer`."""

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        """A module's weights, whole and with plain names. Every process calls it; rank zero's result counts."""
        self.models.reshard()
        return self.models.of(module).state_dict()

    def load_module_state_dict(self, module: nn.Module, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Load what `get_module_state_dict` returned under any strategy."""
        self.models.reshard()
        self.models.of(module).load_state_dict(state_dict, strict)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """The weights for a Trainer's checkpoint."""
        return self.get_module_state_dict(self.lightning_module)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Load the weights of a Trainer's checkpoint."""
        self.load_module_state_dict(self.lightning_module, checkpoint["state_dict"], strict)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """An optimizer's state for a Trainer's checkpoint."""
        return self.get_optimizer_state(optimizer)

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """The optimizer's state as one process would have it. Every process calls it; rank zero's result is saved."""
        return optimizer.state_dict()

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """Load what `get_optimizer_state` returned under any strategy."""
        optimizer.load_state_dict(state)
        if quantizes_state(optimizer):
            indices = [index for group in state["param_groups"] for index in group["params"]]
            parameters = [each for group in optimizer.param_groups for each in group["params"]]
            by_index = dict(zip(indices, parameters, strict=True))
            requantize(optimizer, {by_index[index]: each for index, each in state["state"].items()})

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Path, storage_options: Any = None) -> None:
        """Write a checkpoint. Every process calls it, and a failure raises in all."""
        self.ranks.on_rank_zero(
            lambda: self.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options=storage_options)
        )

    def load_checkpoint(self, checkpoint_path: Path, weights_only: bool | None = None) -> dict[str, Any]:
        """Read a checkpoint onto the CPU. Every process calls it."""
        return load_with(self.checkpoint_io.load_checkpoint, checkpoint_path, weights_only)

    def remove_checkpoint(self, filepath: Path) -> None:
        """Delete a checkpoint, from rank zero."""
        if self.is_global_zero:
            self.checkpoint_io.remove_checkpoint(filepath)


@contextmanager
def _nested(*contexts: AbstractContextManager[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


def _skipping_init(skips: bool) -> AbstractContextManager[Any]:
    return SkipInitialisers() if skips else nullcontext()
