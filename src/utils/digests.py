"""Telling whether tensors and batches are equal without holding both.

Checkpoints hold the results of `tensor_checksum` and `batch_checksum`, so those must not change.
"""

import hashlib
import zlib
from typing import Any

import torch
from torch import Tensor

from .nesting import map_nested


def tensor_checksum(tensor: Tensor) -> int:
    """Of a dense tensor's values. It is quick, and finds a difference that nobody has chosen."""
    return zlib.crc32(_bytes_of(tensor))


def batch_checksum(batch: Any) -> int:
    """Of the dense tensors in nested containers."""
    checksums = []

    def add(tensor: Tensor) -> None:
        if tensor.layout == torch.strided and not tensor.is_nested:
            checksums.append(tensor_checksum(tensor))

    map_nested(batch, Tensor, add)
    return zlib.crc32(repr(checksums).encode())


def tensor_digest(value: Any) -> str | None:
    """A text that may stand for a plain, dense tensor, as no other has it. Anything else gives `None`."""
    if type(value) is not Tensor or value.layout != torch.strided or value.is_quantized or value.is_meta:
        return None
    return f"{value.dtype} {tuple(value.shape)} {hashlib.sha256(_bytes_of(value)).hexdigest()}"


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.detach().cpu().resolve_conj().flatten().contiguous().view(torch.uint8).numpy()
