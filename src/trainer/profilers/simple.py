"""The profiler that adds up wall-clock time."""

from collections import defaultdict
from dataclasses import dataclass
from time import perf_counter

import torch

from ...errors import MisconfigurationException
from ...utils.storage import Path
from .profiler import Profiler
from .summary import format_table

_REST = "(everything else)"
_ADVICE = {
    "train_dataloader_next": "waiting for data. Raise the DataLoader's num_workers, and set persistent_workers=True.",
    "batch_to_device": "moving batches to the device. Set pin_memory=True in the DataLoader.",
    "forward": "the model. Try precision='bf16-mixed' or compile=True.",
    "optimizer_step": "the optimizer. Pass it fused=True, or raise the batch size or accumulate_grad_batches.",
    "validation_step": "validation. Lower limit_val_batches, or raise check_val_every_n_epoch or val_check_interval.",
    _REST: "evaluation data, logs and the loop itself. Raise log_every_n_steps or the batch size.",
}
_ADVICE |= dict.fromkeys(("test_step", "predict_step"), "the model. Try precision='bf16-mixed' or a larger batch size.")


@dataclass
class _Running:
    name: str
    since: float
    inner: float = 0.0


class SimpleProfiler(Profiler):
    """Shows where the time goes from the first batch on, and names the setting most likely to help.

    A part's time leaves out that of the parts inside it, so the shares add up. It waits for a GPU around each part.

    Args:
        dirpath: The folder of the report's file. By default `trainer.log_dir`.
        filename: With this, the report goes to a file instead of the screen.
        extended: Whether to show the number of calls and each part's share.

    Attributes:
        recorded_durations: For each part, the seconds of each call, inner parts included.
    """

    def __init__(self, dirpath: Path | None = None, filename: str | None = None, extended: bool = True) -> None:
        super().__init__(dirpath, filename)
        self.extended = extended
        self._reset()

    def _reset(self) -> None:
        self.recorded_durations: dict[str, list[float]] = defaultdict(list)
        self._own_seconds: dict[str, float] = defaultdict(float)
        self._running: list[_Running] = []
        self._first: float | None = None
        self._last = 0.0
        self._is_setting_up = True

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        super().setup(stage, local_rank, log_dir)
        self._reset()

    def _now(self) -> float:
        if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()  # or else a kernel's time would go to whoever waits next
        self._last = perf_counter()
        return self._last

    def start(self, action_name: str) -> None:
        if self._is_setting_up and action_name in _ADVICE and not self._running:
            self._reset()  # set-up happens once, and would drown what the steps of a short run take
            self._is_setting_up = False
        self._running.append(_Running(action_name, self._now()))
        self._first = self._last if self._first is None else self._first

    def stop(self, action_name: str) -> None:
        index = next((i for i in reversed(range(len(self._running))) if self._running[i].name == action_name), None)
        if index is None:
            raise MisconfigurationException(f"The profiler was told to stop {action_name!r}, which has not started.")
        part = self._running.pop(index)
        seconds = self._now() - part.since
        self.recorded_durations[action_name].append(seconds)
        self._own_seconds[action_name] += seconds - part.inner
        if index:
            self._running[index - 1].inner += seconds

    def summary(self) -> str:
        if self._first is None or not self._own_seconds:
            return ""
        total = self._last - self._first
        own = self._own_seconds | {_REST: max(total - sum(self._own_seconds.values()), 0.0)}
        names = sorted(own, key=own.__getitem__, reverse=True)
        calls = [len(self.recorded_durations.get(name, ())) for name in names]
        columns = [
            ("Part", names),
            ("Total (s)", [f"{own[name]:.4f}" for name in names]),
            ("Mean (ms)", [f"{own[name] / n * 1e3:.3f}" if n else "" for name, n in zip(names, calls, strict=True)]),
        ]
        if self.extended:
            columns += [("Calls", [str(n or "") for n in calls]), ("Share", [f"{own[n] / total:.1%}" for n in names])]
        return f"Where the {total:.3f} s of {self._stage or 'the run'} went:\n" + format_table(
            columns, [_advice(own, total)]
        )


def _advice(own: dict[str, float], total: float) -> str:
    own = dict(own)
    own["forward"] = own.get("forward", 0.0) + own.pop("backward", 0.0)
    name = max(own, key=own.__getitem__)
    if name in _ADVICE:
        advice = _ADVICE[name]
    elif "Checkpoint" in name:
        advice = "saving checkpoints. Raise every_n_epochs or every_n_train_steps, or use plugins=AsyncCheckpointIO()."
    else:
        advice = f"{name}. Do its work less often, or look inside it with profiler='advanced'."
    return f"The largest share, {own[name] / total:.0%}, goes to {advice}"
