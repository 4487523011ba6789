"""Classes that stored files name by a path that is gone. Fulmen applies this table when it reads such a file.

A class that moves needs a row if it can stand in a saved config, a checkpoint, or a pickled module, callback or logger.
"""

import pickle
import re
from typing import Any

MOVED_CLASSES = {
    "fulmen.plugins.checkpoint_io.AsyncCheckpointIO": "fulmen.plugins.AsyncCheckpointIO",
    "fulmen.plugins.checkpoint_io.TorchCheckpointIO": "fulmen.plugins.TorchCheckpointIO",
    "fulmen.plugins.fsdp_precision.FSDPPrecision": "fulmen.plugins.FSDPPrecision",
    "fulmen.plugins.fsdp_precision.ShardedScaler": "fulmen.plugins.ShardedScaler",
    "fulmen.strategies.weights.plan.Planned": "fulmen.weights.plan.Planned",
    "fulmen.trainer.cli.parser.ReduceLROnPlateau": "fulmen.cli.ReduceLROnPlateau",
    "fulmen.trainer.compat.extras.GradClipAlgorithmType": "fulmen.compat.extras.GradClipAlgorithmType",
    "fulmen.trainer.data.combined.CombinedLoader": "fulmen.utilities.CombinedLoader",
    "fulmen.trainer.loggers.comet.CometLogger": "fulmen.loggers.CometLogger",
    "fulmen.trainer.loggers.csv.CSVLogger": "fulmen.loggers.CSVLogger",
    "fulmen.trainer.loggers.logger.DummyLogger": "fulmen.loggers.DummyLogger",
    "fulmen.trainer.loggers.mlflow.MLFlowLogger": "fulmen.loggers.MLFlowLogger",
    "fulmen.trainer.loggers.tensorboard.TensorBoardLogger": "fulmen.loggers.TensorBoardLogger",
    "fulmen.trainer.loggers.uploads.CheckpointUploads": "fulmen.loggers.uploads.CheckpointUploads",
    "fulmen.trainer.loggers.wandb.WandbLogger": "fulmen.loggers.WandbLogger",
    "fulmen.trainer.states.RunningStage": "fulmen.trainer.state.states.RunningStage",
    "fulmen.trainer.states.TrainerFn": "fulmen.trainer.state.states.TrainerFn",
    "fulmen.trainer.states.TrainerStatus": "fulmen.trainer.state.states.TrainerStatus",
    "fulmen.trainer.throughput.Throughput": "fulmen.utilities.Throughput",
    "fulmen.trainer.tuner.batch_size.BatchSizeFinder": "fulmen.callbacks.BatchSizeFinder",
    "fulmen.trainer.tuner.learning_rate.LearningRateCurve": "fulmen.tuner.LearningRateCurve",
    "fulmen.trainer.tuner.learning_rate.LearningRateFinder": "fulmen.callbacks.LearningRateFinder",
}

_FULMEN_PATH = re.compile(r"(?<![\w.])fulmen(?:\.\w+)+")


class Unpickler(pickle.Unpickler):
    """As pickle's, but it also finds the classes of Fulmen that have moved since the file was written."""

    def find_class(self, module: str, name: str) -> Any:
        path = MOVED_CLASSES.get(f"{module}.{name}")
        if path is not None:
            module, _, name = path.rpartition(".")
        return super().find_class(module, name)


def migrate_text(text: str) -> str:
    """A config's text, with the present path of each class that has moved."""
    return _FULMEN_PATH.sub(lambda match: MOVED_CLASSES.get(match[0], match[0]), text)


def migrate_config(config: Any) -> Any:
    """A copy of nested dicts and lists, with the present path in each `class_path`."""
    if type(config) is list:
        return [migrate_config(value) for value in config]
    if type(config) is not dict:
        return config
    migrated = {name: migrate_config(value) for name, value in config.items()}
    if isinstance(migrated.get("class_path"), str):
        migrated["class_path"] = migrate_text(migrated["class_path"])
    return migrated
