"""What an estimate says, and the tables that show it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

_SIZES = ("weights", "gradients", "optimizer", "activations", "peak", "communicators", "on_host")
_IF_ANY = ("communicators", "on_host")
_LEAST_SHOWN = 0.0001  # of a rank's traffic, which leaves out flags and norms


@dataclass(frozen=True)
class Traffic:
    """What a rank sends to one group in an optimizer step.

    Attributes:
        ranks: The group's global ranks. For messages to a single rank, the two of them.
        dimensions: Those of the strategy's topology in which these ranks differ.
        crosses_nodes: Whether they are on more than one node.
        sent: The bytes, counted as for collectives on a ring.
    """

    ranks: tuple[int, ...]
    dimensions: tuple[str, ...]
    crosses_nodes: bool
    sent: int


@dataclass(frozen=True)
class Estimate:
    """The bytes that one rank holds in a training step.

    Attributes:
        strategy: Its name, or that of its class.
        devices: How many there are in all.
        layout: The lengths of the topology's dimensions that are longer than 1.
        rank: Whose figures these are.
        weights: Parameters and buffers.
        gradients: As the optimizer sees them.
        optimizer: Its state.
        activations: What forward passes leave for the backward pass.
        peak: The most at any one time. It takes in temporary tensors, and is no sum, as the parts peak in turn.
        communicators: What NCCL takes beside the peak, at an assumed 0.5 GB for each group that the rank is in.
        on_host: The weights, gradients and optimizer state that are offloaded, and so are in none of the above.
        traffic: What the rank sends, by group.
        fits: Whether the peak and the communicators leave room on the card, if one was given.
        refusal: Why this set-up cannot run. All sizes are then zero.
        warnings: Why the figures may be too low.
    """

    strategy: str
    devices: int
    layout: Mapping[str, int] = field(default_factory=dict)
    rank: int = 0
    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    peak: int = 0
    communicators: int = 0
    on_host: int = 0
    traffic: tuple[Traffic, ...] = ()
    fits: bool | None = None
    refusal: str | None = None
    warnings: tuple[str, ...] = ()


class Estimates(list[Estimate]):
    """One for each strategy, number of devices and chosen rank. It prints as tables."""

    def __str__(self) -> str:
        notes = [f"{each.strategy} on {each.devices}: {each.refusal}" for each in self if each.refusal]
        notes += dict.fromkeys(warning for each in self for warning in each.warnings)
        return "\n\n".join(filter(None, [self._memory(), self._traffic(), "\n".join(notes)]))

    def _memory(self) -> str:
        sizes = [name for name in _SIZES if name not in _IF_ANY or any(getattr(each, name) for each in self)]
        largest = max((each.peak for each in self), default=0)
        rows = []
        for each in self:
            row = self._set_up(each)
            for name in sizes:
                size = _in_unit(getattr(each, name), 10**9 if name == "communicators" else largest)
                row[name.replace("_", " ").capitalize()] = "-" if each.refusal else size
            if each.fits is not None:
                row["Fits"] = "yes" if each.fits else "no"
            rows.append(row)
        return _table(rows)

    def _traffic(self) -> str:
        rows = []
        for each in self:
            totals: Counter[tuple[str, bool]] = Counter()  # a stage's two neighbours make one row
            for group in each.traffic:
                totals[" and ".join(map(_short, group.dimensions)), group.crosses_nodes] += group.sent
            least = _LEAST_SHOWN * max(totals.values(), default=0)
            for (along, crosses), sent in (item for item in totals.most_common() if item[1] >= least):
                cells = {"Along": along, "Between nodes": "yes" if crosses else "no"}
                rows.append(self._set_up(each) | cells | {"Sent in a step": _in_unit(sent, sent)})
        return _table(rows)

    def _set_up(self, estimate: Estimate) -> dict[str, str]:
        layout = ", ".join(f"{_short(name)} {size}" for name, size in estimate.layout.items())
        name = estimate.strategy
        if not estimate.layout.keys() <= {"data_parallel", name}:
            name = layout if name == "ModelParallelStrategy" else f"{name} ({layout})"
        cells = {"Strategy": name, "Devices": str(estimate.devices)}
        return cells | ({"Rank": str(estimate.rank)} if any(each.rank for each in self) else {})


def _short(dimension: str) -> str:
    return dimension.removesuffix("_parallel")


def _in_unit(count: int, largest: int) -> str:
    if largest >= 1e9:
        unit = "GB"
        scale = 1e9
    elif largest >= 1e6:
        unit = "MB"
        scale = 1e6
    else:
        unit = "kB"
        scale = 1e3
    return f"{count / scale:.1f} {unit}"


def _table(rows: list[dict[str, str]]) -> str:
    cells = [list(rows[0]), *(list(row.values()) for row in rows)] if rows else []
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells)
