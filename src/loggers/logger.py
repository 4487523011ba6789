"""The base class of loggers."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Callable, Mapping
from typing import Any

from ..utils.messages import process_rank


class Logger(ABC):
    """Where logged values go. A subclass needs `name`, `version`, `log_metrics` and `log_hyperparams`."""

    @property
    @abstractmethod
    def name(self) -> str | None:
        """The experiment's name."""

    @property
    @abstractmethod
    def version(self) -> int | str | None:
        """Which run of the experiment this is."""

    @abstractmethod
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Record one row of values."""

    @abstractmethod
    def log_hyperparams(self, params: dict[str, Any] | Namespace, *args: Any, **kwargs: Any) -> None:
        """Record the run's settings."""

    @property
    def save_dir(self) -> str | None:
        """The folder of all experiments, if this logger writes files."""
        return None

    @property
    def root_dir(self) -> str | None:
        """The folder of this experiment's runs, if there is one."""
        return None

    @property
    def log_dir(self) -> str | None:
        """The folder of this run, if there is one."""
        return None

    @property
    def group_separator(self) -> str:
        """What joins a group's name to a metric's."""
        return "/"

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Record the model's graph, if this logger can."""

    def save(self) -> None:
        """Write out what has been logged."""

    def after_row(self) -> None:
        """Called after each of the Trainer's rows."""
        self.save()

    def finalize(self, status: str) -> None:
        """Called at the end of each run, with `"success"` or `"failed"`. The logger may be used again afterwards."""
        self.save()

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        """Called when `ModelCheckpoint` has written a file."""

    def bookmark(self) -> Any:
        """Make the rows so far durable, and return plain data that says where they end. Checkpoints keep it."""
        return None

    def rewind(self, bookmark: Any, also_elsewhere: bool = False) -> None:
        """Drop the rows written after `bookmark`, because a resumed run is about to write them again.

        Args:
            bookmark: What `bookmark` returned. It may be None, or come from another kind of logger.
            also_elsewhere: Whether to do so even if those rows are in another folder than this logger's.
        """


class DummyExperiment:
    """Stands in for a logger's client where nothing is to be written. Any call, item or attribute does nothing."""

    def __getattr__(self, name: str) -> DummyExperiment:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getitem__(self, key: object) -> DummyExperiment:
        return self

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def __iter__(self) -> Any:
        return iter(())


def rank_zero_experiment(fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Decorate a logger's `experiment`, so that ranks other than zero get a stand-in that does nothing."""

    @functools.wraps(fn)
    def experiment(self: Any) -> Any:
        return DummyExperiment() if process_rank() else fn(self)

    return experiment


class DummyLogger(Logger):
    """Takes any call and records nothing. It replaces the loggers during trial runs."""

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def experiment(self) -> DummyExperiment:
        """A client that does nothing."""
        return DummyExperiment()

    def log_metrics(self, *args: Any, **kwargs: Any) -> None:
        pass

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> DummyExperiment:
        if name.startswith("_"):
            raise AttributeError(name)
        return DummyExperiment()
