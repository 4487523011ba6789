"""The training and evaluation loops, and the optimizer step."""
