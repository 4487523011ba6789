"""Reading the loss and its weight from what `training_step` returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...errors import MisconfigurationException


def read_loss(output: Any, takes_any_tensor: bool) -> tuple[Tensor | None, dict[str, Any]]:
    """The loss, and the output as a dict of its own. `takes_any_tensor` is for a module with its own `backward`."""
    if output is None:
        return None, {}
    if isinstance(output, Tensor):
        outputs = {"loss": output}
    elif isinstance(output, Mapping):
        outputs = dict(output)
    else:
        outputs = None
    if outputs is None or "loss" not in outputs:
        if outputs is None:
            got = f"a {type(output).__name__}."
        else:
            got = f"a dict with the keys {list(outputs)}."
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
    if isinstance(output, Tensor):
        return {"loss": output.detach()}
    return dict(output or {})
