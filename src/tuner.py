"""Searching for a learning rate and a batch size."""

from .trainer.compat.modules import add_deep_paths
from .trainer.tuner.learning_rate import LearningRateCurve
from .trainer.tuner.tuner import Tuner

__all__ = ["LearningRateCurve", "Tuner"]

add_deep_paths(__name__)
