"""A pipeline runs the step once for each micro-batch, so a step that changes weights would do so too often."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...utils.shards import local_part
from .probing import refuse_together

_SAMPLED = 4096


@contextmanager
def refusing_changes(root: nn.Module, group: Any) -> Iterator[None]:
    """Raise on all ranks of the group if a parameter has other values after this context."""
    before = [(name, parameter, _sample(parameter)) for name, parameter in root.named_parameters()]
    yield
    name = next((name for name, parameter, sample in before if not torch.equal(_sample(parameter), sample)), None)
    refuse_together(
        name
        and f"The step changes {name} in place, but a pipeline runs the step once for each micro-batch, and on each "
        "stage. Make the change in on_train_batch_start or on_train_batch_end.",
        group,
    )


def _sample(parameter: Tensor) -> Tensor:
    flat = local_part(parameter).detach().reshape(-1)
    return flat[:: len(flat) // _SAMPLED + 1].nan_to_num()
