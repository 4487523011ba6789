"""Dividing the work on one batch between ranks: tensor, context and pipeline parallelism."""
