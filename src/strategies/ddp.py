"""Data parallelism with torch's `DistributedDataParallel`: every rank holds the whole model."""

import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..errors import MisconfigurationException
from ..plugins.accelerators import Accelerator
from ..plugins.environments import ClusterEnvironment
from ..plugins.io.checkpoint_io import CheckpointIO
from ..plugins.precision import Precision
from ..plugins.registry import Registry
from ..utils.messages import nearest
from .parallel import DEFAULT_TIMEOUT, ParallelStrategy
from .step_flags import SLOTS

# With only these of DDP's arguments, gradients are plainly averaged, so other numbers can travel with them.
_PLAIN_ARGUMENTS = {"broadcast_buffers", "forward_sync_buffers", "bucket_cap_mb", "gradient_as_bucket_view"}
_SETTLING_STEPS = 11  # in which DDP regroups its buckets and times itself


class DDPStrategy(ParallelStrategy):
    """Every rank trains a copy of the model on its part of the data, and gradients are averaged.

    Args:
        ddp_comm_state: The state passed to `ddp_comm_hook`.
        ddp_comm_hook: Replaces the averaging of gradients; see `DistributedDataParallel.register_comm_hook`.
        ddp_comm_wrapper: Wraps `ddp_comm_hook`, as `fp16_compress_wrapper` does.
        model_averaging_period: With post-local SGD's hook, the steps between two averagings of the weights.
        kwargs: Arguments of `DistributedDataParallel`. Under manual optimization `find_unused_parameters`
            defaults to true, as each backward pass there reaches a part of the model.
    """

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        ddp_comm_state: object = None,
        ddp_comm_hook: Callable[..., Any] | None = None,
        ddp_comm_wrapper: Callable[..., Any] | None = None,
        model_averaging_period: int | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = DEFAULT_TIMEOUT,
        start_method: str = "popen",
        **kwargs: Any,
    ) -> None:
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision_plugin,
            process_group_backend,
            timeout,
            start_method,
        )
        known = [*inspect.signature(DistributedDataParallel).parameters, *inspect.signature(DDPStrategy).parameters]
        for name in kwargs.keys() - known:
            raise MisconfigurationException(f"DDP has no argument {name!r}.{nearest(name, known)}")
        if ddp_comm_hook is None and (ddp_comm_state or ddp_comm_wrapper):
            raise MisconfigurationException("ddp_comm_state and ddp_comm_wrapper need a ddp_comm_hook. Pass one.")
        if (model_averaging_period is None) == hasattr(ddp_comm_state, "start_localSGD_iter"):
            raise MisconfigurationException(
                "model_averaging_period and a PostLocalSGDState as ddp_comm_state go together. Pass both or neither."
            )
        self._ddp_kwargs = kwargs
        self._comm_state = ddp_comm_state
        self._comm_hook = ddp_comm_wrapper(ddp_comm_hook) if ddp_comm_wrapper else ddp_comm_hook
        self._averaging_period = model_averaging_period
        self._entry: _Entry | None = None
        self._is_sync_blocked = False
        self._synced_steps = 0

    @classmethod
    def register_strategies(cls, strategy_registry: Registry) -> None:
        starts = {
            "ddp": ("popen", "the script is run again for each rank"),
            "ddp_spawn": ("spawn", "ranks are spawned for each call"),
            "ddp_fork": ("fork", "ranks are forked for each call"),
            "ddp_notebook": ("fork", "ranks are forked, which works in a notebook"),
        }
        for name, (start_method, how) in starts.items():
            description = f"A copy of the model on each rank; {how}"
            strategy_registry.register(name, cls, description, start_method=start_method)
            for finds in (True, False):
                strategy_registry.register(
                    f"{name}_find_unused_parameters_{str(finds).lower()}",
                    cls,
                    f"As {name}; a step {'may leave parameters unused' if finds else 'must use every parameter'}",
                    start_method=start_method,
                    find_unused_parameters=finds,
                )

    @property
    def syncs_buffers(self) -> bool:
        given = (self._ddp_kwargs.get(name) for name in ("forward_sync_buffers", "broadcast_buffers"))
        return next((bool(value) for value in given if value is not None), True)  # the newer name wins, as in torch

    @property
    def _is_manual(self) -> bool:
        return not getattr(self.lightning_module, "automatic_optimization", True)

    def prepare(self, module: nn.Module, training: bool = True) -> None:
        if training and self.sync_batchnorm:
            nn.SyncBatchNorm.convert_sync_batchnorm(module)
        if training:
            super().prepare(module)
            return
        self.connect(self.precision_plugin.convert_module(module))
        self.module_to_device(self.lightning_module)
        self._broadcast(self.lightning_module.named_parameters())

    def setup_module(self, module: nn.Module) -> nn.Module:
        arguments = {"find_unused_parameters": self._is_manual, **self._ddp_kwargs}
        is_plain = not self._comm_hook and {name for name, value in arguments.items() if value} <= _PLAIN_ARGUMENTS
        # On a GPU, reading numbers back from the gradients would make the host wait for the device.
        has_tally = is_plain and self.is_distributed and not self._is_manual and self.root_device.type == "cpu"
        self._entry = _Entry(module, has_tally)
        model, self._synced_steps = DistributedDataParallel(self._entry, **arguments), 0
        model._set_ddp_runtime_logging_sample_rate(2**31 - 1)  # timing a step makes the host wait for the device
        if self.world_size > 2 and not (model.find_unused_parameters or model.static_graph):
            self._settle_buckets(model, self._entry)
        if self._comm_hook:
            model.register_comm_hook(self._comm_state, self._comm_hook)
        return model

    @staticmethod
    def _settle_buckets(model: DistributedDataParallel, entry: "_Entry") -> None:
        """Make DDP regroup its buckets now rather than after the first step.

        From three ranks on, a gradient's place in its bucket decides the order of its sum, so the first step after
        a resume would otherwise round differently from the same step of an unbroken run.
        """
        gradients = [(parameter, parameter.grad) for parameter in entry.parameters()]
        entry.zero_grad()
        model(_zero_loss, entry).backward()
        for parameter, gradient in gradients:
            parameter.grad = gradient

    def capture_obstacle(self) -> str | None:
        if self._ddp_kwargs.get("find_unused_parameters"):
            return "DDP reads from the device which parameters were unused"
        if self.sync_batchnorm and self.world_size > 1:
            return "sync_batchnorm reads the ranks' batch sizes on the host"
        if self._comm_hook is not None:
            return "ddp_comm_hook runs on the host"
        if self.root_device.type == "cuda" and "nccl" not in str(self.process_group_backend):
            return f"the backend {self.process_group_backend!r} sends gradients through the host, which NCCL does not"
        if type(self).setup_module is not DDPStrategy.setup_module:
            return f"{type(self).__name__} wraps the module in a way of its own"
        return None

    @property
    def is_warm(self) -> bool:
        return self._synced_steps >= _SETTLING_STEPS

    @property
    def host_state(self) -> Hashable:
        return getattr(self.model, "require_forward_param_sync", None)

    @host_state.setter
    def host_state(self, syncs_buffers: Hashable) -> None:
        self.model.require_forward_param_sync = syncs_buffers

    def setup_optimizer(self, optimizer: Optimizer) -> None:
        if self._averaging_period is not None and dist.is_initialized():
            from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

            warm_up = getattr(self._comm_state, "start_localSGD_iter", 0)
            averager = PeriodicModelAverager(self._averaging_period, warmup_steps=warm_up)
            optimizer.register_step_post_hook(lambda stepped, *_: averager.average_parameters(stepped.param_groups))

    def enter_wrapper(self, step: Callable[..., Any], *args: Any) -> Any:
        if self._entry is None:  # a subclass made a wrapper of its own
            return super().enter_wrapper(step, *args)
        return step(*args)  # evaluation needs no collective

    def training_step(self, *args: Any) -> Any:
        if self._entry is None:
            return super().training_step(*args)
        if self._entry.has_other_trainable_parameters():
            # DDP knows only the parameters that were trainable when it was built, and would leave the rest unsynced.
            self._unwrap()
            self.model = self.setup_module(self.lightning_module)
        # Under manual optimization backward runs inside the step, so `join_backward` arms DDP instead.
        self.model.require_backward_grad_sync = not (self._is_sync_blocked or self._is_manual)
        self.model.require_forward_param_sync |= self._is_manual
        self._synced_steps += not self._is_sync_blocked
        return self.model(self.run_step, "training_step", *args)

    def skip_training_step(self) -> None:
        if self._entry is not None:
            self.model.require_backward_grad_sync = True
            self.model(lambda: None)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        was_blocked, self._is_sync_blocked = self._is_sync_blocked, True
        own_wrapper: AbstractContextManager[Any] = nullcontext()
        if self._entry is None and isinstance(self.model, DistributedDataParallel):
            own_wrapper = self.model.no_sync()
        try:
            with own_wrapper:
                yield
        finally:
            self._is_sync_blocked = was_blocked

    def join_backward(self, loss: Tensor | None, sends_bulletin: bool = False) -> Tensor | None:
        if self._is_sync_blocked or not isinstance(self.model, DistributedDataParallel):
            return super().join_backward(loss, sends_bulletin)
        if loss is None or self._is_manual:
            if loss is None:
                # When DDP looks for unused parameters, one is enough, and the rest keep their gradient of None.
                loss = _zero_loss(self.lightning_module, only_one=self.model.find_unused_parameters)
            self.model.reducer.prepare_for_backward([loss])
        if self._entry is None or self._entry.tally is None:
            return super().join_backward(loss, sends_bulletin)
        counts = self.bulletin.take() if sends_bulletin else [0] * SLOTS
        joined: Tensor = _WithCounts.apply(loss, self._entry.tally, counts)  # type: ignore[no-untyped-call]
        return joined

    def collect_bulletin(self) -> list[int]:
        if self._entry is not None:
            self._check_all_were_reduced()
            tally = self._entry.tally
            if tally is not None and tally.grad is not None:
                self.bulletin.deliver([round(mean * self.world_size) for mean in tally.grad.tolist()])
                tally.grad = None
        return self.bulletin.collect()

    def _check_all_were_reduced(self) -> None:
        try:
            self.model.reducer._check_reducer_finalized()
        except RuntimeError as error:
            unused = [
                name for name, p in self.lightning_module.named_parameters() if p.requires_grad and p.grad is None
            ]
            raise MisconfigurationException(
                f"These parameters took no part in the loss, so DDP could not average the gradients: {unused[:8]}. "
                "Freeze them, or use strategy='ddp_find_unused_parameters_true' or "
                "DDPStrategy(find_unused_parameters=True)."
            ) from error

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        if self.syncs_buffers:
            # The last training step left each rank with batch statistics of its own.
            self._broadcast(self.lightning_module.named_buffers())
        yield

    def _broadcast(self, named_tensors: Iterator[tuple[str, Tensor]]) -> None:
        ignored = getattr(self.lightning_module, "_ddp_params_and_buffers_to_ignore", ())
        for name, tensor in named_tensors:
            if self.is_distributed and name not in ignored and not nn.parameter.is_lazy(tensor):
                received = tensor.data.contiguous()
                dist.broadcast(received, src=0)
                tensor.data.copy_(received)

    def _unwrap(self) -> None:
        if self._entry is not None and isinstance(self.model, DistributedDataParallel):
            self.model._remove_autograd_hooks()
        self._entry, self.model = None, self.lightning_module

    def teardown(self) -> None:
        self._unwrap()
        super().teardown()


class _Entry(nn.Module):
    """What DDP wraps. Its `forward` calls any function, and its other attributes are the user's module's."""

    def __init__(self, module: nn.Module, has_tally: bool) -> None:
        super().__init__()
        self.module = module
        self._watched = list(module.parameters())
        self._trainable = [parameter.requires_grad for parameter in self._watched]
        ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        self._ddp_params_and_buffers_to_ignore = [f"module.{name}" for name in ignored]
        dtypes = [p.dtype for p in self._watched if p.requires_grad and p.is_floating_point()]
        # Its gradient carries the bulletin, at no cost in collectives when it shares a bucket's dtype.
        self.tally = nn.Parameter(torch.zeros(SLOTS, dtype=dtypes[-1])) if has_tally and dtypes else None

    def forward(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    def has_other_trainable_parameters(self) -> bool:
        return [parameter.requires_grad for parameter in self._watched] != self._trainable

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)


class _WithCounts(torch.autograd.Function):
    """The loss unchanged; its backward pass also makes `counts` the gradient of `tally`."""

    @staticmethod
    def forward(context: Any, loss: Tensor, tally: Tensor, counts: list[int]) -> Tensor:
        context.counts = tally.new_tensor(counts)
        return loss.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradients[0], context.counts, None


def _zero_loss(module: nn.Module, only_one: bool = False) -> Tensor:
    """A loss of zero that gives trainable parameters a gradient of zero."""
    sparse = {
        layer.weight for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse
    }
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    nothing = [
        F.embedding(p.new_zeros(0, dtype=torch.long), p, sparse=True) if p in sparse else p.reshape(-1)[:0]
        for p in trainable[: 1 if only_one else None]
    ]
    return torch.stack([part.sum().real.float() for part in nothing]).sum()
