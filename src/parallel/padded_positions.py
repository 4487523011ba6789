"""The positions that `skip_padding` leaves out, and watching that nothing depends on them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ..errors import MisconfigurationException
from ..integrations.tensors import assert_on_device
from ..utils.shadowed import Shadows

# A GPU prints at most 256 characters.
_NOW_READ = (
    "The loss now depends on padded positions, which it did not when skip_padding looked, so they were not computed. "
    "No update was made. Mask them in the loss, or remove skip_padding."
)


@dataclass
class PaddedPositions:
    """Those of one pass through a model.

    Attributes:
        mask: True for each, by row and position.
        others: How many other positions there are, where the host knows it.
        shadows: Set in an observed pass. That computes all positions, to see whether the step reads these.
    """

    mask: Tensor
    others: int | None = None
    shadows: Shadows | None = None

    def guard(self, tensor: Tensor, mask: Tensor) -> Tensor:
        """A result whose leading dimensions are those of `mask`, for the step to use."""
        self.guard_gradient(tensor, mask)
        if self.shadows is None:
            return tensor
        return self.shadows.shadowed(tensor, mask)

    def guard_gradient(self, tensor: Tensor, mask: Tensor, applies: Callable[[], bool] = lambda: True) -> None:
        """See to it that the gradient is zero at these positions."""
        if tensor.requires_grad:
            tensor.register_hook(partial(self._check_gradient, mask, applies))

    def _check_gradient(self, mask: Tensor, applies: Callable[[], bool], gradient: Tensor | None) -> None:
        if gradient is not None and applies():
            # After an overflow in float16, a masked gradient is NaN. That must not count.
            largest = gradient.detach().reshape(mask.numel(), -1).abs().amax(-1)
            self.note_reads((largest > 0) & mask.flatten())

    def note_reads(self, is_read: Tensor) -> None:
        """If any is true, the loss depends on one of these positions."""
        if self.shadows is not None:
            if is_read.any():
                self.shadows.note_read()
        elif not is_read.is_cpu:
            assert_on_device(~is_read.any(), _NOW_READ)
        elif is_read.any():
            raise MisconfigurationException(_NOW_READ)
