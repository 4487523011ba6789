"""What `self.log` collects, and its reduction over ranks."""

from .metrics import Metrics, to_floats

__all__ = ["Metrics", "to_floats"]
