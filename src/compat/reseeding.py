"""One exception to exact resume, for programs written against Lightning. Importing this puts it in place.

Lightning's checkpoints hold no random state, so libraries seed each `fit` anew. When such a program trains a run
further that had finished all its epochs, and has chosen another seed for that, the seed counts. A run that was
interrupted, or that goes on under the same seed, is resumed exactly.
"""

from contextlib import nullcontext
from typing import Any

import torch

from ..trainer.checkpoints.resume import ResumePoint
from ..utils.random_state import isolate_rng

_capture, _take_up = ResumePoint._capture, ResumePoint.take_up


def _capture_with_seed(self: ResumePoint) -> dict[str, Any]:
    trainer, point = self._trainer, _capture(self)
    progress = trainer.fit_loop.progress
    has_finished = not progress.in_epoch and 0 < (trainer.max_epochs or 0) <= progress.epoch + bool(progress.due)
    return point | {"finished_with_seeds": trainer.strategy.gather_object(torch.initial_seed()) if has_finished else []}


def _take_up_unless_reseeded(self: ResumePoint) -> None:
    seeds = (self._pending or {}).get("finished_with_seeds")
    with isolate_rng() if seeds and torch.initial_seed() not in seeds else nullcontext():
        _take_up(self)


ResumePoint._capture = _capture_with_seed  # type: ignore[method-assign]
ResumePoint.take_up = _take_up_unless_reseeded  # type: ignore[method-assign]
