"""What the forkserver imports once, so that each rank starts in a tenth of a second."""

import contextlib
import gc
import importlib

_SHARDING = (
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "torch.distributed.checkpoint",
    "torch.distributed.optim",
)
_OF_TESTS = ("pytest", "hypothesis", "torchmetrics", "torchdata.stateful_dataloader", "s3fs")
gc.set_threshold(100_000)
for name in ("torch._dynamo", "fulmen.trainer.trainer", "fulmen.callbacks", *_SHARDING, *_OF_TESTS):
    with contextlib.suppress(ImportError):  # the GPU tests do without some
        importlib.import_module(name)
gc.freeze()
