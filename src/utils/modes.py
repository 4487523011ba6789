"""Putting a module's training modes back, and running it only to look at it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ..integrations.modules import buffer_dict
from .random_state import isolate_rng


@contextmanager
def restoring_modes(module: nn.Module) -> Iterator[None]:
    """After the block, give each submodule the training mode that it had before."""
    modes = [(submodule, submodule.training) for submodule in module.modules()]
    try:
        yield
    finally:
        for submodule, training in modes:
            submodule.training = training


@contextmanager
def undisturbed(module: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients or compilation. Modes, buffers and random state are put back afterwards."""
    buffers = [
        (owner, name, buffer, buffer.clone())
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    with isolate_rng(), restoring_modes(module), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        module.eval()
        try:
            yield
        finally:
            for owner, name, buffer, saved in buffers:
                if buffer.shape == saved.shape and buffer.is_contiguous():
                    buffer.data.copy_(saved)
                else:
                    buffer.data = saved
                buffer_dict(owner)[name] = buffer
