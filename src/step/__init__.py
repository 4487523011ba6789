"""One optimizer step, as far as the Trainer and Fabric share it: micro-batches, and the weights of their losses."""
