"""`plan`: prune by formula, and have the estimator confirm the best few."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ..errors import MisconfigurationException, RankError
from ..estimator.estimate import Card, check_inputs, estimate_trial, in_own_processes
from ..estimator.results import Estimate
from ..estimator.trial import Trial
from ..trainer.module import LightningModule
from ..trainer.setup.flags import whole
from ..utils.sizes import byte_count
from .formula import guess_memory, guess_traffic, work_of_estimate
from .profile import Profile, run_profile
from .results import Plan, Plans, chosen_flags, describe_memory, in_units
from .set_ups import Layout, SetUp, layouts, set_ups

MOST_PLANS = 3

# What estimates for further plans may cost, for each block. No clock decides, as all ranks have to get the same list.
_WORK_FOR_MORE_PLANS = 10
_MOST_ESTIMATES = 12
_BENEFIT_OF_DOUBT = 1.05
_MOST_DEVICES = 8192


def plan(
    build: Callable[[], LightningModule],
    data: Any = None,
    *,
    devices: int,
    memory: float | str,
    devices_per_node: int = 8,
    accelerator: str = "cuda",
    **flags: Any,
) -> Plans:
    """Find set-ups that fit on some devices, best first. Use one with `Trainer(**plans[0].flags)`.

    It needs no GPU. If nothing fits, the error says what fills the card, and how many devices would do.

    Args:
        build: As for `estimate`.
        data: As for `estimate`. The global batch is this loader's, once for each device, times
            `accumulate_grad_batches`. Every plan keeps it.
        devices: Their number over all nodes.
        memory: That of one card, such as `"80GB"`.
        devices_per_node: How many of the devices share a machine.
        accelerator: Whose memory is meant: `"cuda"` or `"cpu"`.
        flags: Further flags of the Trainer, such as `precision`. The search leaves them as they are, also
            `activation_checkpointing`, `micro_batch_size` and `fused_loss`.
    """
    if "strategy" in flags:
        raise MisconfigurationException("plan chooses the strategy. Leave it out, or call estimate to try yours.")
    devices = whole("devices", devices, 1)
    card = Card(byte_count(memory, "memory"), accelerator == "cuda")
    check_inputs(
        build, [("auto", "auto")], [devices], whole("devices_per_node", devices_per_node, 1), accelerator, flags
    )
    trial = Trial(build, data, flags, "auto", 1, devices_per_node, card.is_cuda)

    plain = {
        name: value for name, value in flags.items() if name not in ("activation_checkpointing", "micro_batch_size")
    }
    profile = in_own_processes(
        1, run_profile, replace(trial, flags=plain | {"fused_loss": False, "skip_padding": False})
    )
    return _Search(trial, profile, card, {**flags, "accelerator": accelerator}).run(devices)


class _Search:
    def __init__(self, trial: Trial, profile: Profile, card: Card, given: Mapping[str, Any]) -> None:
        self._trial = trial
        self._profile = profile
        self._card = card
        self._given = given
        self._errors: dict[tuple[Any, ...], float] = {}  # by family: a measured peak over the formula's
        self._refused: dict[tuple[Any, ...], str] = {}
        self._measured: dict[SetUp, Estimate] = {}

    def run(self, devices: int) -> Plans:
        candidates = self._candidates(devices)
        fitting: list[SetUp] = []
        work = 0.0
        most_work = _WORK_FOR_MORE_PLANS * max(self._profile.blocks, 24)
        tries = 0
        for set_up in candidates:
            family = set_up.layout.family
            if family in self._refused or any(each.layout.family == family for each in fitting):
                continue
            if self._needed(set_up) > self._card.room * (1 if family in self._errors else _BENEFIT_OF_DOUBT):
                continue
            work += work_of_estimate(self._profile, set_up.layout, self._tried_micro_batches(set_up))
            tries += 1
            if len(fitting) == MOST_PLANS or tries > _MOST_ESTIMATES or (fitting and work > most_work):
                break
            if self._fits(set_up):
                fitting.append(set_up)
        if not fitting:
            fitting = [self._last_resort(candidates)]
        return Plans(
            Plan(each, self._measured[each], self._reason(each, candidates, fitting), self._given) for each in fitting
        )

    def _candidates(self, devices: int) -> list[SetUp]:
        def preference(set_up: SetUp) -> tuple[Any, ...]:
            between_nodes, in_all = guess_traffic(profile, set_up)
            micro_batches = set_up.micro_batches(profile)
            return set_up.layout.complexity, set_up.recomputes, between_nodes, in_all, micro_batches, set_up.fuses

        profile = self._profile
        found = layouts(profile, devices, min(devices, self._trial.devices_per_node))
        return sorted(
            (each for layout in found for each in set_ups(profile, layout, self._trial.flags)), key=preference
        )

    def _needed(self, set_up: SetUp) -> float:
        """As measured, or else by the formula and what has been measured of its family."""
        if set_up in self._measured:
            return self._card.needed(self._measured[set_up].peak, self._measured[set_up].communicators)
        guess = guess_memory(self._profile, set_up)
        return self._card.needed(guess.peak * self._errors.get(set_up.layout.family, 1.0), guess.communicators)

    def _tried_micro_batches(self, set_up: SetUp) -> int:
        """More take no more memory."""
        return min(set_up.micro_batches(self._profile), set_up.layout.pipeline + 1)

    def _fits(self, set_up: SetUp) -> bool:
        layout = set_up.layout
        flags = self._trial.flags | chosen_flags(set_up, self._trial.flags)
        flags = {name: value for name, value in flags.items() if name not in ("devices", "num_nodes")}
        samples = None
        if set_up.micro_batch is not None and self._tried_micro_batches(set_up) < set_up.micro_batches(self._profile):
            samples = set_up.micro_batch * self._tried_micro_batches(set_up)
        trial = replace(self._trial, flags=flags, strategy=layout.strategy(), devices=layout.devices, samples=samples)
        try:
            (found,) = estimate_trial(trial, str(layout).strip('"'), self._card, "fullest")
        except RankError as error:  # the step has run on one device, so this is due to the set-up
            self._refused[layout.family] = str(error).strip().rpartition("\n")[2]
            return False
        if found.refusal is not None:
            self._refused[layout.family] = found.refusal
            return False
        self._measured[set_up] = found if samples is None else replace(found, traffic=())
        self._errors[layout.family] = found.peak / guess_memory(self._profile, set_up).peak
        return bool(found.fits)

    def _last_resort(self, candidates: list[SetUp]) -> SetUp:
        """The formula may be wrong, so the estimator tries what needs the least."""
        for _ in range(3):
            usable = [each for each in candidates if each.layout.family not in self._refused or each in self._measured]
            if not usable:
                break
            least = min(map(self._needed, usable))
            smallest = next(each for each in usable if self._needed(each) <= 1.1 * least)
            if smallest not in self._measured and self._fits(smallest):
                return smallest
            if smallest in self._measured:
                break
        if not self._measured:
            raise MisconfigurationException(f"No set-up can run this module. {next(iter(self._refused.values()))}")
        raise self._nothing_fits(min(self._measured, key=self._needed))

    def _nothing_fits(self, smallest: SetUp) -> MisconfigurationException:
        devices = smallest.layout.devices
        lines = [
            f"Nothing fits on {devices} device(s), which leave {in_units(max(self._card.room, 0))} each for tensors "
            f"and NCCL. With strategy={smallest.layout}{self._savings_of(smallest)}, the peak is "
            f"{describe_memory(self._measured[smallest])}."
        ]
        error = max(self._errors[smallest.layout.family], 1.0)
        per_node = self._trial.devices_per_node
        count = devices
        while count < _MOST_DEVICES:
            count = min(2 * count, per_node) if count < per_node else 2 * count
            guesses = (
                guess_memory(self._profile, each)
                for layout in layouts(self._profile, count, min(count, per_node))
                if layout.family not in self._refused
                for each in set_ups(self._profile, layout, self._trial.flags)
            )
            if any(self._card.needed(each.peak * error, each.communicators) <= self._card.room for each in guesses):
                lines.append(f"By formula, {count} devices would do, with the same batch on each.")
                break
        else:
            lines.append(
                "More devices would not help. Use a smaller batch or sample, a lower precision, or larger cards."
            )
        lines += dict.fromkeys(f"One set-up was refused: {refusal}" for refusal in self._refused.values())
        return MisconfigurationException("\n".join(lines))

    def _savings_of(self, set_up: SetUp) -> str:
        flags = chosen_flags(set_up, {})
        names = ("activation_checkpointing", "micro_batch_size", "fused_loss")
        return "".join(f", {name}={flags[name]}" for name in names if name in flags)

    def _reason(self, set_up: SetUp, candidates: list[SetUp], fitting: list[SetUp]) -> str:
        layout = set_up.layout
        place = fitting.index(set_up)
        if place == 0:
            sentences = [self._why_first(layout, candidates)]
        elif layout.complexity > fitting[place - 1].layout.complexity:
            sentences = ["It is less simple than the one before."]
        elif set_up.recomputes > fitting[place - 1].recomputes:
            sentences = ["It recomputes, which the one before does not."]
        else:
            sentences = ["It sends no less than the one before."]
        plain = SetUp(layout, False, None, False)
        if set_up != plain and plain in candidates:
            savings = self._savings_of(set_up).removeprefix(", ")
            sentences.append(f"Without {savings}, it would need about {in_units(self._needed(plain))}.")
        return " ".join(sentences)

    def _why_first(self, layout: Layout, candidates: list[SetUp]) -> str:
        least: dict[str, float] = {}
        for each in candidates:
            if each.layout.complexity < layout.complexity and not each.layout.sizes and not each.layout.is_hybrid:
                least[each.layout.base] = min(least.get(each.layout.base, math.inf), self._needed(each))
        if not least:
            return "No strategy is simpler."
        others = []
        for name, needed in least.items():
            is_refused = (name, False) in self._refused
            others.append(f"{name} cannot run it" if is_refused else f"{name} would need about {in_units(needed)}")
        return f"It is the simplest that fits in {in_units(self._card.room)}: {', '.join(others)}."
