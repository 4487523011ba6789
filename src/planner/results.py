"""What `plan` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..estimator.results import Estimate
from .set_ups import SetUp


@dataclass(frozen=True)
class Plan:
    """A set-up that the estimator has found to fit.

    Attributes:
        estimate: The memory of its fullest rank.
        reason: Why it has its place in the list.
        given: The flags that `plan` was given, with the accelerator.
    """

    set_up: SetUp
    estimate: Estimate
    reason: str
    given: Mapping[str, Any]

    @property
    def flags(self) -> dict[str, Any]:
        """All that the Trainer needs, with a new strategy each time."""
        return {**self.given, **chosen_flags(self.set_up, self.given), "strategy": self.set_up.layout.strategy()}

    def __str__(self) -> str:
        chosen = [f"{name}={value}" for name, value in chosen_flags(self.set_up, self.given).items()]
        sizes = describe_memory(self.estimate)
        return f"strategy={self.set_up.layout}, {', '.join(chosen)}\nPeak {sizes}.\n{self.reason}"


class Plans(list[Plan]):
    """The best comes first. It prints as a list."""

    def __str__(self) -> str:
        texts = [f"{number}. {plan}".replace("\n", "\n   ") for number, plan in enumerate(self, start=1)]
        warnings = dict.fromkeys(warning for plan in self for warning in plan.estimate.warnings)
        ranking = "All keep the global batch. The simplest comes first; no step time was measured."
        return "\n\n".join([*texts, "\n".join([ranking, *warnings])])


def chosen_flags(set_up: SetUp, given: Mapping[str, Any]) -> dict[str, Any]:
    """But for the strategy. Ranks that share a batch take as many batches for an update as they are."""
    layout = set_up.layout
    flags: dict[str, Any] = {"devices": layout.per_node}
    if layout.devices > layout.per_node:
        flags["num_nodes"] = layout.devices // layout.per_node
    if layout.group > 1:
        flags["accumulate_grad_batches"] = given.get("accumulate_grad_batches", 1) * layout.group
    savings = {
        "activation_checkpointing": set_up.recomputes,
        "micro_batch_size": set_up.micro_batch,
        "fused_loss": set_up.fuses,
    }
    return flags | {name: value for name, value in savings.items() if value and name not in given}


def describe_memory(estimate: Estimate) -> str:
    """Its peak, and the parts by their size."""
    parts = {name: getattr(estimate, name) for name in ("weights", "gradients", "optimizer", "activations")}
    largest_first = sorted(parts.items(), key=lambda item: -item[1])
    return f"{in_units(estimate.peak)}: {', '.join(f'{name} {in_units(size)}' for name, size in largest_first)}"


def in_units(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:,.1f} MB"
