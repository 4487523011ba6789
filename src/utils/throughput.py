"""Rates of batches, samples, tokens and FLOPs."""

import re
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import MisconfigurationException

# Dense peak TFLOP/s in half precision, TF32 and float32. The first entry whose words are all in a name counts.
_PEAKS = {
    "h100 pcie": (756, 378, 51),
    "h100 nvl": (835, 417, 60),
    "h200 nvl": (835, 417, 60),
    "h100": (989, 494, 67),
    "h200": (989, 494, 67),
    "gh200": (989, 494, 67),
    "a100": (312, 156, 19.5),
}


def get_available_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """A GPU's peak FLOPs a second, for the few that are known here."""
    name = torch.cuda.get_device_name(device).lower() if device.type == "cuda" else ""
    words = set(re.findall(r"[a-z0-9]+", name))  # whole ones, as an RTX A1000 is no A100
    peaks = next((peaks for entry, peaks in _PEAKS.items() if words.issuperset(entry.split())), None)
    is_slice = "mig" in words or re.search(r"-\d+[cq]$", name)  # of a card that is split, or virtual
    if peaks is None or is_slice or dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return None
    if dtype != torch.float32:
        return peaks[0] * 1e12
    return peaks[1 if torch.backends.cuda.matmul.fp32_precision == "tf32" else 2] * 1e12


def measure_flops(
    model: nn.Module, forward_fn: Callable[[], Tensor], loss_fn: Callable[[Tensor], Tensor] | None = None
) -> int:
    """The FLOPs of `forward_fn()`, and with `loss_fn` of the backward pass too. It works on the meta device."""
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        output = forward_fn()
        if loss_fn is not None:
            trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
            before = [parameter.grad for parameter in trainable]
            for parameter in trainable:
                parameter.grad = None
            loss_fn(output).backward()
            for parameter, gradient in zip(trainable, before, strict=True):
                parameter.grad = gradient
    return int(counter.get_total_flops())


class Throughput:
    """Turns one device's running totals into rates over the latest updates.

    Args:
        available_flops: The device's peak FLOPs a second. With it there is `device/mfu`, the share that is used.
        world_size: The number of devices. With several there are rates for all together, as multiples of this one's.
        window_size: How many updates the rates cover.
        separator: What joins the parts of a name.
        devices_per_batch: How many of the devices work on each batch together, as under tensor parallelism. The
            totals are then those of the whole batch, and each device is credited with its share.
    """

    def __init__(
        self,
        available_flops: float | None = None,
        world_size: int = 1,
        window_size: int = 100,
        separator: str = "/",
        devices_per_batch: int = 1,
    ) -> None:
        if window_size < 2:
            raise MisconfigurationException(f"window_size={window_size} must be 2 or more: a rate needs two times.")
        self.available_flops = available_flops
        self.world_size = world_size
        self.separator = separator
        self.devices_per_batch = devices_per_batch
        self._totals: deque[dict[str, Any]] = deque(maxlen=window_size)

    def update(
        self, *, time: float, batches: int, samples: int, lengths: int | None = None, flops: int | None = None
    ) -> None:
        """Add the totals so far. Only `flops` is not a total, but what was computed since the last update."""
        if flops is not None and self._totals:
            flops += self._totals[-1]["flops"] or 0
        self._totals.append({"time": time, "batches": batches, "samples": samples, "lengths": lengths, "flops": flops})

    def compute(self) -> dict[str, float]:
        """The totals, and from the second update on the rates."""
        first = self._totals[0]
        last = self._totals[-1]
        figures = {name: total for name, total in last.items() if total is not None and name != "flops"}
        seconds = last["time"] - first["time"]
        device = f"device{self.separator}"
        for name, word in (("batches", "batches"), ("samples", "samples"), ("lengths", "items"), ("flops", "flops")):
            if seconds > 0 and last[name] is not None:
                rate = (last[name] - (first[name] or 0)) / seconds / self.devices_per_batch
                figures[f"{device}{word}_per_sec"] = rate
                if self.world_size > 1:
                    figures[f"{word}_per_sec"] = rate * self.world_size
                if name == "flops" and self.available_flops:
                    figures[f"{device}mfu"] = rate / self.available_flops
        return figures

    def reset(self) -> None:
        """Forget all updates."""
        self._totals.clear()
