"""The training step under `cuda_graph`: for each batch, the choice between a replay, a capture and a real step."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...errors import CudaGraphError
from ...step.schedule import NO_BATCH
from ...step.window import Window
from ...utils.messages import log, rank_zero_info
from ..loops.base_step import Closure, MicroStep
from ..loops.step import AutomaticStep
from ..profilers.profiler import timed
from ..run.run import Run
from .analysis import Analysis
from .captured import CapturedStep, CaptureFailed, Compute
from .cases import Case, explain_kinds
from .fused import FusedUpdate
from .host_calls import HostCalls, copied
from .layout import BatchLayouts, Layout
from .libraries import as_in_a_capture
from .obstacle import Authors, Obstacle, Place
from .watching import watch

if TYPE_CHECKING:
    from .graphing import Graphing

_CALM_STEPS = 6
_MOST_HASTY_CHANGES = 5
"""Host state that changes this many times in a row, each within so few optimizer steps, leaves nothing to gain."""


class GraphedStep(AutomaticStep):
    """Takes the steps of `AutomaticStep`, by replaying a graph wherever that is known to give the same."""

    def __init__(self, run: Run, graphing: Graphing) -> None:
        super().__init__(run)
        self._graphing = graphing
        self._device = run.strategy.root_device
        self._fused = FusedUpdate(self.optimizer, self._device)
        self._own_update, self._optimizer_step = self._optimizer_step, self._fused_update
        self._calls = HostCalls(self.metrics, Authors(self.module), self._device)
        self._cases = graphing.cases
        self._analysis: Analysis | None = None
        self._parameters: list[Tensor] = []
        self._kept_across_windows: list[Tensor] = []
        self._layouts = BatchLayouts(self._device, Place.of(self.module.training_step))
        self._is_capturing = self._is_fed = self._copies_gradients = False
        self._has_started_over = True  # other ranks may have graphs from before this object
        self._last_change = self.progress.windows
        self._hasty_changes = 0

    def compute(self, batch: Any, micro_step: MicroStep) -> tuple[Any, Window]:
        window = micro_step.window
        if (
            not micro_step.is_last
        ):  # such a step depends on no more of its window than this, so one graph serves for all
            window = Window(batches=min(window.batches, 1), divisor=window.divisor, tokens=window.tokens)
            micro_step = micro_step._replace(window=window)
        case, inputs = self._find_case(batch, micro_step) if self._graphing.is_on else (None, [])
        if self._is_fed:
            self._fused.feed()
        if case is None or case.graph is None or case.is_check_due:

            def real(batch: Any, window: Window) -> tuple[Any, Window]:
                with as_in_a_capture() if self._graphing.fuses else nullcontext():
                    return AutomaticStep.compute(self, batch, micro_step._replace(window=window))

            is_ready = self._graphing.is_on and self._are_all_ready(case)
            if case is None or not (is_ready and self._capture(case, real, batch, window)):
                return self._take_real_step(case, real, batch, window)
        assert case.graph is not None
        case.replays += 1
        result = case.graph(inputs, micro_step.is_last)
        if micro_step.is_last and self._copies_gradients:  # a real step would leave new tensors, which a hook may keep
            for parameter in self._parameters:
                parameter.grad = copied(parameter.grad)
        if micro_step.is_last and self.agreement.is_shared:  # what the ranks tell each other during a real step
            self.agreement.send_flags()
            self.agreement.read_flags()
        return result

    # Before the step

    def _find_case(self, batch: Any, micro_step: MicroStep) -> tuple[Case | None, list[Tensor]]:
        """The case of the next step if it has one, and the tensors that its graph is fed."""
        graphing = self._graphing
        key = None
        inputs: list[Tensor] = []
        try:
            if graphing.obstacle is None and batch is not NO_BATCH:
                self._follow_host_state()
                key, inputs = self._describe(batch, micro_step)
        except Obstacle as obstacle:
            graphing.obstacle = obstacle
        is_refused = graphing.obstacle is not None
        if self.agreement.is_shared:
            key, is_refused = self._joint_key(key, is_refused)
        if is_refused:
            self._give_up()
        if is_refused or batch is NO_BATCH:
            case = None
        else:
            case = self._cases.find(key, self._explain_kinds)
        return case if case is not None and (case.is_trusted or self.strategy.placed.sync.is_warm) else None, inputs

    def _follow_host_state(self) -> None:
        if self._analysis is None:
            self._analyse()
        elif change := self._analysis.change():
            self._start_over(change, is_inside=False)

    def _analyse(self) -> None:
        self._is_fed = self.has_stock_update and self._fused.is_possible
        self._analysis = analysis = Analysis(self.run, self._fused.fed_groups if self._is_fed else [])
        self._calls.follow(analysis.reach.metrics)
        self._copies_gradients = analysis.may_keep_gradients
        updated = dict.fromkeys(self.precision.main_params(self.optimizer))
        everyones = dict.fromkeys(chain(self.module.parameters(), updated))
        self._parameters = [each for each in everyones if each.requires_grad or each.grad is not None]
        is_plain = self.has_stock_zero_grad and not self.hooks.optimizer_zero_grad
        is_unseen = is_plain and "grad" not in analysis.reach.mentions
        self._kept_across_windows = [each for each in self._parameters if not (is_unseen and each in updated)]

    def _start_over(self, change: str, is_inside: bool) -> None:
        """After host state has changed. One change inside a step may be the filling of a cache, so the next tells."""
        assert self._analysis is not None
        log.debug("cuda_graph starts over, as %s has changed.", change)
        self._cases.forget(also_sightings=not is_inside)
        windows = self.progress.windows
        self._has_started_over = True
        self._hasty_changes = self._hasty_changes + 1 if windows - self._last_change < _CALM_STEPS else 1
        self._last_change = windows
        if self._hasty_changes > _MOST_HASTY_CHANGES:
            raise (self._analysis.changed_inside if is_inside else self._analysis.changed_between)(change)
        self._analyse()

    @property
    def _incoming(self) -> list[Tensor]:
        """The parameters whose present gradients matter to the next step."""
        if self.progress.window_batches:
            return self._parameters
        return self._kept_across_windows

    def _describe(self, batch: Any, micro_step: MicroStep) -> tuple[Hashable, list[Tensor]]:
        """All that tells one kind of step from another, and the tensors that come in."""
        window = micro_step.window
        layout = self._layouts.checked(batch)
        if window.divisor is None and window.tokens is None:
            weights = None
        else:
            weights = Layout(window, self._device)
        has_gradients = tuple([parameter.grad is not None for parameter in self._incoming])
        key = (
            layout.key,
            weights.key if weights else window,
            micro_step.accumulation_steps,
            micro_step.is_last,
            has_gradients,
            self.strategy.placed.sync.host_state,
        )
        return key, layout.tensors + weights.tensors if weights else layout.tensors

    def _explain_kinds(self) -> str:
        return explain_kinds(self._layouts.shapes, self.settings.accumulate_grad_batches, self.strategy.world_size)

    def _joint_key(self, key: Hashable, is_refused: bool) -> tuple[Hashable, bool]:
        """One key for the steps of all ranks, and whether any is refused. NCCL needs all to replay one capture."""
        digest = hashlib.blake2b(repr((self.strategy.global_rank, key)).encode(), digest_size=8).digest()
        refusals, changes, *joint = self.strategy.ranks.sum_on_host(
            is_refused, self._has_started_over, *struct.unpack("2I", digest)
        )
        self._has_started_over = False
        if changes:
            self._cases.forget(also_sightings=False)
        return tuple(joint), bool(refusals)

    def _are_all_ready(self, case: Case | None) -> bool:
        return self.strategy.reduce_boolean_decision(case is not None and case.is_trusted and case.graph is None)

    def _give_up(self) -> None:
        self._graphing.give_up(self.strategy.ranks.all_gather_object(self._graphing.obstacle))

    # The step

    def _take_real_step(self, case: Case | None, compute: Compute, batch: Any, window: Window) -> tuple[Any, Window]:
        graphing = self._graphing
        analysis = self._analysis
        graphing.has_stepped = True
        if graphing.is_on and analysis is not None and case is not None and (case.is_check_due or not case.is_trusted):
            result, graphing.obstacle = watch(
                self.run, graphing.graphs, analysis, self._calls, case, compute, batch, window
            )
            return result
        with self._calls.passing():
            result = compute(batch, window)
        if graphing.is_on and analysis is not None and (change := analysis.change()):
            try:
                self._start_over(change, is_inside=True)
            except Obstacle as obstacle:
                graphing.obstacle = obstacle
        return result

    def _capture(self, case: Case, compute: Compute, batch: Any, window: Window) -> bool:
        """Give the case a graph. Returns false if that failed, and left all as it was."""
        assert self._analysis is not None
        graphing = self._graphing
        is_compiled = self.settings.compile_options is not None
        self._is_capturing = True

        def capture(function: Callable[[], None]) -> Callable[[], None]:
            return timed(self.settings.profiler, "cuda_graph", graphing.graphs.capture(function))

        try:
            with torch.compiler.set_stance("fail_on_recompile") if is_compiled else nullcontext():
                graph = CapturedStep(
                    self.strategy,
                    capture,
                    compute,
                    (batch, window),
                    self._parameters,
                    self._incoming,
                    self._calls,
                    case,
                )
        except Exception as error:
            cause = error.__cause__ or error
            advice = "Take what raised out of the step."
            graphing.obstacle = Obstacle(
                f"capturing it raised {cause!r:.300}", advice, self._analysis.authors.origin(cause)
            )
            # A wrapper or a scaler may have stopped halfway, and after CUDA's own errors so may the allocator.
            is_intact = self.strategy.model is self.module and getattr(self.precision, "scaler", None) is None
            if not (is_intact and isinstance(error, CaptureFailed)):
                raise CudaGraphError(graphing.explain(graphing.obstacle, "Or use cuda_graph=False.")) from cause
            self._give_up()
            return False
        finally:
            self._is_capturing = False
        case.graph = graph
        if not graphing.has_captured:
            graphing.has_captured = True
            rank_zero_info("The training step now runs as a CUDA graph.")
        return True

    def _fused_update(self, optimizer: Optimizer, closure: Closure | None = None, **kwargs: Any) -> Any:
        is_wanted = self._graphing.fuses and self.has_stock_update and optimizer is self.optimizer
        if not (is_wanted and self._fused.is_possible):
            return self._own_update(optimizer, closure=closure, **kwargs)
        loss = closure() if closure else None  # first, as these optimizers would, and under the user's settings
        with self._fused.applied(self._is_capturing) if self._fused.is_possible else nullcontext():
            self._own_update(optimizer, closure=None, **kwargs)
        return loss
