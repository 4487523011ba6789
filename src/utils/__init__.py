"""Nested data, messages, files and random state. Nothing here knows of training."""
