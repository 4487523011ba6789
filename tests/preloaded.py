"""What the forkserver imports once, so that each rank starts in a tenth of a second."""

import gc
import importlib

_SHARDING = ("torch.distributed.fsdp", "torch.distributed.tensor.parallel", "torch.distributed.checkpoint")
for name in ("torch._dynamo", "fulmen.trainer.trainer", "fulmen.callbacks", "pytest", "hypothesis", *_SHARDING):
    importlib.import_module(name)
gc.freeze()
