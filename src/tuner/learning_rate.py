"""The learning-rate range test."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..errors import MisconfigurationException
from ..trainer.callbacks.callback import Callback
from ..utils.messages import import_extra, rank_zero_info, rank_zero_warn, unknown_choice
from .trial import holders_of, new_optimizers, set_setting, trial

if TYPE_CHECKING:
    from ..trainer.module import LightningModule
    from ..trainer.trainer import Trainer

_SMOOTHING = 0.98


class LearningRateCurve:
    """What a search found.

    Attributes:
        results: Each step's `"lr"`, and its smoothed `"loss"`.
    """

    def __init__(self, mode: str, results: dict[str, list[float]]) -> None:
        self.mode = mode
        self.results = results

    def suggestion(self, skip_begin: int = 10, skip_end: int = 1) -> float | None:
        """The rate at which the loss falls most steeply, without the first and last steps. None if too few remain."""
        points = list(zip(self.results["lr"], self.results["loss"], strict=True))
        points = [point for point in points[skip_begin : len(points) - skip_end] if math.isfinite(point[1])]
        if len(points) < 2:
            return None
        rates, losses = np.array(points).T
        return float(rates[np.gradient(losses, rates).argmin()])

    def plot(self, suggest: bool = False, show: bool = False, ax: Any = None) -> Any:
        """Draw the loss over the rate, in `ax` if given, and return the figure. `suggest` marks the suggestion."""
        pyplot = import_extra("matplotlib.pyplot", "plot")
        ax = pyplot.subplots()[1] if ax is None else ax
        ax.plot(self.results["lr"], self.results["loss"])
        ax.set(xscale="log" if self.mode == "exponential" else "linear", xlabel="Learning rate", ylabel="Loss")
        if suggest and (rate := self.suggestion()) is not None:
            ax.plot(rate, self.results["loss"][self.results["lr"].index(rate)], "o", label=f"Suggested: {rate:.2g}")
            ax.legend()
        if show:
            pyplot.show()
        return ax.figure


class _Sweep(Callback):
    """Sets each step's rate, notes its loss, and stops when that diverges."""

    def __init__(self, rates: list[float], threshold: float | None) -> None:
        self.rates = rates
        self.threshold = threshold
        self.losses: list[float] = []
        self._of_window = self._average = 0.0

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        for group in trainer.optimizers[0].param_groups:
            group["lr"] = self.rates[len(self.losses)]

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if "loss" not in outputs and not pl_module.automatic_optimization:
            raise MisconfigurationException(
                "The search for a learning rate needs the loss. Return it from training_step."
            )
        self._of_window += 0.0 if outputs.get("loss") is None else float(outputs["loss"])
        if trainer.fit_loop.progress.window_batches:
            return
        loss = float(trainer.strategy.reduce(torch.tensor(self._of_window, device=pl_module.device)))
        self._average = _SMOOTHING * self._average + (1 - _SMOOTHING) * loss
        self._of_window = 0.0
        # The correction counts one step too many, which makes the curve and its suggestion Lightning's.
        smoothed = self._average / (1 - _SMOOTHING ** (len(self.losses) + 2))
        if self.threshold is not None and self.losses:
            best = min(self.losses)
            trainer.should_stop |= not smoothed <= best + (self.threshold - 1) * abs(best)
        self.losses.append(smoothed)


class LearningRateFinder(Callback):
    """Before training, tries rising learning rates for a step each. A resumed run keeps the rate that was found.

    Args:
        min_lr: The first rate.
        max_lr: The last rate.
        num_training_steps: How many rates are tried.
        mode: Whether they rise `"exponential"` or `"linear"`.
        early_stop_threshold: Stop when the loss is this many times its best, or never with None.
        update_attr: Whether to set the suggested rate on the module, and train with it.
        attr_name: The attribute or hyperparameter that holds the rate. By default `lr` or `learning_rate`.

    Attributes:
        optimal_lr: The `LearningRateCurve` of the latest search.
    """

    SUPPORTED_MODES = ("linear", "exponential")

    def __init__(
        self,
        min_lr: float = 1e-8,
        max_lr: float = 1,
        num_training_steps: int = 100,
        mode: str = "exponential",
        early_stop_threshold: float | None = 4.0,
        update_attr: bool = True,
        attr_name: str = "",
    ) -> None:
        if mode.lower() not in self.SUPPORTED_MODES:
            raise unknown_choice("mode", mode, self.SUPPORTED_MODES)
        if not (0 < min_lr < max_lr and num_training_steps > 0):
            raise MisconfigurationException(
                f"The search needs 0 < min_lr < max_lr and at least one step, but got min_lr={min_lr}, max_lr={max_lr} "
                f"and {num_training_steps} steps."
            )
        self._min_lr = min_lr
        self._max_lr = max_lr
        self._num_training_steps = num_training_steps
        self._mode = mode.lower()
        self._early_stop_threshold = early_stop_threshold
        self._update_attr = update_attr
        self._attr_name = attr_name
        self.optimal_lr: LearningRateCurve | None = None

    def state_dict(self) -> dict[str, Any]:
        if self.optimal_lr:
            return dict(self.optimal_lr.results)
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimal_lr = LearningRateCurve(self._mode, state_dict)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path is None:
            self.lr_find(trainer, pl_module)
        else:
            self._apply(pl_module)

    def lr_find(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Search now. A subclass may call this from `on_train_epoch_start` too."""
        if trainer.fast_dev_run:
            rank_zero_warn("There is no search for a learning rate under fast_dev_run.")
            return
        if len(trainer.optimizers) != 1:
            raise MisconfigurationException(
                f"The search for a learning rate is for one optimizer, but there are {len(trainer.optimizers)}."
            )
        if self._update_attr:
            self._attribute(pl_module)
        sweep = _Sweep(self._rates(), self._early_stop_threshold)
        with trial(trainer, [sweep], self._num_training_steps, ["train", "val"]):
            trainer.fit_loop.run()
        self.load_state_dict({"lr": sweep.rates[: len(sweep.losses)], "loss": sweep.losses})
        if (rate := self._apply(pl_module)) is not None:
            rank_zero_info(f"The learning rate is set to {rate:.3g}.")
            _train_at(trainer, rate)
        elif self._update_attr:
            rank_zero_warn(
                f"The search ended after {len(sweep.losses)} steps, too few for a suggestion, so the learning rate "
                "stays. Try more steps, or a lower min_lr."
            )

    def _rates(self) -> list[float]:
        low = self._min_lr
        high = self._max_lr
        count = self._num_training_steps
        shares = [0.0, *(step / count for step in range(2, count + 1))]
        return [low + (high - low) * x if self._mode == "linear" else low * (high / low) ** x for x in shares]

    def _attribute(self, module: LightningModule) -> str:
        names = [self._attr_name] if self._attr_name else ["lr", "learning_rate"]
        for name in names:
            if holders_of(module, name):
                return name
        raise _NoSuchSetting(
            f"{type(module).__name__} has no attribute or hyperparameter {' or '.join(names)} for the rate that is "
            "found. Add one and use it in configure_optimizers, name it with attr_name, or pass update_attr=False."
        )

    def _apply(self, module: LightningModule) -> float | None:
        rate = self.optimal_lr.suggestion() if self.optimal_lr and self._update_attr else None
        if rate is not None:
            set_setting(module, self._attribute(module), rate)
        return rate


class _NoSuchSetting(MisconfigurationException, AttributeError):
    """Also an `AttributeError`, as reading the attribute would raise."""


def _train_at(trainer: Trainer, rate: float) -> None:
    if not trainer.global_step:
        new_optimizers(trainer)
        return
    groups = trainer.optimizers[0].param_groups
    first = groups[0]["lr"]
    for group in groups:
        group["lr"] = rate * group["lr"] / first if first else rate
