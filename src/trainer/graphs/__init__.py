"""`Trainer(cuda_graph=...)`: finding out whether a training step can be replayed, and replaying it."""
