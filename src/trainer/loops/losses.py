"""Reading the loss and its weight from what `training_step` returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...errors import MisconfigurationException
from ...strategies import Strategy
from ..metrics.series import scalar


def read_loss(output: Any, takes_any_tensor: bool) -> tuple[Tensor | None, dict[str, Any]]:
    """The loss, and the output as a dict of its own. `takes_any_tensor` is for a module with its own `backward`."""
    if output is None:
        return None, {}
    outputs = {"loss": output} if isinstance(output, Tensor) else dict(output) if isinstance(output, Mapping) else None
    if outputs is None or "loss" not in outputs:
        got = f"a {type(output).__name__}." if outputs is None else f"a dict with the keys {list(outputs)}."
        raise MisconfigurationException(
            f"training_step returned {got} Return the loss tensor, a dict with the key 'loss', or None to skip the "
            "batch."
        )
    loss = outputs["loss"]
    if loss is None or (isinstance(loss, Tensor) and (takes_any_tensor or (loss.numel() == 1 and loss.requires_grad))):
        return loss, outputs
    if not isinstance(loss, Tensor):
        fault = f"is a {type(loss).__name__}. Return the tensor itself."
    elif loss.numel() != 1:
        fault = f"has the shape {tuple(loss.shape)}. Reduce it to a scalar, for example with .mean()."
    else:
        fault = (
            "has no gradient. Check that it is computed from parameters with requires_grad=True, and not under "
            "no_grad or after .detach() or .item(). To skip a batch, return None."
        )
    raise MisconfigurationException(f"The loss from training_step {fault}")


def read_manual_output(output: Any) -> dict[str, Any]:
    """The output as a dict of its own, under manual optimization."""
    if isinstance(output, Mapping) and "loss_weight" in output:
        raise MisconfigurationException(
            "loss_weight has no effect under manual optimization. Weight the loss before manual_backward."
        )
    if output is not None and not isinstance(output, Tensor | Mapping):
        raise MisconfigurationException(
            f"training_step returned a {type(output).__name__}. Return a tensor, a dict or None."
        )
    return {"loss": output.detach()} if isinstance(output, Tensor) else dict(output or {})


class LossWeights:
    """Checks `loss_weight`, and averages it over the ranks.

    Attributes:
        are_used: Whether the steps return one. Until a first loss has shown that, each step costs a small collective.
        reads: The calls of `read` so far, which all ranks have to make equally often.
    """

    are_used: bool | None = None
    reads = 0

    def read(self, strategy: Strategy, loss: Tensor | None, given: Any) -> tuple[Any, Any] | None:
        """This rank's weight and the ranks' mean, or `None` if there are no weights."""
        has_weight, lacks_weight = given is not None, given is None and loss is not None
        own = mean = scalar("loss_weight", given) if has_weight else 0.0
        if isinstance(own, float) and not 0 <= own < float("inf"):
            raise MisconfigurationException(
                f"training_step returned loss_weight={own}. It must be finite and at least 0."
            )
        if strategy.is_distributed and self.are_used is not False:
            mean, has_weight, lacks_weight = _over_ranks(strategy, own, has_weight, lacks_weight)
        self.reads += 1
        if self.are_used is None and has_weight != lacks_weight:
            self.are_used = has_weight
        if (has_weight and not self.are_used) or (lacks_weight and self.are_used):
            raise MisconfigurationException(
                "training_step returned a loss_weight for some batches and none for others. Return it for all or for "
                "none."
            )
        return (own, mean) if self.are_used else None


def _over_ranks(strategy: Strategy, weight: Any, has_weight: bool, lacks_weight: bool) -> tuple[Any, bool, bool]:
    """The mean weight of the ranks, whether any has one, and whether any lacks one."""
    is_on_device = isinstance(weight, Tensor)
    total: Any
    total, *counts = strategy.sum_on_host(0.0 if is_on_device else weight, has_weight, lacks_weight, is_on_device)
    if counts[2]:  # reading those weights would make the host wait
        own = weight.clone() if is_on_device else torch.zeros((), dtype=torch.float64, device=strategy.root_device)
        total = total + strategy.reduce(own, reduce_op="sum")
    return total / strategy.world_size, bool(counts[0]), bool(counts[1])
