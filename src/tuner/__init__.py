"""Searching for a learning rate and a batch size."""

from ..compat.modules import add_deep_paths
from .learning_rate import LearningRateCurve
from .tuner import Tuner

__all__ = ["LearningRateCurve", "Tuner"]

add_deep_paths(__name__)
