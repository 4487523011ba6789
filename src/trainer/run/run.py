"""What the loops work with, in place of the Trainer."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch.optim import Optimizer

from ...data.feed import Feed
from ...strategies import DeepSpeedStrategy, Strategy
from ..metrics import Metrics
from ..metrics.statistics import Statistics
from ..module import LightningModule
from ..optimizers import LRSchedulerConfig, read_optimizers
from ..state.identity import Identity
from ..state.progress import Progress
from ..state.settings import Settings
from .agreement import Agreement
from .hooks import Hook, Hooks, is_overridden
from .signals import Signals
from .split import DataSplit


class Run:
    """The hooks, metrics, progress, data and ranks' agreement of a Trainer's running or latest call.

    Attributes:
        datamodule: The data module that this call was given.
        ckpt_path: The checkpoint that it has loaded.
        identity: Which run the latest `fit` is.
        weights_only: Its argument of that name.
        statistics: Those of the latest `fit`, once it has begun to train.
        build_optimizers: Set after a spawned run: the parent builds its optimizers only if someone asks for them.
    """

    statistics: Statistics | None = None
    datamodule: Any = None
    ckpt_path: str | None = None
    identity = Identity()
    weights_only: bool | None = None
    build_optimizers: Callable[[], None] | None = None

    def __init__(self, settings: Settings, signals: Signals | None = None) -> None:
        self.settings = settings
        self.progress = Progress()
        self.signals = signals or Signals()
        self.metrics = Metrics(settings, self.progress)
        self.agreement = Agreement(settings, self.metrics, self.signals)
        self.data = {kind: DataSplit(self, kind) for kind in ("train", "val", "test", "predict")}

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("hooks", "build_optimizers", "statistics")
        }

    def begin(self) -> None:
        """Forget what belonged to the call before. Progress stays, so that a further `fit` goes on."""
        self.metrics.reset()
        self.signals.received = None
        self.agreement = Agreement(self.settings, self.metrics, self.signals)
        self.forget_hooks()

    def for_trial(self) -> Run:
        """A run on the same data with counters and metrics of its own."""
        trial = Run(self.settings, self.signals)
        trial.datamodule = self.datamodule
        trial.ckpt_path = self.ckpt_path
        for kind, split in self.data.items():
            trial.data[kind].attach(split.given)
        return trial

    @property
    def strategy(self) -> Strategy:
        return self.settings.strategy

    @property
    def module(self) -> LightningModule:
        module: LightningModule = self.settings.strategy.placed.module
        return module

    @cached_property
    def hooks(self) -> Hooks:
        return Hooks(self.settings, self.metrics)

    def hook(self, name: str, owner: object) -> Hook:
        """The hook of one object, such as the data module."""
        return Hook(name, self.metrics, {"owner": getattr(owner, name)})

    def forget_hooks(self) -> None:
        """Have the hooks looked up again, as the callbacks may have changed."""
        vars(self).pop("hooks", None)

    @property
    def train_feed(self) -> Feed:
        """The training batches, once they are loaded."""
        feeds = self.data["train"].feeds
        assert feeds is not None
        return feeds[0]

    @property
    def validates(self) -> bool:
        """Whether `fit` validates."""
        has_step = is_overridden("validation_step", self.module, LightningModule)
        return has_step and self.settings.limit_val_batches > 0 and self.data["val"].is_defined()

    @property
    def optimizers(self) -> list[Optimizer]:
        if self.build_optimizers is not None:
            self.build_optimizers()
        return self.strategy.optimizers

    @property
    def scheduler_configs(self) -> list[LRSchedulerConfig]:
        if self.build_optimizers is not None:
            self.build_optimizers()
        return self.strategy.lr_scheduler_configs

    def configure_optimizers(self) -> None:
        """Call the module's method of this name, and keep what it returns."""
        hooks = self.hooks
        strategy = self.strategy
        self.build_optimizers = None
        if isinstance(strategy, DeepSpeedStrategy):
            configured = strategy.optimizers_from(hooks.configure_optimizers)
        else:
            configured = hooks.configure_optimizers()
        strategy.optimizers, strategy.lr_scheduler_configs = read_optimizers(
            configured, self.module.automatic_optimization, bool(hooks.lr_scheduler_step)
        )
