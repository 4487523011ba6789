"""Version numbers."""

__version__ = "0.1.0"

LIGHTNING_API_VERSION = "2.6.6"
"""The Lightning release whose API and checkpoint keys Fulmen follows."""
