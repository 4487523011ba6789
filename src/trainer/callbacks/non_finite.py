"""Finding weights that training has spoiled."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from ...integrations.dtensor import local_part
from ...weights.state_dicts import clean_name

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_STATISTICS = ("running_mean", "running_var")


def non_finite_weights(module: nn.Module) -> list[str]:
    """The trained parameters and batch statistics of which this rank holds a NaN or an infinity.

    It waits for the device, so it is for the moments at which a checkpoint is saved.
    """
    tensors: list[tuple[str, Tensor]] = [(name, each) for name, each in module.named_parameters() if each.requires_grad]
    tensors += [(name, each) for name, each in module.named_buffers() if name.endswith(_STATISTICS)]
    extremes: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors:
        if nn.parameter.is_lazy(tensor):
            continue
        part = local_part(tensor).detach()
        if type(part) is not Tensor or part.layout != torch.strided or part.is_meta or not part.numel():
            continue
        if part.is_complex():
            part = torch.view_as_real(part.resolve_conj())
        if part.dtype in _DTYPES:
            extremes[part.device][clean_name(name)] = torch.stack(part.aminmax())  # `isfinite` would take memory
    found = []
    for of_device in extremes.values():
        are_finite = torch.stack(list(of_device.values())).isfinite().all(1).tolist()
        found += [name for name, is_finite in zip(of_device, are_finite, strict=True) if not is_finite]
    return found
