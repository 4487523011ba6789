"""Data parallelism with torch's `DistributedDataParallel`: every rank holds the whole model."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..errors import MisconfigurationException
from ..integrations.ddp import stop_timing_steps
from ..integrations.torch_internals import require
from ..parallel.ddp_entry import DDPEntry, zero_loss
from ..parallel.plan import DDPPlan, ParallelPlan
from ..parallel.wrappers import runs_own_backward
from ..plugins.accelerators import Accelerator
from ..plugins.environments import ClusterEnvironment
from ..plugins.io.checkpoint_io import CheckpointIO
from ..plugins.precision import Precision
from ..plugins.registry import Registry
from ..utils.keywords import keywords_of, takes_keywords
from ..utils.messages import nearest
from .parallel import DEFAULT_TIMEOUT, ParallelStrategy

# With only these of DDP's arguments, gradients are plainly averaged, so other numbers can travel with them.
_PLAIN_ARGUMENTS = {"broadcast_buffers", "forward_sync_buffers", "bucket_cap_mb", "gradient_as_bucket_view"}


class DDPStrategy(ParallelStrategy):
    """Every rank trains a copy of the model on its part of the data, and gradients are averaged.

    Args:
        ddp_comm_state: The state passed to `ddp_comm_hook`.
        ddp_comm_hook: Replaces the averaging of gradients; see `DistributedDataParallel.register_comm_hook`.
        ddp_comm_wrapper: Wraps `ddp_comm_hook`, as `fp16_compress_wrapper` does.
        model_averaging_period: With post-local SGD's hook, the steps between two averagings of the weights.
        kwargs: Arguments of `DistributedDataParallel`. Under manual optimization `find_unused_parameters`
            defaults to true, as each backward pass there reaches a part of the model, and it stands in for
            `static_graph`.
    """

    _averagers: tuple[Any, ...] = ()

    @takes_keywords(keywords_of(DistributedDataParallel))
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
        *,
        precision: Precision | None = None,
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
            precision=precision,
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
        self._comm_state: Any = ddp_comm_state
        self._comm_hook = ddp_comm_wrapper(ddp_comm_hook) if ddp_comm_wrapper else ddp_comm_hook
        self._averaging_period = model_averaging_period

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
    def is_distributed(self) -> bool:
        """Whether this process is one of several right now. The parent of spawned ranks is not."""
        return self.ranks.is_distributed

    @property
    def plan(self) -> ParallelPlan:
        group = self._ddp_kwargs.get("process_group")
        is_subgroup = isinstance(group, dist.ProcessGroup) and group.size() < self.world_size
        syncs_buffers = self._ddp_kwargs.get("forward_sync_buffers")  # the newer name wins, as in torch
        if syncs_buffers is None:
            syncs_buffers = self._ddp_kwargs.get("broadcast_buffers")
        ddp = DDPPlan(
            subgroup=group if is_subgroup else None, syncs_buffers=syncs_buffers is None or bool(syncs_buffers)
        )
        return replace(super().plan, ddp=ddp)

    def setup_module(self, module: nn.Module) -> nn.Module:
        require("DDP")
        is_connected = any(each is self.lightning_module for each in module.modules())
        reaches_a_part = runs_own_backward(self.lightning_module if is_connected else module)
        arguments = {"find_unused_parameters": reaches_a_part, **self._ddp_kwargs}
        is_static = bool(arguments.pop("static_graph", False))  # the `DDP` transform turns it on
        if is_static and reaches_a_part:
            # DDP learns a static graph from the outputs of `forward`, which returns only after these backward passes.
            is_static = False
            arguments["find_unused_parameters"] = True
        is_plain = not self._comm_hook and {name for name, value in arguments.items() if value} <= _PLAIN_ARGUMENTS
        # On a GPU, reading numbers back from the gradients would make the host wait for the device.
        can_carry_flags = is_plain and not is_static and self.ranks.is_distributed and self.root_device.type == "cpu"
        entry = DDPEntry(module, can_carry_flags and is_connected and not reaches_a_part, is_static)
        model = DistributedDataParallel(entry, **arguments)
        stop_timing_steps(model)
        if self.world_size > 2 and not (model.find_unused_parameters or is_static):
            _settle_buckets(model, entry)
        if self._comm_hook:
            model.register_comm_hook(self._comm_state, self._comm_hook)
        return model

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

    def setup_optimizer(self, optimizer: Optimizer) -> None:
        if self._averaging_period is not None and dist.is_initialized():
            from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

            warm_up = getattr(self._comm_state, "start_localSGD_iter", 0)
            averager = PeriodicModelAverager(self._averaging_period, warmup_steps=warm_up)
            self._averagers += (averager,)
            optimizer.register_step_post_hook(lambda stepped, *_: averager.average_parameters(stepped.param_groups))

    def state_dict(self) -> dict[str, Any]:
        if not self._averagers:
            return {}
        return {  # between two averagings, each rank has weights of its own
            "averaged": [each.step for each in self._averagers],
            "reduced": getattr(self._comm_state, "iter", 0),
            "weights": [parameter.detach().clone() for parameter in self._placed_parameters()],
            "optimizers": [copy.deepcopy(optimizer.state_dict()["state"]) for optimizer in self.optimizers],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not (self._averagers and state_dict):
            return
        self._comm_state.iter = state_dict["reduced"]
        for averager, step in zip(self._averagers, state_dict["averaged"], strict=False):
            averager.step = step
        for parameter, values in zip(self._placed_parameters(), state_dict["weights"], strict=True):
            parameter.detach().copy_(values)
        for optimizer, state in zip(self.optimizers, state_dict["optimizers"], strict=False):
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})

    def _placed_parameters(self) -> list[nn.Parameter]:
        return [parameter for placed in self.models for parameter in placed.module.parameters()]

    def connect(self, model: nn.Module) -> None:
        super().connect(model)
        self._averagers = ()


def _settle_buckets(model: DistributedDataParallel, entry: DDPEntry) -> None:
    """Make DDP regroup its buckets now rather than after the first step.

    From three ranks on, a gradient's place in its bucket decides the order of its sum, so the first step after a
    resume would otherwise round differently from the same step of an unbroken run.
    """
    gradients = [(parameter, parameter.grad) for parameter in entry.parameters()]
    entry.zero_grad()
    model(zero_loss, entry.known, entry).backward()
    for parameter, gradient in gradients:
        parameter.grad = gradient
