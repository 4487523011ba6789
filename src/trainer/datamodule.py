"""`LightningDataModule`: the data of a task in one object."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import partial
from typing import IO, TYPE_CHECKING, Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ..data.source import length_of
from ..integrations.pytree import tree_leaves
from ..utils.random_state import isolate_rng
from ..utils.storage import Path
from .hparams import HyperparametersMixin
from .loading import classmethod_only, load_datamodule
from .module_hooks import DataHooks

if TYPE_CHECKING:
    from .trainer import Trainer

Self = TypeVar("Self", bound="LightningDataModule")


class LightningDataModule(DataHooks, HyperparametersMixin):
    """Prepares data and builds the loaders for training, validation, testing and prediction."""

    CHECKPOINT_HYPER_PARAMS_KEY = "datamodule_hyper_parameters"
    CHECKPOINT_HYPER_PARAMS_NAME = "datamodule_hparams_name"
    CHECKPOINT_HYPER_PARAMS_TYPE = "datamodule_hparams_type"

    name: str | None = None
    trainer: Trainer | None = None
    """The Trainer that uses this data, or last did."""

    @classmethod
    def from_datasets(
        cls: type[Self],
        train_dataset: Any = None,
        val_dataset: Any = None,
        test_dataset: Any = None,
        predict_dataset: Any = None,
        batch_size: int = 1,
        num_workers: int = 0,
        **datamodule_kwargs: Any,
    ) -> Self:
        """Build a data module from data sets, or lists or dicts of them. Training data is shuffled."""
        sizes = {"batch_size": batch_size, "num_workers": num_workers}
        accepted = inspect.signature(cls).parameters
        named = {name: value for name, value in sizes.items() if name in accepted}
        takes_any = any(each.kind is each.VAR_KEYWORD for each in accepted.values())
        try:
            datamodule = cls(**(sizes if takes_any else named), **datamodule_kwargs)
        except TypeError:
            if not takes_any:
                raise
            datamodule = cls(**named, **datamodule_kwargs)  # it hands its keywords on to a class that has no sizes
        for stage, data in {
            "train": train_dataset,
            "val": val_dataset,
            "test": test_dataset,
            "predict": predict_dataset,
        }.items():
            if data is not None:
                setattr(datamodule, f"{stage}_dataloader", partial(_loaders_of, data, stage == "train", **sizes))
        return datamodule

    @classmethod_only
    def load_from_checkpoint(
        cls: type[Self],
        checkpoint_path: Path | IO[bytes],
        map_location: Any = None,
        hparams_file: Path | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Build the data module from a checkpoint's hyperparameters, and load its state. `kwargs` win over them."""
        return load_datamodule(cls, checkpoint_path, map_location, hparams_file, weights_only, kwargs)

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint has to keep of this data module."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take up what `state_dict` returned."""

    def on_exception(self, exception: BaseException) -> None:
        """Called when an exception ends the run."""

    def __str__(self) -> str:
        titles = {"train": "Train", "val": "Validation", "test": "Test", "predict": "Predict"}
        return "\n".join(f"{{{title} dataloader: {self._sizes(kind)}}}" for kind, title in titles.items())

    def _sizes(self, kind: str) -> str:
        try:
            with isolate_rng():
                loaders = tree_leaves(getattr(self, f"{kind}_dataloader")())
        except Exception:  # there is no such loader, or `setup` has not built its data yet
            return "None"
        sizes = [f"size={length_of(getattr(each, 'dataset', each)) or 'NA'}" for each in loaders]
        if len(sizes) == 1:
            return sizes[0]
        return " ; ".join(f"{place}. {size}" for place, size in enumerate(sizes, 1))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "trainer": None}


def _loaders_of(data: Any, shuffle: bool, **sizes: Any) -> Any:
    if isinstance(data, Mapping):
        return {name: _loaders_of(item, shuffle, **sizes) for name, item in data.items()}
    if isinstance(data, list | tuple) and all(isinstance(item, Dataset) for item in data):
        return [_loaders_of(item, shuffle, **sizes) for item in data]
    shuffle = shuffle and not isinstance(data, IterableDataset)
    return DataLoader(data, shuffle=shuffle, pin_memory=torch.cuda.is_available(), **sizes)
