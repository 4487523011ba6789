"""Precision for models whose parameters are sharded over ranks."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler

from ...integrations.grad_scaler import ShardedScaler
from ...utils.messages import unknown_choice
from .precision import ScaledPrecision, cast_floats, default_dtype

DTYPES = {
    "32-true": torch.float32,
    "16-true": torch.float16,
    "bf16-true": torch.bfloat16,
    "16-mixed": torch.float16,
    "bf16-mixed": torch.bfloat16,
}


class FSDPPrecision(ScaledPrecision):
    """The precision of `FSDPStrategy`, which chooses it by itself.

    Under a `"-mixed"` precision parameters are gathered in the half type, while the shards, the optimizer and the
    reduction of gradients stay in float32. Buffers and batches keep their dtypes, as under any other strategy.

    Args:
        precision: `"32-true"`, `"16-true"`, `"bf16-true"`, `"16-mixed"` or `"bf16-mixed"`.
        scaler: For `"16-mixed"`, a `ShardedScaler` or torch's `ShardedGradScaler`; by default a new one.
        device: The kind of device. The default is CUDA if there is one, and else the CPU.
    """

    def __init__(self, precision: str, scaler: GradScaler | None = None, device: str | None = None) -> None:
        if precision not in DTYPES:
            raise unknown_choice("FSDPPrecision: precision", precision, DTYPES)
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu")).type
        self.dtype = DTYPES[precision]
        self._is_mixed = precision.endswith("-mixed")
        self._is_half = precision != "32-true"
        super().__init__(precision, scaler or (ShardedScaler(self.device) if precision == "16-mixed" else None))

    @property
    def mixed_precision_config(self) -> Any:
        """The dtypes of gathered parameters, of gradient reduction and of buffers, as FSDP1's `MixedPrecision`."""
        from torch.distributed.fsdp import MixedPrecision

        reduce_dtype = torch.float32 if self._is_mixed else self.dtype
        return MixedPrecision(param_dtype=self.dtype, reduce_dtype=reduce_dtype, buffer_dtype=self.dtype)

    def convert_module(self, module: nn.Module) -> nn.Module:
        if self._is_mixed or not self._is_half:
            return module
        if self.dtype == torch.float16:
            return module.half()
        return module.bfloat16()

    def convert_input(self, data: Any) -> Any:
        if self._is_half:
            return cast_floats(data, self.dtype)
        return data

    def convert_batch(self, batch: Any) -> Any:
        is_stock = type(self).convert_input is FSDPPrecision.convert_input
        return batch if self._is_mixed and is_stock else self.convert_input(batch)  # targets must not be rounded

    def convert_output(self, data: Any) -> Any:
        if self._is_half:
            return cast_floats(data, torch.get_default_dtype())
        return data

    def tensor_init_context(self) -> AbstractContextManager[Any]:
        return default_dtype(torch.float32 if self._is_mixed else self.dtype)

    def forward_context(self) -> AbstractContextManager[Any]:
        if self._is_mixed:
            return torch.autocast(self.device, self.dtype, cache_enabled=False)
        if self._is_half:
            return default_dtype(self.dtype)
        return nullcontext()
