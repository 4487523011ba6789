"""The ranks of a run: their grid, their groups and their collectives. Nothing here knows of models."""
