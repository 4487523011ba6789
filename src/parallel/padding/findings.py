"""What the observed passes have shown. Checkpoints hold it, as a padded pass rounds otherwise than a packed one."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class Finding:
    """For one list of blocks in one kind of step.

    Attributes:
        observed: The passes so far.
        first_block: The first from which on all blocks can be packed. Those before it have to compute all positions.
        obstacle: Why the block before that one cannot.
        is_read: Whether the step depends on the results at padded positions.
    """

    observed: int = 0
    first_block: int = 0
    obstacle: str = ""
    is_read: bool = False

    def take_over(self, other: "Finding") -> None:
        """Add what another rank has seen of the same passes."""
        self.observed = max(self.observed, other.observed)
        self.is_read |= other.is_read
        self.first_block, self.obstacle = max((self.first_block, self.obstacle), (other.first_block, other.obstacle))


@dataclass
class Findings:
    """Those of one module.

    Attributes:
        steps: How often each of its methods has run.
    """

    steps: dict[str, int] = field(default_factory=dict)
    by_key: dict[str, Finding] = field(default_factory=dict)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self) if self.by_key else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = dict(state.get("steps", {}))
        self.by_key = {key: Finding(**fields) for key, fields in state.get("by_key", {}).items()}
