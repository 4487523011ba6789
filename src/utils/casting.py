"""Converting weights to a dtype that may not have the range for them."""

import torch
from torch import Tensor


def overflows(values: Tensor, dtype: torch.dtype) -> bool:
    """Whether a finite value would become infinite in `dtype`, or be cut to its largest number."""
    if not (values.is_floating_point() and dtype.is_floating_point and values.numel()):
        return False
    limits = torch.finfo(dtype)
    if limits.max > 1e38 or limits.max >= torch.finfo(values.dtype).max:
        return False
    largest = values.float().nan_to_num(0, 0, 0).abs_().max()
    return bool(largest >= limits.max * (1 + limits.eps / 4))  # below that, it is rounded down
