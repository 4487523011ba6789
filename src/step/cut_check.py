"""Whether a pipeline may cut a batch: a few samples run once together and once as two micro-batches."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..integrations.loss_graph import (
    Term,
    has_several_terms,
    is_mean_over_tokens,
    nodes_behind,
    selects_by_mask,
    terms_of,
    tokens_of_mean,
)
from ..integrations.replacing import replacing
from ..integrations.torchmetrics.metric import is_metric
from ..parallel.checks.probing import NoDropout, compares_values
from ..parallel.pipeline.mirror import Mirror
from ..parallel.pipeline.trial import TrialResult, isolated
from .batch_statistics import Recording

StepFunction = Callable[[Any], tuple[Tensor | None, Any]]
"""Runs the user's step on a batch. Returns its loss, and its `loss_weight` or `None`."""

UNKNOWN_WEIGHTS = "it is not known what the loss is a mean over"


@dataclass
class LossForm:
    """What is known of a micro-batch's weight. It is one of these, or else nothing.

    Attributes:
        has_count: Whether the loss has a `loss_weight`, or is a cross-entropy that counts by its tokens.
        terms: The means that it is made of.
    """

    samples: int
    has_count: bool = False
    terms: list[Term] | None = None

    @classmethod
    def of(cls, loss: Tensor, weight: Any, samples: int) -> "LossForm":
        if weight is not None or is_mean_over_tokens(loss):
            return cls(samples, has_count=True)
        return cls(samples, terms=terms_of(loss, samples))

    def goes_with(self, other: "LossForm") -> bool:
        """Whether the weights of the two are known: their counts, or else their numbers of samples."""
        if self.has_count or other.has_count:
            return self.has_count and other.has_count
        if self.terms is None or other.terms is None or len(self.terms) != len(other.terms):
            return False
        for own, others in zip(self.terms, other.terms, strict=True):
            grows_with_samples = own.size * other.samples == others.size * self.samples
            is_of_weights = own.size == others.size  # such as a penalty on them
            if not (math.isclose(own.weight, others.weight) and (grows_with_samples or is_of_weights)):
                return False
        return True


@dataclass
class _Pass:
    """What the last stage has seen of one run of the step.

    Attributes:
        recording: Its operations, if the loss has no `loss_weight` to account for a statistic of the batch.
        output: The model's last output, with its features summed up.
        gradient: In the same way, the loss's gradient there.
    """

    form: LossForm
    loss: float
    weight: float
    selects: bool
    has_terms: bool
    recording: Recording | None
    output: Tensor | None = None
    gradient: Tensor | None = None


@dataclass
class Finding:
    """What one rank has found.

    Attributes:
        difference: Why micro-batches would not give the whole batch's result.
        faults: Why the model cannot be cut into stages at all.
        has_failed: Whether the step has raised, so that `faults` may be incomplete.
        shows_nothing: Whether a part had no loss or no weight, so that it may have hidden a difference.
        has_even_counts: Whether a loss of several terms had counts in proportion to the samples. A term that is a mean
            over the samples then adds up, as it would not with other counts.
    """

    difference: str | None = None
    faults: list[str] = field(default_factory=list)
    has_failed: bool = False
    shows_nothing: bool = False
    has_even_counts: bool = False


class CutCheck:
    """All stages run it together.

    Args:
        placed: The pipelined model.
        step: The user's step.
        undoing: The context after which what the step has counted, collected or logged is gone.
    """

    def __init__(self, placed: Any, step: StepFunction, undoing: Callable[[], AbstractContextManager[Any]]) -> None:
        self._placed = placed
        self._step = step
        self._undoing = undoing
        self._finding = Finding()
        self._is_half = "16" in str(placed.strategy.precision_plugin.precision)

    def compare(self, whole: tuple[Any, int], parts: list[tuple[Any, int]]) -> Finding:
        """Each argument is a batch with its number of samples."""
        try:
            (expected,), expected_changes = self._run([whole])
            found, changes = self._run(parts)
        except Exception as error:  # the samples may be too few for this step, which is no fault of it
            return Finding(f"the step fails on a part of a batch ({error})", has_failed=True)
        finding = self._finding
        if self._placed.pipeline.is_last and finding.difference is None:
            counted = [each for each in found if each is not None and each.weight]
            finding.shows_nothing = expected is None or len(counted) < len(found)
            # A part without weight is dropped, so the whole must not have a term from its samples either.
            comparable = [each for each in found if each is not None and (each.weight or each.gradient is not None)]
            if expected is not None and counted and len(comparable) == len(found):
                finding.difference = self._difference(expected, comparable)
                per_sample = {each.weight / each.form.samples for each in comparable}
                finding.has_even_counts = expected.form.has_count and expected.has_terms and len(per_sample) == 1
        for name, value in changes.items():  # what only the first run has changed is a cache
            if finding.difference is None and not self._are_close(value, expected_changes.get(name)):
                finding.difference = f"the step would leave {name} with another value"
        return finding

    def _run(self, batches: list[tuple[Any, int]]) -> tuple[list[_Pass | None], dict[str, Any]]:
        root = self._placed.module
        of_metrics = {part for each in root.modules() if _is_of_torchmetrics(each) for part in each.modules()}
        names = {each: name for name, each in root.named_modules(prefix="self") if each not in of_metrics}
        with self._undoing(), isolated(root), _without_dropout(root):
            mirror = Mirror(list(names))
            passes = [self._run_one(batch, samples) for batch, samples in batches]
            return passes, mirror.changed_values(names)

    def _run_one(self, batch: Any, samples: int) -> _Pass | None:
        weights = []
        recording = Recording()

        def step() -> Tensor | None:
            with recording:
                loss, weight = self._step(batch)
            recording.end_with(loss)
            weights.append(weight)
            return loss

        trial = self._placed.pipeline.run_trial(step, self._placed.reshard)
        self._finding.faults += trial.faults
        if trial.uses_side_values:  # a small term that does not add up would pass for rounding
            self._finding.difference = "the step uses values from inside the blocks, such as a router's loss"
        if not self._placed.pipeline.is_last or trial.faults or trial.loss is None:
            return None
        try:
            return self._read(trial, weights[0], samples, recording)
        except Exception as error:  # the other stages go on to the next run, so this one must too
            self._finding.difference = f"its loss cannot be compared ({error})"
            return None

    def _read(self, trial: TrialResult, weight: Any, samples: int, recording: Recording) -> _Pass:
        loss = trial.loss
        output = trial.last_output
        assert loss is not None
        form = LossForm.of(loss, weight, samples)
        has_weight = weight is not None
        if not has_weight and form.has_count:
            weight = tokens_of_mean(loss)
        selects = not form.has_count and any(map(selects_by_mask, nodes_behind([loss])))
        seen = _Pass(
            form,
            float(loss.detach()),
            float(samples if weight is None else weight),
            selects,
            has_several_terms(loss),
            None if has_weight else recording,
        )
        if output is not None and loss.requires_grad:
            self._is_half |= output.element_size() < 4
            with self._placed.sync.without_reducing():
                (gradient,) = torch.autograd.grad(loss, output, allow_unused=True)
            seen.output = _summed_features(output.detach())
            seen.gradient = None if gradient is None else _summed_features(gradient)
        return seen

    def _difference(self, whole: _Pass, parts: list[_Pass]) -> str | None:
        if whole.selects or not all(whole.form.goes_with(each.form) for each in parts):
            return UNKNOWN_WEIGHTS
        if whole.recording is not None and parts[0].recording is not None:
            statistic = whole.recording.statistic_in_loss(parts[0].recording)
            if statistic is not None:
                return f"the loss depends on a statistic of the batch, from {statistic}()"
        outputs = [each.output for each in parts]
        if whole.output is not None and not self._are_close(_joined(outputs, whole.output), whole.output):
            return "the model's output for a sample depends on the other samples, or on chance"
        total = sum(each.weight for each in parts)
        loss = sum(each.loss * each.weight / total for each in parts if each.weight)
        if not self._are_close(total, whole.weight) or not self._are_close(loss, whole.loss):
            return "their losses do not add up to the whole batch's"
        if whole.gradient is not None:
            gradients = [None if each.gradient is None else each.gradient * each.weight / total for each in parts]
            if not self._are_close(_joined(gradients, whole.gradient), whole.gradient):
                return "the loss relates the samples of a batch to each other"
        return None

    def _are_close(self, found: Any, expected: Any) -> bool:
        if isinstance(found, list | tuple) and isinstance(expected, list | tuple):
            return len(found) == len(expected) and all(map(self._are_close, found, expected))
        if isinstance(found, dict) and isinstance(expected, dict):
            return found.keys() == expected.keys() and all(self._are_close(found[key], expected[key]) for key in found)
        if not all(isinstance(each, Tensor | np.ndarray | np.number | int | float) for each in (found, expected)):
            return type(found) is type(expected) and bool(found == expected)
        found = torch.as_tensor(found).cpu()
        expected = torch.as_tensor(expected).cpu()
        if found.shape != expected.shape:
            return False
        if not compares_values.get():
            return True
        if not found.is_floating_point():
            return torch.equal(found, expected)
        found, expected = (each.double().nan_to_num(0, 0, 0) for each in (found, expected))
        return bool((found - expected).norm() <= (5e-2 if self._is_half else 2e-3) * expected.norm() + 1e-12)


def _is_of_torchmetrics(module: nn.Module) -> bool:
    """Their results do not depend on how their input is divided, though their state may."""
    return is_metric(module) or type(module).__name__ == "MetricCollection"


def _summed_features(tensor: Tensor) -> Tensor:
    """Much smaller than logits. The features count differently, as a softmax's gradients would sum to zero."""
    if tensor.ndim < 2:
        return tensor.float()
    factors = torch.arange(1, tensor.size(-1) + 1, device=tensor.device).float().sin()
    return (tensor @ factors.to(tensor.dtype)).float()


def _joined(parts: list[Tensor | None], whole: Tensor) -> Tensor | None:
    """The parts in the shape of the whole, along whichever dimension has the samples."""
    present = [each for each in parts if each is not None and each.ndim == whole.ndim]
    if len(present) < len(parts):
        return None
    for dimension in range(whole.ndim):
        others = {each.shape[:dimension] + each.shape[dimension + 1 :] for each in (whole, *present)}
        if len(others) == 1 and sum(each.size(dimension) for each in present) == whole.size(dimension):
            return torch.cat(present, dimension)
    return None


@contextmanager
def _without_dropout(root: nn.Module) -> Iterator[None]:
    """Its masks differ from one run to the next. Compiled code would be traced again for each size."""
    with ExitStack() as stack:
        for layer in root.modules():
            kind = type(layer).__name__
            if isinstance(layer, nn.MultiheadAttention | nn.RNNBase):
                stack.enter_context(replacing(vars(layer), dropout=0.0))
            elif ("Drop" in kind or kind == "StochasticDepth") and not any(layer.children()):
                stack.enter_context(replacing(vars(layer), training=False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(NoDropout())
        yield
