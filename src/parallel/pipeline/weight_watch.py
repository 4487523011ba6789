"""A pipeline runs the step once for each micro-batch, so a step that changes weights would do so too often."""

import torch
from torch import Tensor, nn

from ...integrations.dtensor import local_part

_SAMPLED = 4096


class WeightWatch:
    """Keeps a sample of each of a module's parameters."""

    def __init__(self, root: nn.Module) -> None:
        self._before = [(name, parameter, _sample(parameter)) for name, parameter in root.named_parameters()]

    def fault(self) -> str | None:
        """The refusal, if a parameter has other values now."""
        for name, parameter, sample in self._before:
            if not torch.equal(_sample(parameter), sample):
                return (
                    f"The step changes {name} in place, but a pipeline runs the step once for each micro-batch, and "
                    "on each stage. Make the change in on_train_batch_start or on_train_batch_end."
                )
        return None


def _sample(parameter: Tensor) -> Tensor:
    flat = local_part(parameter).detach().reshape(-1)
    return flat[:: len(flat) // _SAMPLED + 1].nan_to_num()
