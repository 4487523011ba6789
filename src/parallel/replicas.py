"""One process that splits each batch over replicas of the module."""

import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..errors import MisconfigurationException
from ..integrations.gradient_masks import count_parameters_of_part, drop_part_without_weight
from ..integrations.modules import buffer_dict, parameter_dict, replicated_parameters
from ..integrations.replacing import replacing
from ..integrations.tensors import sparse_indices, sparse_values
from ..integrations.torchmetrics.metric import is_metric
from ..plugins.transfer import move_data_to_device
from .recompute.recomputing import bind_to_replica
from .replica_results import (
    LogRecorder,
    loss_in,
    merge_outputs,
    merge_training_outputs,
    replay_logs,
    split_batch,
    tokens_of,
)
from .sparse import sparse_parameters
from .transform import Call, Transform
from .wrappers import runs_own_backward


class Replicas(Transform):
    """Runs a method on each part of the batch, and merges the results."""

    stage = "shard"

    @property
    def _devices(self) -> list[torch.device]:
        return list(self.model.plan.replica_devices or ())

    def apply(self, training: bool) -> None:
        module = self.model.module
        if len(self._devices) < 2:
            return
        if training and runs_own_backward(module):
            raise MisconfigurationException(
                "Under 'dp' each replica runs training_step, so manual optimization would step for each. Use 'ddp'."
            )
        if self.model.ranks.device.type == "cuda" and any(map(is_metric, module.modules())):
            raise MisconfigurationException(
                "On CUDA, 'dp' runs copies of the module, whose updates to torchmetrics would be lost. Use 'ddp'."
            )

    def around_call(self, call: Call) -> AbstractContextManager[Any]:
        count = 1 if self.model.is_connected else len(call.args)  # a step's other arguments are indices
        parts, sizes = split_batch({"args": call.args[:count], "kwargs": call.kwargs}, len(self._devices))
        if len(parts) > 1:
            call.function = functools.partial(self._run, call.method, parts, sizes)
            call.args = call.args[count:]
            call.kwargs = {}
            call.enters_wrapper = True
        return nullcontext()

    def _run(self, method: str, parts: list[Any], sizes: list[int], *rest: Any) -> Any:
        device = self.model.ranks.device
        recorders = [LogRecorder() for _ in parts]
        jobs = [functools.partial(self._run_part, method, recorder, rest) for recorder in recorders]
        if device.type == "cuda":
            outputs = self._run_side_by_side(jobs, parts)
        else:
            outputs = self._run_in_turn(jobs, parts)
        replay_logs(self.model.module, recorders, sizes, device)
        if method != "training_step":
            return merge_outputs(outputs, sizes)
        outputs = _drop_without_weight(outputs, self.model.module)
        return merge_training_outputs(outputs, sizes, [tokens_of(loss_in(output), device) for output in outputs])

    def _run_part(self, method: str, recorder: LogRecorder, rest: tuple[Any, ...], replica: Any, part: Any) -> Any:
        precision = self.model.strategy.precision_plugin
        with recorder.standing_in(replica), precision.forward_context():  # threads do not inherit that
            return getattr(replica, method)(*part["args"], *rest, **part["kwargs"])

    def _run_in_turn(self, jobs: Sequence[Callable[..., Any]], parts: list[Any]) -> list[Any]:
        """As on CUDA, all parts start from the same weights and buffers, and the first one's changes to them last."""
        holders: list[Any] = [
            each for owner in self.model.module.modules() for each in (parameter_dict(owner), buffer_dict(owner))
        ]
        tensors = {each for holder in holders for each in holder.values() if each is not None and not is_lazy(each)}
        copies = [{}, *({tensor: tensor.clone() for tensor in tensors} for _ in parts[1:])]
        by_name = [[{name: own[t] for name, t in each.items() if t in own} for each in holders] for own in copies]
        outputs = []
        for job, part, own_tensors in zip(jobs, parts, by_name, strict=True):
            with ExitStack() as stack:
                for holder, named in zip(holders, own_tensors, strict=True):
                    stack.enter_context(replacing(holder, **named))
                outputs.append(job(self.model.module, part))
        return outputs

    def _run_side_by_side(self, jobs: Sequence[Callable[..., Any]], parts: list[Any]) -> list[Any]:
        devices = self._devices[: len(parts)]
        replicas = _replicate(self.model.module, devices)
        inputs = []
        for replica, part, device in zip(replicas, parts, devices, strict=True):
            vars(replica)["_device"] = device
            inputs.append((replica, move_data_to_device(part, device)))
        before = dict(vars(replicas[0]))
        outputs = nn.parallel.parallel_apply(jobs, inputs, devices=devices)  # type: ignore[arg-type]
        _refuse_lost_numbers(before, vars(replicas[0]))
        return [move_data_to_device(output, self.model.ranks.device) for output in outputs]


def _drop_without_weight(outputs: list[Any], module: nn.Module) -> list[Any]:
    """A part whose weight is zero must stay out of the backward pass, as its gradients may be NaN."""
    with_loss = [each for each in outputs if isinstance(each, Mapping) and loss_in(each) is not None]
    on_device = [each for each in with_loss if getattr(each.get("loss_weight"), "is_cuda", False)]
    trainable = sum(each.requires_grad for each in module.parameters())
    if any(count_parameters_of_part(each["loss"], _is_broadcast) < trainable for each in on_device):
        # Masking could leave a parameter with only zeros, so the host reads the weights.
        return [_with_weight_on_host(each) for each in outputs]
    for each in on_device:
        drop_part_without_weight(each["loss"], each["loss_weight"], _is_broadcast)
    return outputs


def _is_broadcast(node: Any) -> bool:
    return bool(node.name() == "BroadcastBackward")


def _with_weight_on_host(output: Any) -> Any:
    if isinstance(output, Mapping) and isinstance(output.get("loss_weight"), Tensor):
        return {**output, "loss_weight": output["loss_weight"].cpu()}
    return output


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
    sparse = set(sparse_parameters(module))
    nodes = set()
    for replica in replicas:
        for owner, layer in zip(module.modules(), replica.modules(), strict=True):
            bind_to_replica(layer)
            for name, copy in replicated_parameters(layer).items():
                own = parameter_dict(owner)[name]
                nodes.add(copy.grad_fn)
                value = own if replica is replicas[0] else copy
                if own in sparse and value is copy:
                    value = _SparseCopy.apply(own, copy.detach())  # type: ignore[no-untyped-call]
                setattr(layer, name, value)  # which an RNN has to hear of
                parameter_dict(layer)[name] = value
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
        gradient = gradients[0]
        if gradient is None:
            return None, None
        if not gradient.is_sparse:
            return gradient.to(context.device), None
        indices = sparse_indices(gradient).to(context.device)
        values = sparse_values(gradient).to(context.device)
        with torch.cuda.device(context.device):
            return torch.sparse_coo_tensor(indices, values, gradient.shape, check_invariants=False), None


def _without_unused(summed: tuple[Any, ...], of_replicas: tuple[Any, ...]) -> tuple[Any, ...]:
    """torch gives a parameter that no replica used a gradient of zeros, on which weight decay would act."""
    count = len(summed)
    return tuple(
        total if any(each is not None for each in of_replicas[index::count]) else None
        for index, total in enumerate(summed)
    )
