"""Serving Lightning's import paths from Fulmen. Nothing in the core imports this."""
