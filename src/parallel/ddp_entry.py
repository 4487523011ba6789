"""The module that DDP wraps, and losses that make it sync gradients without adding to them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..distributed.step_flags import FLAG_COUNT
from ..integrations.ddp import names_ignored_by_ddp, set_names_ignored_by_ddp
from ..utils.shards import SENDABLE_DTYPES
from .sparse import sparse_parameters
from .wrappers import call_or_forward


class DDPEntry(nn.Module):
    """What DDP wraps. Its `forward` calls any function, and its other attributes are the user's module's."""

    stands_for_module = True

    def __init__(self, module: nn.Module, carries_flags: bool, is_static: bool) -> None:
        super().__init__()
        self.module = module
        self.is_static = is_static
        self._watched = list(module.parameters())
        self._trainable = [parameter.requires_grad for parameter in self._watched]
        ignored = names_ignored_by_ddp(module)
        named = dict(module.named_parameters(remove_duplicate=False))
        of_user = {named.get(name) for name in ignored}
        self.sparse = dict.fromkeys(p for p in sparse_parameters(module) if p not in of_user)
        odd = [name for name, each in module.named_buffers() if each.dtype not in SENDABLE_DTYPES]
        self.odd_buffers = [name for name in odd if name not in ignored]
        ignored = (*ignored, *odd, *(name for name, parameter in named.items() if parameter in self.sparse))
        ignored = [f"module.{name}" for name in ignored]
        set_names_ignored_by_ddp(self, ignored)
        # Every loss is made to reach it, as DDP waits for a gradient even where only sparse parameters have one.
        trained = [parameter for parameter in self.sparse if parameter.requires_grad]
        self.anchor = nn.Parameter(trained[-1].new_zeros(1)) if trained else None
        dtypes = [p.dtype for p in self._watched if p.requires_grad and p.is_floating_point()]
        # Its gradient carries the step flags, at no cost in collectives when it shares a bucket's dtype.
        self.step_flags: nn.Parameter | None
        if carries_flags and dtypes:
            self.step_flags = nn.Parameter(torch.zeros(FLAG_COUNT, dtype=dtypes[-1]))
        else:
            self.step_flags = None
        self.known: list[Tensor] = [
            parameter for name, parameter in self.named_parameters() if parameter.requires_grad and name not in ignored
        ]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_or_forward(self.module, args, kwargs)

    def has_other_trainable_parameters(self) -> bool:
        return [parameter.requires_grad for parameter in self._watched] != self._trainable

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)


class WithCounts(torch.autograd.Function):
    """The loss unchanged; its backward pass also makes `counts` the gradient of `flags`."""

    @staticmethod
    def forward(context: Any, loss: Tensor, flags: Tensor, counts: list[int]) -> Tensor:
        context.counts = flags.new_tensor(counts)
        return loss.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradients[0], context.counts, None


@torch.enable_grad()
def zero_loss(parameters: list[Any], module: nn.Module) -> Tensor:
    """A loss of zero that gives these parameters of the module a gradient of zero."""
    sparse = set(sparse_parameters(module))
    nothing = [
        F.embedding(p.new_zeros(0, dtype=torch.long), p, sparse=True) if p in sparse else p.reshape(-1)[:0]
        for p in parameters
    ]
    if nothing:
        return torch.stack([part.sum().real.float() for part in nothing]).sum()
    return torch.zeros(())
