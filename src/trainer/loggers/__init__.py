"""The loggers that come with Fulmen."""
