"""The callbacks that come with Fulmen."""
