"""For the tests of `fused_loss` and `skip_padding`, whose models are too small for the usual chunks and rows."""

import contextlib
import copy
import logging
from unittest import mock

import torch
from split_kit import ROWS, VOCABULARY, fit
from strategy_kit import assert_same_weights
from torch.utils._python_dispatch import TorchDispatchMode

from fulmen.integrations.dispatch import WrapperTensor
from fulmen.parallel.fused_loss import chunks
from fulmen.parallel.padding import attention

BOTH = {"fused_loss": True, "skip_padding": True}


class _Notes(logging.Handler):
    text = ""

    def emit(self, record):
        self.text += record.getMessage() + "\n"


@contextlib.contextmanager
def in_small(shortest_row=1):
    """Gives what the run says."""
    notes = _Notes()
    logger = logging.getLogger("fulmen")
    with (
        mock.patch.object(chunks, "FEWEST_ROWS", 8),
        mock.patch.object(attention, "SHORTEST_ROW", shortest_row),
        mock.patch.object(logger, "handlers", [notes]),
    ):
        level = logger.level
        logger.setLevel(logging.INFO)
        try:
            yield notes
        finally:
            logger.setLevel(level)


class Products(TorchDispatchMode):
    """Notes the shape of each matrix product."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(kind, WrapperTensor) for kind in types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in ("mm", "addmm", "linear"):
            self.shapes.append((result.shape[:-1].numel(), result.size(-1)))
        return result

    def most_rows(self, columns):
        return max(rows for rows, width in self.shapes if width == columns)


def padded_batches(count=4, side="right", prompt=0, seed=0, rows=ROWS):
    """`prompt` is how many of each row's first tokens have no label."""
    generator = torch.Generator().manual_seed(seed)
    batches = []
    for index in range(count):
        length = (11, 9, 13)[index % 3]
        ids = torch.randint(1, VOCABULARY, (rows, length), generator=generator)
        lengths = torch.randint(4, length, (rows, 1), generator=generator)
        starts = {"right": 0 * lengths, "left": length - lengths, "both": (length - lengths) // 2}[side]
        places = torch.arange(length) - starts
        mask = (places >= 0) & (places < lengths)
        labels = ids.masked_fill(~mask | (places < prompt), -100)
        batches.append({"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels})
    return batches


def check_flags(model, strategy="auto", devices=1, accelerator="cpu", batches=None, flags=BOTH, **others):
    """The weights and logs have to be those of the same run without the flags. Returns what the run has said."""
    batches = batches or padded_batches()
    expected = copy.deepcopy(model)
    plain = fit(expected, strategy, devices, accelerator, batches, **others)
    with in_small() as notes:
        trainer = fit(model, strategy, devices, accelerator, batches, **flags, **others)
    assert_same_weights(model, expected.state_dict(), label=f"{strategy} {flags} {others}")
    torch.testing.assert_close(trainer.callback_metrics, plain.callback_metrics, rtol=1e-4, atol=1e-5)
    return notes.text
