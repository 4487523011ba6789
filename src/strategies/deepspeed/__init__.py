"""Scripts that were written for DeepSpeed, run on Fulmen's own sharding."""

from .strategy import DeepSpeedStrategy

__all__ = ["DeepSpeedStrategy"]
