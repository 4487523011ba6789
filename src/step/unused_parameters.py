"""A parameter that only losses without weight have used gets no gradient, also where their weights are on a GPU.

Masking such a loss on the device leaves zeros, on which momentum and weight decay would act. That is harmless while all
losses of an update use the same parameters. Where they do not, the host has to read the weights.
"""

from torch import Tensor, nn
from torch.optim import Optimizer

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
        if group.size > 1:  # they are only counted, as a loss uses gathered copies of sharded parameters
            differs = len(used) < sum(each.requires_grad for each in module.parameters())
            differs |= has_earlier and any(each.grad is None for each in trained)
        elif has_earlier:
            differs = any((id(each) in used) == (each.grad is None) for each in trained)
    return bool(group.sum_on_host(differs)[0])
