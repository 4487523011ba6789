"""A parameter that only losses without weight have used gets no gradient, also where their weights are on a GPU.

Masking such a loss on the device leaves zeros, on which momentum and weight decay would act. That is harmless while all
losses of an update use the same parameters. Where they do not, the host has to read the weights.
"""

from torch import Tensor, nn
from torch.optim import Optimizer

from ..distributed.ranks import Ranks
from ..errors import MisconfigurationException
from ..integrations.loss_graph import leaves_behind
from .loss_group import LossGroup


def uses_other_parameters(
    loss: Tensor | None, module: nn.Module, optimizer: Optimizer, group: LossGroup, is_first: bool
) -> bool:
    """Whether any rank's loss may differ in that from the other losses of its update. All ranks call it together."""
    differs = False
    if loss is not None and (group.size > 1 or not is_first):
        used = {id(each) for each in leaves_behind(loss) if isinstance(each, nn.Parameter)}
        trained = [each for part in optimizer.param_groups for each in part["params"] if each.requires_grad]
        has_earlier = not is_first and any(each.grad is not None for each in trained)
        # Other ranks' parameters, and gathered copies of sharded ones, can only be counted.
        if group.size > 1 or not used <= set(map(id, trained)):
            differs = len(used) < sum(each.requires_grad for each in module.parameters())
            differs |= has_earlier and any(each.grad is None for each in trained)
        elif has_earlier:
            differs = any((id(each) in used) == (each.grad is None) for each in trained)
    return bool(group.sum_on_host(differs)[0])


class ParametersOfStage:
    """In a pipeline only the last stage has the weights, and it cannot see which parameters the others use.

    So the stages compare notes after each batch. The weights are read in the first, and once they have differed.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._used: set[frozenset[int]] = set()
        self._masked: list[Tensor] = []
        self._is_first_batch = True
        self._have_differed = False
        self._has_weights = True

    def note_graph(self, loss: Tensor) -> None:
        """On each stage, for each micro-batch."""
        if self._has_weights and not self._have_differed:
            self._used.add(frozenset(id(each) for each in leaves_behind(loss) if isinstance(each, nn.Parameter)))

    def must_read_weight(self, weight: Tensor | None) -> bool:
        """On the last stage, for each micro-batch."""
        if self._is_first_batch or self._have_differed:
            return True
        if weight is not None:
            self._masked.append(weight)
        return False

    def check_batch(self, has_weights: bool | None, ends_window: bool) -> None:
        """All ranks call it before the update. It raises if masking may have left a parameter with only zeros."""
        self._is_first_batch = False
        self._has_weights = has_weights is not False
        if has_weights and not self._have_differed:
            self._have_differed = bool(self._ranks.sum_on_host(len(self._used) > 1)[0])
            if self._have_differed and self._ranks.sum_on_host(any(each == 0 for each in self._masked))[0]:
                raise MisconfigurationException(
                    "The step has begun to use other parameters for some micro-batches, in an update in which one "
                    "has loss_weight=0. No update was made. Return the weight on the host, as with mask.sum().cpu()."
                )
        if ends_window:
            self._masked = []
