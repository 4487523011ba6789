"""Noticing that the loss jumps."""

import json
import math
import os
from collections import deque
from typing import Any, Literal

from torch import Tensor

from ..errors import MisconfigurationException
from .messages import unknown_choice
from .storage import Path, atomic_write


class TrainingSpikeException(RuntimeError):
    """`SpikeDetection` saw the loss jump."""

    def __init__(self, batch_idx: int, *args: Any) -> None:
        super().__init__(batch_idx, *args)
        self.batch_idx = batch_idx

    def __str__(self) -> str:
        return " ".join([f"The loss jumped at batch {self.batch_idx}.", *self.args[1:]])


class SpikeWatch:
    """The recent losses of all ranks, and the rule for a spike. `SpikeDetection` describes the arguments."""

    def __init__(
        self,
        mode: Literal["min", "max"] = "min",
        window: int = 10,
        warmup: int = 1,
        atol: float | None = None,
        rtol: float | None = 2.0,
        exclude_batches_path: Path | None = None,
        finite_only: bool = True,
    ) -> None:
        if mode not in ("min", "max"):
            raise unknown_choice("mode", mode, ("min", "max"))
        if window < 1:
            raise MisconfigurationException(f"window={window} must be 1 or more.")
        self.mode = mode
        self.warmup = warmup
        self.atol = atol
        self.rtol = rtol
        self.finite_only = finite_only
        self.exclude_batches_path = exclude_batches_path
        self.bad_batches: list[int] = []
        self._recent: deque[list[float]] = deque(maxlen=window)  # every rank's losses, so that a checkpoint has all

    def state_dict(self) -> dict[str, Any]:
        """The recent losses, and the batches that were suspect."""
        return {"recent": list(self._recent), "bad_batches": list(self.bad_batches)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a `state_dict`."""
        self._recent = deque(state_dict.get("recent", ()), self._recent.maxlen)
        self.bad_batches = list(state_dict["bad_batches"])

    def _is_spike(self, loss: float | None, rank: int) -> bool:
        if loss is None or not math.isfinite(loss):
            return loss is not None and self.finite_only
        recent = [row[rank] for row in self._recent if rank < len(row) and math.isfinite(row[rank])]
        if not recent:
            return False
        mean = sum(recent) / len(recent)
        worse_by = loss - mean if self.mode == "min" else mean - loss
        return worse_by > 0 and worse_by >= max(abs(self.atol or 0), abs((self.rtol or 0) * mean))

    def judge(self, strategy: Any, own: Any, batch_idx: int, is_warm: bool, folder: Path) -> None:
        """Take this rank's loss, or `None`, and raise on all ranks if that of any is a spike."""
        losses = strategy.ranks.all_gather_object(
            None if own is None else float(own.detach() if isinstance(own, Tensor) else own)
        )
        if is_warm and any(self._is_spike(loss, rank) for rank, loss in enumerate(losses)):
            self.bad_batches += [index for index in (batch_idx - 1, batch_idx) if index >= 0]
            path = self.exclude_batches_path or os.path.join(folder, "skip_batches.json")
            strategy.ranks.on_rank_zero(lambda: self._write(path))
            raise TrainingSpikeException(batch_idx, f"The suspect batches are listed in {path}.")
        self._recent.append([math.nan if loss is None else loss for loss in losses])

    def _write(self, path: Path) -> None:
        with atomic_write(path) as file:
            file.write(json.dumps(self.bad_batches).encode())
