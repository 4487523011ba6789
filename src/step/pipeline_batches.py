"""How a pipeline cuts a batch, and watching each step for what would make that wrong."""

import math
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from ..distributed.topology import PIPELINE
from ..errors import MisconfigurationException
from ..integrations.compiler import compilations
from ..parallel.checks.probing import refuse_together
from ..parallel.pipeline.trial import isolated
from ..utils.messages import rank_zero_warn
from .cut import Cutter
from .cut_check import UNKNOWN_WEIGHTS, CutCheck, Finding, LossForm, StepFunction
from .operations import Operations

_MICRO_BATCHES_A_STAGE = 4
"""With these, a stage is idle for under a fifth of a batch's time."""
_MOST_TRIES = 8  # to find samples that have weight, and uneven counts


class PipelineBatches:
    """All ranks call `choose_size` before each batch, and `check_batch` after it and before the update.

    The first batch is tried out, and so are the second, fourth, eighth and so on. A step in which the code has taken a
    way that it has not taken before, as when an auxiliary loss is switched on, is tried out afterwards.

    Args:
        placed: The pipelined model.
        undoing: The context after which what the step has counted, collected or logged is gone.
        giving_weights: How a user of this front door says what the loss is a mean over.
    """

    def __init__(
        self,
        placed: Any,
        cutter: Cutter,
        undoing: Callable[[], AbstractContextManager[Any]],
        giving_weights: str,
    ) -> None:
        self._placed = placed
        self._pipeline = placed.pipeline
        self._strategy = placed.strategy
        self._count_samples = cutter.count_samples
        self._slice_batch = cutter.slice_batch
        self._undoing = undoing
        self._giving_weights = giving_weights
        self._is_tried = self._may_cut = self._has_just_tried = self._tries_each_batch = False
        self._known_ways: set[Hashable] = set()
        self._operations = Operations()
        self._forms: list[LossForm] = []
        self._size: int | None = None
        self._has_chosen = self._has_dropped = False
        self._has_seen_only_even_counts = False
        self._counts: list[tuple[Any, int]] = []

    def choose_size(self, batch: Any, given: int | None, step: StepFunction) -> int | None:
        """The size to cut this batch to, or `None` to run it whole. It may run `step` in trials, with all ranks.

        `batch` is `None` where this rank has none.
        """
        samples = 0 if batch is None else self._count_samples(batch)
        chooses = given is None and not self._strategy.ranks.pipeline.runs_batches_whole
        self._has_just_tried = False
        if chooses and (not self._may_cut or (self._strategy.ranks.pipeline.batches + 1).bit_count() == 1):
            self._choose(batch, samples, step)
        self._has_chosen = chooses and self._may_cut
        self._size = self._default_size(samples) if self._has_chosen else given
        if not self._has_just_tried and (not self._is_tried or self._tries_each_batch):
            self._try_out(batch, samples, step)
        if self._has_just_tried and not self._pipeline.takes_turns:
            self._choose_schedule()
        self._operations = Operations()
        self._pipeline.around_step = self._operations if self._has_chosen else nullcontext()
        self._forms = []
        self._counts = []
        self._has_dropped = False
        return self._size

    def note_loss(self, loss: Tensor | None, weight: Any, samples: int) -> None:
        """On the last stage, for each micro-batch."""
        if loss is None:
            self._has_dropped = True
            return
        self._pipeline.note_loss(loss)
        if self._has_chosen:
            form = LossForm.of(loss, weight, samples)
            self._forms.append(form)
            if self._has_seen_only_even_counts and weight is not None:
                self._counts.append((weight, samples))
            # A term may have been too small to show in the check, so that is repeated as its weight grows.
            self._pipeline.ways.add(tuple(_order_of_magnitude(term.weight) for term in form.terms or ()))

    def check_batch(self, batch: Any, step: StepFunction) -> None:
        """Raise on all ranks if the batch's gradients may not be those of one process."""
        ways = self._pipeline.ways | self._operations.marks
        if self._has_chosen:  # compiled code shows no operations, but is compiled anew for other ones
            ways.add(("compilations", compilations()))
        forms = self._forms
        is_new = not (self._has_just_tried or ways <= self._known_ways)
        is_new |= len({float(count) / samples for count, samples in self._counts}) > 1
        self._known_ways |= ways
        is_uneven = len(forms) > 1 and not all(forms[0].goes_with(each) for each in forms[1:])
        # The step has left out a part of the batch. With counts, it may be a part without any.
        is_uneven |= self._has_dropped and any(not each.has_count for each in forms)
        is_new, is_uneven, keeps_results = self._strategy.ranks.sum_on_host(
            is_new, is_uneven, self._pipeline.keeps_results
        )
        # Only a trial shows whether the step uses what a block of another stage keeps.
        self._tries_each_batch = bool(keeps_results) and not self._pipeline.takes_turns
        if not (is_new or is_uneven):
            return
        samples = 0 if batch is None else self._count_samples(batch)
        finding = self._compare(batch, samples, step) if self._has_chosen else None
        if finding is None or finding.has_failed:
            self._try_out(batch, samples, step)
        if finding is None:  # the next batch is checked beforehand
            self._may_cut = False
        obstacle = None if self._pipeline.takes_turns else self._first_obstacle()
        if obstacle is not None:
            raise MisconfigurationException(
                f"The step has changed: now {obstacle}, which the pipeline was not prepared for. No update was made. "
                "Do so from the first step on, if need be with a weight of zero, or use another strategy."
            )
        difference = UNKNOWN_WEIGHTS if is_uneven else finding and finding.difference
        if difference:
            raise MisconfigurationException(
                f"The step has changed, and micro-batches no longer give the whole batch's result: {difference}. No "
                "update was made with them. Set micro_batch_size to the batch size, so that batches run whole."
            )

    def _first_obstacle(self) -> str | None:
        return next(filter(None, self._strategy.ranks.all_gather_object(self._pipeline.obstacle)), None)

    def _choose_schedule(self) -> None:
        state = self._strategy.ranks.pipeline
        state.obstacle = state.obstacle or self._first_obstacle()
        if state.obstacle is not None:
            self._pipeline.takes_turns = True
            if not state.runs_batches_whole:  # which has been warned of, and is as slow
                rank_zero_warn(f"The stages of the pipeline take turns, which is slow, as {state.obstacle}.")

    def _default_size(self, samples: int) -> int:
        stages: int = self._strategy.topology.size(PIPELINE)
        return math.ceil(max(samples, 1) / (_MICRO_BATCHES_A_STAGE * stages))

    def _choose(self, batch: Any, samples: int, step: StepFunction) -> None:
        finding = self._compare(batch, samples, step)
        if finding is None:
            if self._has_just_tried:  # its samples showed nothing, so it runs whole, and the next one is checked
                self._may_cut = False
            return
        if finding.has_failed:  # perhaps the model cannot be cut into stages at all
            self._size = None
            self._try_out(batch, samples, step)
        self._may_cut = finding.difference is None
        if finding.difference is not None:
            self._strategy.ranks.pipeline.runs_batches_whole = True
            advice = self._giving_weights if finding.difference == UNKNOWN_WEIGHTS else "change that"
            rank_zero_warn(
                "The pipeline runs each batch whole, so its stages take turns, which is slow. Micro-batches could "
                f"give another result, as {finding.difference}. To get the speed back, {advice}, or set "
                "micro_batch_size if the mean of the micro-batches' losses is what you want."
            )

    def _compare(self, batch: Any, samples: int, step: StepFunction) -> Finding | None:
        """What all ranks have found together, or `None` if one has too few samples that count."""
        fewest = min(self._strategy.ranks.all_gather_object(samples))
        if fewest < 2:
            return None
        # Parts of unequal sizes show most. Together they must take little more memory than a micro-batch.
        size = self._default_size(fewest)
        if size == 1:
            first = 1
            second = 1
        elif size == 2:
            first = 2
            second = 2
        else:
            first = 2
            second = 3
        starts = range(fewest - first - second + 1)
        best = None
        for start in starts[:: math.ceil(len(starts) / _MOST_TRIES)]:
            finding = self._compare_at(batch, start, first, second, step)
            if finding.difference is not None or not finding.shows_nothing:
                best = finding
                self._has_seen_only_even_counts = finding.has_even_counts
                if finding.difference is not None or not finding.has_even_counts:
                    break
        return best

    def _compare_at(self, batch: Any, start: int, first: int, second: int, step: StepFunction) -> Finding:
        middle = start + first
        stop = start + first + second
        spans = [(start, stop), (start, middle), (middle, stop)]
        whole, *parts = [(self._slice_batch(batch, begin, end), end - begin) for begin, end in spans]
        own = CutCheck(self._placed, step, self._undoing).compare(whole, parts)
        findings: list[Finding] = self._strategy.ranks.all_gather_object(own)
        has_failed = any(each.has_failed for each in findings)
        faults = [fault for each in findings for fault in each.faults]
        if faults and not has_failed:
            raise MisconfigurationException(faults[0])
        self._is_tried |= not has_failed
        self._has_just_tried = not has_failed
        difference = next((each.difference for each in findings if each.difference), None)
        shows_nothing = any(each.shows_nothing for each in findings)
        return Finding(difference, [], has_failed, shows_nothing, any(each.has_even_counts for each in findings))

    def _try_out(self, batch: Any, samples: int, step: StepFunction) -> None:
        """Run a micro-batch on all stages together, and raise on all ranks if the model cannot be cut."""
        if not self._strategy.reduce_boolean_decision(batch is not None):
            return
        micro_batch = batch
        if self._size is not None and samples > self._size:
            micro_batch = self._slice_batch(batch, 0, self._size)
        with self._undoing(), isolated(self._placed.module):
            trial = self._pipeline.run_trial(lambda: step(micro_batch)[0], self._placed.reshard)
        refuse_together(next(iter(trial.faults), None), self._strategy.ranks.host_group)
        self._is_tried = self._has_just_tried = True


def _order_of_magnitude(number: float) -> int | None:
    return math.frexp(number)[1] if number else None
