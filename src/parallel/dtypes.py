"""The dtypes in which sharded weights are stored and gathered, and their gradients reduced."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ..errors import MisconfigurationException
from ..integrations.fsdp.fsdp1 import full_precision_classes
from ..integrations.modules import AnyBatchNorm
from ..plugins.precision import MixedPrecision, Precision


@dataclass(frozen=True)
class Dtypes:
    """The dtypes of gathered parameters, reduced gradients, buffers, outputs and shards. `None` leaves one as it is."""

    parameters: torch.dtype | None = None
    reduction: torch.dtype | None = None
    buffers: torch.dtype | None = None
    outputs: torch.dtype | None = None
    casts_unit_inputs: bool = False
    casts_batch: bool = False
    exempt_classes: tuple[type, ...] = (AnyBatchNorm,)
    shards: torch.dtype | None = None

    @classmethod
    def under(cls, precision: Precision, config: Any) -> "Dtypes":
        """Those for a precision and for a strategy's `mixed_precision`, which may be `None`."""
        dtype = getattr(precision, "dtype", None)
        is_mixed = precision.precision.endswith("-mixed")
        if config is not None:
            dtypes = cls.of(config)
        elif is_mixed and hasattr(precision, "mixed_precision_config"):
            dtypes = replace(cls.of(precision.mixed_precision_config), buffers=None)
        elif isinstance(precision, MixedPrecision):
            dtypes = cls(parameters=dtype, reduction=torch.float32)
        else:
            dtypes = cls()
        if is_mixed:  # under autocast, targets need not be rounded
            return replace(dtypes, casts_batch=False)
        if dtype == torch.float32:
            return dtypes
        return replace(dtypes, shards=dtype)

    @classmethod
    def of(cls, config: Any) -> "Dtypes":
        """Translate FSDP1's `MixedPrecision` or FSDP2's `MixedPrecisionPolicy`."""
        if not hasattr(config, "param_dtype"):
            raise MisconfigurationException(
                f"mixed_precision={config!r} is not valid. Give a MixedPrecision or a MixedPrecisionPolicy of "
                "torch.distributed.fsdp, or use the Trainer's precision flag."
            )
        if getattr(config, "keep_low_precision_grads", False):
            raise MisconfigurationException(
                "keep_low_precision_grads=True has no counterpart in FSDP2, where a gradient has its shard's dtype. "
                "Remove it, or use precision='bf16-true'."
            )
        return cls(
            config.param_dtype,
            config.reduce_dtype,
            getattr(config, "buffer_dtype", None),
            getattr(config, "output_dtype", None),
            config.cast_forward_inputs,
            getattr(config, "cast_root_forward_inputs", config.cast_forward_inputs),
            full_precision_classes(config, default=cls.exempt_classes),
        )


def check_same_dtypes(earlier: Dtypes, wanted: Dtypes) -> None:
    """Raise unless a module that an earlier run has left sharded computes as this run would have it."""
    if earlier != wanted:
        raise MisconfigurationException(
            "The module is still sharded from an earlier run, which computed in "
            f"{earlier.parameters or earlier.shards or torch.float32}, and this run's precision or mixed_precision is "
            "another. Use those of that run, or build the module anew and load a checkpoint."
        )
