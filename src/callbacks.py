"""Callbacks: code that runs at set points of the loops."""

from .compat.modules import add_deep_paths
from .trainer.callbacks.callback import Callback, Checkpoint
from .trainer.callbacks.device_stats_monitor import DeviceStatsMonitor
from .trainer.callbacks.early_stopping import EarlyStopping
from .trainer.callbacks.finetuning import BackboneFinetuning, BaseFinetuning
from .trainer.callbacks.gradient_accumulation_scheduler import GradientAccumulationScheduler
from .trainer.callbacks.lambda_function import LambdaCallback
from .trainer.callbacks.lr_monitor import LearningRateMonitor
from .trainer.callbacks.model_checkpoint import ModelCheckpoint
from .trainer.callbacks.model_summary import ModelSummary
from .trainer.callbacks.on_exception_checkpoint import OnExceptionCheckpoint
from .trainer.callbacks.prediction_writer import BasePredictionWriter
from .trainer.callbacks.progress_bar import ProgressBar
from .trainer.callbacks.rich_model_summary import RichModelSummary
from .trainer.callbacks.rich_progress_bar import RichProgressBar, RichProgressBarTheme
from .trainer.callbacks.spike import SpikeDetection, TrainingSpikeException
from .trainer.callbacks.stochastic_weight_avg import StochasticWeightAveraging
from .trainer.callbacks.throughput_monitor import ThroughputMonitor
from .trainer.callbacks.timer import Timer
from .trainer.callbacks.tqdm_progress_bar import TQDMProgressBar
from .trainer.callbacks.weight_averaging import EMAWeightAveraging, WeightAveraging
from .tuner.batch_size import BatchSizeFinder
from .tuner.learning_rate import LearningRateFinder

__all__ = [
    "BackboneFinetuning",
    "BaseFinetuning",
    "BasePredictionWriter",
    "BatchSizeFinder",
    "Callback",
    "Checkpoint",
    "DeviceStatsMonitor",
    "EMAWeightAveraging",
    "EarlyStopping",
    "GradientAccumulationScheduler",
    "LambdaCallback",
    "LearningRateFinder",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "ModelSummary",
    "OnExceptionCheckpoint",
    "ProgressBar",
    "RichModelSummary",
    "RichProgressBar",
    "RichProgressBarTheme",
    "SpikeDetection",
    "StochasticWeightAveraging",
    "TQDMProgressBar",
    "ThroughputMonitor",
    "Timer",
    "TrainingSpikeException",
    "WeightAveraging",
]

add_deep_paths(__name__)
