"""One process that splits each batch over replicas of the module."""

import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..errors import MisconfigurationException
from ..integrations.gradient_masks import drop_part_without_weight
from ..parallel.model import PlacedModel, runs_own_backward
from ..parallel.recompute.recomputing import bind_to_replica
from ..parallel.replica_results import (
    LogRecorder,
    loss_in,
    merge_outputs,
    merge_training_outputs,
    replay_logs,
    split_batch,
    tokens_of,
)
from ..parallel.sparse import sparse_parameters
from ..plugins.accelerators import Accelerator
from ..plugins.environments import ClusterEnvironment
from ..plugins.io.checkpoint_io import CheckpointIO
from ..plugins.precision import Precision
from ..plugins.registry import Registry
from ..utils.metric_objects import is_metric
from ..utils.replacing import replacing
from ..utils.torch_internals import require
from ..utils.transfer import move_data_to_device
from .strategy import Strategy


class _Replicas(PlacedModel):
    """Runs a method on each part of the batch, and merges the results."""

    def shard(self, training: bool) -> None:
        has_replicas = len(self.strategy.parallel_devices) > 1
        if has_replicas and training and runs_own_backward(self.module):
            raise MisconfigurationException(
                "Under 'dp' each replica runs training_step, so manual optimization would step for each. Use 'ddp'."
            )
        if has_replicas and self.strategy.root_device.type == "cuda" and any(map(is_metric, self.module.modules())):
            raise MisconfigurationException(
                "On CUDA, 'dp' runs copies of the module, whose updates to torchmetrics would be lost. Use 'ddp'."
            )
        super().shard(training)

    def run(self, method: str, trains: bool, /, *args: Any, **kwargs: Any) -> Any:
        count = 1 if self.is_connected else len(args)  # a step's other arguments are indices
        parts, sizes = split_batch({"args": args[:count], "kwargs": kwargs}, len(self.strategy.parallel_devices))
        if len(parts) == 1:
            return super().run(method, trains, *args, **kwargs)
        recorders = [LogRecorder() for _ in parts]
        jobs = [functools.partial(self._run_part, method, recorder, args[count:]) for recorder in recorders]
        with self.strategy.precision_plugin.forward_context():
            if self.strategy.root_device.type == "cuda":
                outputs = self._run_side_by_side(jobs, parts)
            else:
                outputs = self._run_in_turn(jobs, parts)
        replay_logs(self.module, recorders, sizes, self.strategy.root_device)
        if method == "training_step":
            tokens = [tokens_of(loss_in(output), self.strategy.root_device) for output in outputs]
            for output in outputs:
                _drop_without_weight(output)
            merged = merge_training_outputs(outputs, sizes, tokens)
        else:
            merged = merge_outputs(outputs, sizes)
        return self.strategy.precision_plugin.convert_output(merged)

    def _run_part(self, method: str, recorder: LogRecorder, rest: tuple[Any, ...], replica: Any, part: Any) -> Any:
        with (
            recorder.standing_in(replica),
            self.strategy.precision_plugin.forward_context(),
        ):  # threads do not inherit it
            return getattr(replica, method)(*part["args"], *rest, **part["kwargs"])

    def _run_in_turn(self, jobs: Sequence[Callable[..., Any]], parts: list[Any]) -> list[Any]:
        """As on CUDA, all parts start from the same weights and buffers, and the first one's changes to them last."""
        holders: list[Any] = [each for owner in self.module.modules() for each in (owner._parameters, owner._buffers)]
        tensors = {each for holder in holders for each in holder.values() if each is not None and not is_lazy(each)}
        copies = [{}, *({tensor: tensor.clone() for tensor in tensors} for _ in parts[1:])]
        by_name = [[{name: own[t] for name, t in each.items() if t in own} for each in holders] for own in copies]
        outputs = []
        for job, part, stand_ins in zip(jobs, parts, by_name, strict=True):
            with ExitStack() as stack:
                for holder, named in zip(holders, stand_ins, strict=True):
                    stack.enter_context(replacing(holder, **named))
                outputs.append(job(self.module, part))
        return outputs

    def _run_side_by_side(self, jobs: Sequence[Callable[..., Any]], parts: list[Any]) -> list[Any]:
        devices = self.strategy.parallel_devices[: len(parts)]
        replicas = _replicate(self.module, devices)
        inputs = []
        for replica, part, device in zip(replicas, parts, devices, strict=True):
            vars(replica)["_device"] = device
            inputs.append((replica, move_data_to_device(part, device)))
        before = dict(vars(replicas[0]))
        outputs = nn.parallel.parallel_apply(jobs, inputs, devices=devices)  # type: ignore[arg-type]
        _refuse_lost_numbers(before, vars(replicas[0]))
        return [move_data_to_device(output, self.strategy.root_device) for output in outputs]


def _drop_without_weight(output: Any) -> None:
    """A part whose weight is zero must stay out of the backward pass, as its gradients may be NaN."""
    loss = loss_in(output)
    weight = output.get("loss_weight") if isinstance(output, Mapping) else None
    if loss is not None and isinstance(weight, Tensor) and not weight.is_cpu:
        drop_part_without_weight(loss, weight, is_shared=lambda node: node.name() == "BroadcastBackward")


def _refuse_lost_numbers(before: dict[str, Any], after: dict[str, Any]) -> None:
    for name, value in after.items():
        old = before.get(name)
        if isinstance(value, Tensor):
            is_lost = not value.ndim and value is not old
        else:
            is_lost = isinstance(value, numbers.Number) and not (isinstance(old, numbers.Number) and value == old)
        if is_lost:
            raise MisconfigurationException(
                f"The step sets self.{name}. On CUDA, 'dp' runs copies of the module, so that would be lost. Set it "
                "in a hook such as on_train_batch_end, or use 'ddp'."
            )


def _replicate(module: nn.Module, devices: list[torch.device]) -> list[nn.Module]:
    """torch's replicas, given `parameters()`. The first has the module's own, so that its changes to them last."""
    replicas = nn.parallel.replicate(module, devices, detach=not torch.is_grad_enabled())
    sparse, nodes = set(sparse_parameters(module)), set()
    for replica in replicas:
        for owner, stand_in in zip(module.modules(), replica.modules(), strict=True):
            bind_to_replica(stand_in)
            copies = {} if isinstance(owner, torch.jit.ScriptModule) else vars(stand_in)["_former_parameters"]
            for name, copy in copies.items():
                own: Any = owner._parameters[name]
                nodes.add(copy.grad_fn)
                value = own if replica is replicas[0] else copy
                if own in sparse and value is copy:
                    value = _SparseCopy.apply(own, copy.detach())  # type: ignore[no-untyped-call]
                setattr(stand_in, name, value)  # which an RNN has to hear of
                stand_in._parameters[name] = value
    for broadcast in filter(None, nodes):
        broadcast.register_hook(_without_unused)
    return replicas


class _SparseCopy(torch.autograd.Function):
    """A parameter's copy on another device. Its gradient comes back as it is, where torch would make it dense."""

    @staticmethod
    def forward(context: Any, parameter: Tensor, copy: Tensor) -> Tensor:
        context.device = parameter.device
        context.set_materialize_grads(False)
        return copy.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, None]:
        if (gradient := gradients[0]) is None or not gradient.is_sparse:
            return None if gradient is None else gradient.to(context.device), None
        at, values = gradient._indices().to(context.device), gradient._values().to(context.device)
        with torch.cuda.device(context.device):
            return torch.sparse_coo_tensor(at, values, gradient.shape, check_invariants=False), None


def _without_unused(summed: tuple[Any, ...], of_replicas: tuple[Any, ...]) -> tuple[Any, ...]:
    """torch gives a parameter that no replica used a gradient of zeros, on which weight decay would act."""
    count = len(summed)
    return tuple(
        total if any(each is not None for each in of_replicas[index::count]) else None
        for index, total in enumerate(summed)
    )


class DataParallelStrategy(Strategy):
    """One process; each batch is split over replicas, whose results are weighted by their share of it.

    On CUDA the replicas run side by side in threads. On the CPU the module itself takes the parts in turn.

    Args:
        parallel_devices: One device for each replica. By default the Trainer's `devices` choose them.
    """

    placed_class = _Replicas
    allows_inference_mode = False  # the replicas' threads would not inherit it
    allows_compiling = False  # replicas are new modules in each step

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        *,
        precision: Precision | None = None,
    ) -> None:
        super().__init__(accelerator, checkpoint_io, precision_plugin, precision=precision)
        self.parallel_devices = [torch.device(device) for device in parallel_devices or []]

    @classmethod
    def register_strategies(cls, strategy_registry: Registry) -> None:
        strategy_registry.register("dp", cls, "One process; each batch is split over replicas of the module")

    def configure(self, devices: list[torch.device], num_nodes: int, environment: ClusterEnvironment) -> None:
        require("'dp'")
        if num_nodes > 1:
            raise MisconfigurationException(f"'dp' runs in one process, but num_nodes={num_nodes}. Use 'ddp'.")
        if self.sync_batchnorm:
            raise MisconfigurationException("'dp' cannot share batch statistics. Remove sync_batchnorm, or use 'ddp'.")
        self.parallel_devices, self.cluster_environment = devices, environment

    def capture_obstacle(self) -> str:
        return "'dp' builds its replicas and threads anew in each step"
