"""`torch.inference_mode` around a sharded model.

A weight that is first gathered in that mode can never be trained, and torch cannot take views of a shard in it.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch

from ..replacing import replacing

_InferenceMode = torch._C._InferenceMode


def inference_mode_as_no_grad() -> AbstractContextManager[None]:
    """The context in which that mode only turns gradients off, which gives the same values.

    `torch.inference_mode` looks up the class of its guard each time that it is entered.
    """
    return replacing(vars(torch._C), _InferenceMode=_without_gradients)


def _without_gradients(is_on: bool) -> Any:
    if is_on:
        return torch.no_grad()
    return _InferenceMode(False)
