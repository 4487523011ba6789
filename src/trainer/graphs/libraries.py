"""Keeping a library on one path, where it would take another during a capture than in a real step."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ...integrations.replacing import replacing


@contextmanager
def as_in_a_capture() -> Iterator[None]:
    """Inside the block, transformers is told that the stream is capturing.

    It otherwise reads each attention mask on the host, to drop one that hides nothing. A watched step would then not be
    the captured one, and a resumed run, which has real steps where the first had replays, would round differently.
    Everyone else gets the truth: some libraries tune or allocate only while they are not being captured.
    """
    if "transformers" not in sys.modules:
        yield
        return
    truth = torch.cuda.is_current_stream_capturing

    def is_capturing() -> bool:
        return str(sys._getframe(1).f_globals.get("__name__")).startswith("transformers.") or truth()

    with replacing(vars(torch.cuda), is_current_stream_capturing=is_capturing):
        yield
