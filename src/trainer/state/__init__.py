"""Plain state: the settings, the stage, and how far training has come."""
