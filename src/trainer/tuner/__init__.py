"""Searching for a learning rate and a batch size."""
