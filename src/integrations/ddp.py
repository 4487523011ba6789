"""Driving torch's `DistributedDataParallel` and its reducer in ways that its `forward` alone does not."""

import re
import weakref
from collections.abc import Collection

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _DDPSink


def names_ignored_by_ddp(module: nn.Module) -> Collection[str]:
    """The parameters and buffers that DDP is to leave alone when it wraps this module."""
    return getattr(module, "_ddp_params_and_buffers_to_ignore", ())


def set_names_ignored_by_ddp(module: nn.Module, names: list[str]) -> None:
    """Set them, before the module is wrapped."""
    vars(module)["_ddp_params_and_buffers_to_ignore"] = names


def stop_timing_steps(wrapper: DistributedDataParallel) -> None:
    """After its first ten steps DDP times every hundredth, which makes the host wait for the device."""
    wrapper._set_ddp_runtime_logging_sample_rate(2**31 - 1)


def remove_gradient_hooks(wrapper: DistributedDataParallel) -> None:
    """Detach DDP from the parameters now. It would go on reducing their gradients until it is collected."""
    wrapper._remove_autograd_hooks()


def start_static_graph(wrapper: DistributedDataParallel) -> None:
    """As `static_graph=True`, from the next pass on."""
    wrapper._set_static_graph()


def with_static_graph_sync(wrapper: DistributedDataParallel, loss: Tensor) -> Tensor:
    """The loss behind the node from which a static graph's first pass syncs, as DDP does with its own outputs."""
    (loss,) = _DDPSink.apply(weakref.ref(wrapper), loss)
    return loss


def rebuild_buckets(wrapper: DistributedDataParallel) -> None:
    """Regroup the buckets by the order of the last pass's gradients, if that is due. DDP's `forward` does this once."""
    wrapper.reducer._rebuild_buckets()


def forget_used_parameters(wrapper: DistributedDataParallel) -> None:
    """Make DDP forget which parameters have got a gradient since the last sync. `expect_backward` has to follow."""
    wrapper.reducer._reset_state()


def expect_backward(wrapper: DistributedDataParallel, loss: Tensor) -> None:
    """Make the next backward pass reduce the gradients. Unused parameters are those that the loss does not reach."""
    wrapper.reducer.prepare_for_backward([loss])


def unfinished_reduction(wrapper: DistributedDataParallel) -> RuntimeError | None:
    """After a backward pass: DDP's error if it still waits for gradients, which it would raise in the next step."""
    try:
        wrapper.reducer._check_reducer_finalized()
    except RuntimeError as error:
        return error
    return None


def awaited_indices(error: RuntimeError) -> list[int] | None:
    """The positions of those parameters among the ones that DDP reduces. Only the error's message tells them."""
    listed = re.search(r"indices which did not receive grad for rank \d+:([\d ]+)", str(error))
    if listed is None:
        return None
    return [int(index) for index in listed[1].split()]
