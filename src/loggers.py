"""Loggers: where logged values go."""

from .trainer.compat.modules import add_deep_paths
from .trainer.loggers.comet import CometLogger
from .trainer.loggers.csv import CSVLogger
from .trainer.loggers.logger import DummyLogger, Logger, rank_zero_experiment
from .trainer.loggers.mlflow import MLFlowLogger
from .trainer.loggers.tensorboard import TensorBoardLogger
from .trainer.loggers.wandb import WandbLogger

__all__ = [
    "CSVLogger",
    "CometLogger",
    "DummyLogger",
    "Logger",
    "MLFlowLogger",
    "TensorBoardLogger",
    "WandbLogger",
    "rank_zero_experiment",
]

add_deep_paths(__name__)
