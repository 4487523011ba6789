"""Loggers: where logged values go."""

from .comet import CometLogger
from .csv_logs import CSVLogger
from .logger import DummyLogger, Logger, rank_zero_experiment
from .mlflow import MLFlowLogger
from .tensorboard import TensorBoardLogger
from .wandb import WandbLogger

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
