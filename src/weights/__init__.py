"""Pretrained weights in and out of a module, however a strategy has placed it."""
