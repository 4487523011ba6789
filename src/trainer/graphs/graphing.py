"""The `cuda_graph` flag: what rules it out from the start, and what one `fit` does about an obstacle."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ...errors import CudaGraphError
from ...plugins.cuda_graphs import CudaGraphs
from ...utils.messages import rank_zero_warn, unknown_choice
from ..loops.step import AutomaticStep, ManualStep, Step
from .cases import Cases
from .obstacle import Obstacle
from .step import GraphedStep

if TYPE_CHECKING:
    from ..trainer import Trainer


def check_flag(trainer: Trainer) -> None:
    """Raise if `cuda_graph` is not valid, or is true where no module could make it work."""
    if not isinstance(trainer.cuda_graph, bool) and trainer.cuda_graph != "auto":
        raise unknown_choice("cuda_graph", trainer.cuda_graph, (True, "auto", False))
    if trainer.cuda_graph is True and (obstacle := _obstacle_in_flags(trainer)):
        Graphing(trainer).give_up([obstacle])


def _graphs_of(trainer: Trainer) -> CudaGraphs | None:
    strategy = trainer.strategy
    return strategy.accelerator.graphs(strategy.root_device) if strategy.accelerator else None


def _obstacle_in_flags(trainer: Trainer) -> Obstacle | None:
    options = trainer.compile_options or {}
    inductor = options.get("options") or {}
    if _graphs_of(trainer) is None:
        return Obstacle(f"it runs on {trainer.strategy.root_device.type!r}", "Use accelerator='cuda'.")
    if reason := trainer.strategy.capture_obstacle():
        return Obstacle(reason, "Use one device, or strategy='ddp' with its default arguments.")
    if trainer.detect_anomaly:
        return Obstacle("detect_anomaly=True reads every gradient on the host", "Remove that flag.")
    if options.get("mode") in ("reduce-overhead", "max-autotune") or inductor.get("triton.cudagraphs"):
        advice = "Use compile=True, or the mode 'max-autotune-no-cudagraphs'."
        return Obstacle("this mode of compile makes CUDA graphs of its own", advice)
    return None


class Graphing:
    """The state of `cuda_graph` during one `fit`.

    Attributes:
        is_on: Whether graphs are still being used, or tried for.
        obstacle: One that was found and is yet to be told. That waits for the next step, when all ranks can hear it.
        fuses: Whether the optimizer runs fused. Once a step has, all do, or a resumed run would round differently.
    """

    graphs: CudaGraphs

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.is_on = self.fuses = True
        self.has_stepped = self.has_captured = False
        self.obstacle: Obstacle | None = None
        self.cases = Cases()

    def new_step(self) -> Step:
        """The step for the training loop."""
        self.cases.forget(also_sightings=True)
        if self._trainer.lightning_module.automatic_optimization:
            return GraphedStep(self._trainer, self) if self.fuses else AutomaticStep(self._trainer)
        if self.is_on:
            cause = "under manual optimization the module's own Python decides what a step does"
            self.give_up([Obstacle(cause, "Use automatic optimization.")])
        return ManualStep(self._trainer)

    def give_up(self, obstacles: list[Obstacle | None], is_agreed: bool = True) -> None:
        """Raise for the first of the ranks' obstacles, or under `"auto"` warn and go on without graphs."""
        obstacle = next(filter(None, obstacles))
        self.is_on, self.fuses, self.obstacle = False, self.has_stepped, None
        self.cases.forget(also_sightings=True)
        if self._trainer.cuda_graph is True:
            raise CudaGraphError(self.explain(obstacle, "With cuda_graph='auto', such a run goes on without graphs."))
        (rank_zero_warn if is_agreed else warnings.warn)(self.explain(obstacle, "Training goes on without graphs."))

    @staticmethod
    def explain(obstacle: Obstacle, consequence: str) -> str:
        """The message for an obstacle."""
        text = f"The training step cannot be a CUDA graph, because {obstacle.cause}. {obstacle.advice} {consequence}"
        return text if obstacle.place is None else f"{text}\n{obstacle.place}"


@contextmanager
def graphing(trainer: Trainer) -> Iterator[None]:
    """The context of a `fit` under `cuda_graph`, from before the module is wrapped."""
    run, graphs = Graphing(trainer), _graphs_of(trainer)
    obstacle = _obstacle_in_flags(trainer)
    if obstacle or graphs is None:
        run.give_up([obstacle])
        yield
        return
    run.graphs, trainer._graphing = graphs, run
    try:
        with graphs.running():
            yield
        if run.obstacle is not None:  # found in the last step
            run.give_up([run.obstacle], is_agreed=False)
    finally:
        trainer._graphing = None
        run.cases.forget(also_sightings=True)  # frees the graphs' memory
