"""What the zoo needs to know of a model, and the batches that several of them share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

ROWS = 8
VOCABULARY = 61


def own_loss(model, batch):
    return model(**batch).loss


@dataclass(frozen=True)
class Architecture:
    """A tiny model with random weights and no dropout.

    Attributes:
        build: Returns the model.
        batch: Returns a dict of tensors with `ROWS` rows. It is given the number of the step.
        loss: Takes the model and a batch.
        has_experts: Whether it is a mixture of experts.
    """

    name: str
    kind: str
    build: Callable
    batch: Callable
    loss: Callable = own_loss
    has_experts: bool = False


def text(step, length=13):
    """The length changes with the step. Both halves of the batch are padded alike, so that they count the same."""
    length += 3 * step
    ids = torch.randint(4, VOCABULARY - 4, (ROWS, length))
    lengths = torch.tensor([length, length - 3, length - 1, length - 5]).repeat(ROWS // 4)
    mask = torch.arange(length) < lengths[:, None]
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def pixels(size=16):
    return torch.randn(ROWS, 3, size, size)


def classes():
    return torch.randint(2, (ROWS,))
