"""The ranks between which tokens travel, and what both kinds of experts do to tokens on the way."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.distributed import ProcessGroup

from ..collectives import scale_gradient


def _nothing(*_: object) -> None:
    pass


@dataclass
class Dispatch:
    """An expert-parallel group. A run sets the callbacks, which keep it in step with FSDP.

    Attributes:
        host_group: The same ranks over gloo, for the numbers of tokens.
        before_exchange: Is told the name of the experts.
        note_output: Is shown a result that the backward pass has to reach on all ranks, even on one without a loss.
        is_muted: Whether this rank's backward pass is to add nothing to the gradients.
    """

    group: ProcessGroup
    host_group: ProcessGroup
    before_exchange: Callable[[str], None] = _nothing
    note_output: Callable[[Tensor], None] = _nothing
    is_muted: Callable[[], bool] = bool

    def release(self) -> None:
        """Drop the callbacks."""
        self.before_exchange = _nothing
        self.note_output = _nothing
        self.is_muted = bool

    # An expert gets the gradients of all ranks' losses, where data parallelism takes their mean. So the gradient is
    # divided on its way to the expert, and multiplied again on its way back.

    def leaving(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """What to send, and a number that is NaN if the tokens are not finite, and else zero.

        A rank may drop a batch for its NaN loss. Its tokens must not have spoilt the gradients of others' experts.
        """
        spoilt = (tokens.detach() * 0).sum()
        return scale_gradient(tokens.nan_to_num(0, 0, 0), self.group.size), spoilt

    def returned(self, results: Tensor, spoilt: Tensor) -> Tensor:
        """What has come back for such tokens."""
        return scale_gradient(results, self._share) + spoilt.to(results.dtype)

    def _share(self) -> float:
        return 0 if self.is_muted() else 1 / self.group.size()
