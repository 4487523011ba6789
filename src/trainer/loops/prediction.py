"""The prediction loop, and joining the predictions of all ranks."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.indices import plain_indices
from ...data.sampling import deals_out_samples
from ...errors import MisconfigurationException
from ...plugins.transfer import move_data_to_device
from ..run.run import Run
from ..state.states import RunningStage
from .lightning_names import PassNames
from .passes import Pass


class PredictionPass(Pass, PassNames):
    """A pass whose result is what its steps return.

    Attributes:
        predictions: For each loader, this rank's outputs so far, if they are kept.
        batch_indices: For each loader, the sample indices of each of those batches, where the loader has any.
        current_batch_indices: Those of the running batch.
    """

    def __init__(self, run: Run, keeps: bool) -> None:
        Pass.__init__(self, run, RunningStage.PREDICTING)
        PassNames.__init__(self, run, "predict")
        self.return_predictions = keeps
        # A callback that writes at the end of the epoch needs them even if the caller does not.
        self._keeps = keeps or any(getattr(each, "needs_predictions", False) for each in run.settings.callbacks)
        self.predictions: list[list[Any]] = [[] for _ in self.feeds]
        self.batch_indices: list[list[list[int]]] = [[] for _ in self.feeds]
        self.current_batch_indices: list[int] = []

    def run(self) -> None:
        """Predict every batch."""
        if self.has_batches():
            with self.evaluation_mode():
                self.hook("start")()
                self.hook("epoch_start")()
                self.run_loaders()
                self.hook("epoch_end")()
                self.hook("end")()

    def after_step(self, output: Any, index: int) -> None:
        if self._run.strategy.is_filling:
            self.current_batch_indices = []
            return
        indices = plain_indices(self.feeds[index].sources[0].latest_indices)
        self.current_batch_indices = [indices] if isinstance(indices, int) else indices or []
        if self._keeps:
            self.predictions[index].append(move_data_to_device(output, "cpu"))
            self.batch_indices[index].append(self.current_batch_indices)

    def result(self, of_all_ranks: bool) -> list[Any]:
        """The outputs of one loader, or a list of them for several."""
        if of_all_ranks:
            loaders = [self._joined(index) for index in range(len(self.feeds))]
        else:
            loaders = self.predictions
        return loaders[0] if len(loaders) == 1 else loaders

    def _joined(self, index: int) -> list[Any]:
        """The batches that one process would have returned."""
        strategy = self._run.strategy
        gathered = strategy.ranks.all_gather_object((self.predictions[index], self.batch_indices[index]))
        if strategy.ranks.is_distributed:
            shares = [gathered[rank] for rank in strategy.ranks.data_ranks]
        else:
            shares = gathered
        if len(shares) == 1:
            return shares[0][0]
        if not deals_out_samples(self.feeds[index].sources[0].loader):
            return _in_turn([outputs for outputs, _ in shares])
        rows = [
            [row for output, indices in zip(*share, strict=True) for row in _rows(output, len(indices))]
            for share in shares
        ]
        if any(rows):
            size = max(len(indices) for _, batches in shares for indices in batches)
        else:
            size = 1
        ordered = _in_turn(rows)
        return [_join(ordered[start : start + size]) for start in range(0, len(ordered), size)]


def _in_turn(shares: list[list[Any]]) -> list[Any]:
    """Undo dealing items out to the ranks."""
    return [share[turn] for turn in range(max(map(len, shares))) for share in shares if turn < len(share)]


class _Items(list[Any]):
    """A list that has one item for each sample, as opposed to one for each field."""


def _rows(output: Any, count: int) -> list[Any]:
    """A batch's output cut into one-sample batches."""
    if isinstance(output, Tensor | np.ndarray) and output.ndim and len(output) == count:
        return [output[row : row + 1] for row in range(count)]
    if output is None:
        return [None] * count
    if isinstance(output, list | tuple) and len(output) == count and not _has_batched_fields(output, count):
        return [_Items([item]) for item in output]
    if (fields := _fields(output)) is not None:
        cut = [_rows(value, count) for value in fields]
        return [_rebuilt(output, [rows[row] for rows in cut]) for row in range(count)]
    raise MisconfigurationException(
        f"To put the ranks' predictions in the data set's order, each part of what predict_step returns needs one row "
        f"for each of the batch's {count} samples, but one part is {output!r:.80}. Return one row a sample, or pass "
        "gather_predictions=False to predict."
    )


def _has_batched_fields(output: Any, count: int) -> bool:
    is_batched = [isinstance(item, Tensor | np.ndarray) and item.ndim and len(item) == count for item in output]
    return all(is_batched) or (isinstance(output, tuple) and any(is_batched))


def _join(rows: list[Any]) -> Any:
    first = rows[0]
    if isinstance(first, _Items):
        return [item for row in rows for item in row]
    if isinstance(first, Tensor | np.ndarray):
        if any(row.shape != first.shape for row in rows):  # batches that were padded to different lengths
            return [row[0] for row in rows]
        if isinstance(first, Tensor):
            return torch.cat(rows)
        return np.concatenate(rows)
    if first is None:
        return None
    return _rebuilt(first, [_join(list(parts)) for parts in zip(*(_fields(row) or () for row in rows), strict=True)])


def _fields(output: Any) -> list[Any] | None:
    if isinstance(output, Mapping):
        return list(output.values())
    if dataclasses.is_dataclass(output):
        return [getattr(output, field.name) for field in dataclasses.fields(output) if field.init]
    if isinstance(output, list | tuple):
        return list(output)
    return None


def _rebuilt(like: Any, values: list[Any]) -> Any:
    kind: Any = type(like)
    if isinstance(like, Mapping):
        named = dict(zip(like, values, strict=True))
        if dataclasses.is_dataclass(like):
            return kind(**named)
        return named
    if dataclasses.is_dataclass(like):
        names = [field.name for field in dataclasses.fields(like) if field.init]
        return kind(**dict(zip(names, values, strict=True)))
    if hasattr(like, "_fields"):
        return kind(*values)
    return kind(values)
