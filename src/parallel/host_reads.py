"""What `fused_loss` and `skip_padding` read from a device. They wait for it once in a call of the module, at most."""

import torch
from torch import Tensor

from ..integrations.tensors import write_count
from ..utils.nesting import tensors_by_place


class HostReads:
    """Those of one call. A tensor on the CPU can always be read.

    Args:
        batch: The call's arguments. The masks and labels among them come along with the first read.
        may_wait: Whether even one wait is allowed.
    """

    def __init__(self, batch: object, may_wait: bool) -> None:
        self._batch = batch
        self._may_wait = may_wait
        self._copies: dict[int, tuple[Tensor, int, Tensor]] = {}

    def take_wait(self, tensor: Tensor) -> bool:
        """Whether the caller may read the tensor. If that takes a wait, no other is left."""
        if tensor.is_cpu:
            return True
        may_wait = self._may_wait
        self._may_wait = False
        return may_wait

    def read(self, tensors: list[Tensor]) -> list[Tensor] | None:
        """Tensors of integers or truth values on the host, or `None` if that would take a second wait."""
        missing = [each for each in tensors if self._known(each) is None]
        if missing and not self.take_wait(missing[0]):
            return None
        if missing:
            device = missing[0].device
            for _, each in tensors_by_place(self._batch):
                if each.device == device and each.ndim == 2 and not each.is_floating_point():
                    missing.append(each)
            joined = torch.cat([each.flatten().long() for each in missing]).cpu()
            for each, values in zip(missing, joined.split([each.numel() for each in missing]), strict=True):
                self._copies[id(each)] = each, _version(each), values.view(each.shape)
        return [copy for copy in map(self._known, tensors) if copy is not None]

    def _known(self, tensor: Tensor) -> Tensor | None:
        if tensor.is_cpu:
            return tensor
        _, version, copy = self._copies.get(id(tensor), (None, None, None))
        if version != _version(tensor):
            return None
        return copy


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else write_count(tensor)
