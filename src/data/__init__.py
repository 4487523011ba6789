"""From the loaders that users give to batches whose position can be saved."""
