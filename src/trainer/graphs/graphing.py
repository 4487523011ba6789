"""The `cuda_graph` flag: what rules it out from the start, and what one `fit` does about an obstacle."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from ...errors import CudaGraphError
from ...integrations.torch_internals import require
from ...plugins.cuda_graphs import CudaGraphs
from ...utils.messages import rank_zero_warn, unknown_choice
from ..loops.base_step import Step
from ..loops.fit import FitLoop, new_step
from ..loops.manual_step import ManualStep
from ..loops.step import AutomaticStep
from ..run.run import Run
from ..state.settings import Settings
from .cases import Cases
from .obstacle import Obstacle
from .step import GraphedStep


def check_flag(settings: Settings) -> None:
    """Raise if `cuda_graph` is not valid, or is true where no module could make it work."""
    if not isinstance(settings.cuda_graph, bool) and settings.cuda_graph != "auto":
        raise unknown_choice("cuda_graph", settings.cuda_graph, (True, "auto", False))
    if settings.cuda_graph is True and (obstacle := _obstacle_in_flags(settings)):
        Graphing(settings).give_up([obstacle])


def _graphs_of(settings: Settings) -> CudaGraphs | None:
    strategy = settings.strategy
    if strategy.accelerator:
        return strategy.accelerator.graphs(strategy.root_device)
    return None


def _obstacle_in_flags(settings: Settings) -> Obstacle | None:
    options = settings.compile_options or {}
    inductor = options.get("options") or {}
    if _graphs_of(settings) is None:
        return Obstacle(f"it runs on {settings.strategy.root_device.type!r}", "Use accelerator='cuda'.")
    if reason := settings.strategy.capture_obstacle():
        return Obstacle(reason, "Use one device, or strategy='ddp' with its default arguments.")
    if settings.strategy.activation_checkpointing_policy:
        return Obstacle("activation_checkpointing sets the random state from the host", "Remove that flag.")
    if settings.micro_batch_size is not None:
        return Obstacle("micro_batch_size splits each batch on the host", "Use accumulate_grad_batches.")
    if settings.detect_anomaly:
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

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.is_on = self.fuses = True
        self.has_stepped = self.has_captured = False
        self.obstacle: Obstacle | None = None
        self.cases = Cases()

    def new_step(self, run: Run) -> Step:
        """The step for the training loop."""
        self.cases.forget(also_sightings=True)
        if run.module.automatic_optimization and len(run.optimizers) > 1:
            if self.is_on:
                self.give_up([Obstacle("it steps several optimizers", "Use one, with a group for each setting.")])
            return AutomaticStep(run)
        if run.module.automatic_optimization:
            if self.fuses:
                return GraphedStep(run, self)
            return AutomaticStep(run)
        if self.is_on:
            cause = "under manual optimization the module's own Python decides what a step does"
            self.give_up([Obstacle(cause, "Use automatic optimization.")])
        return ManualStep(run)

    def give_up(self, obstacles: list[Obstacle | None], is_agreed: bool = True) -> None:
        """Raise for the first of the ranks' obstacles, or under `"auto"` warn and go on without graphs."""
        obstacle = next(filter(None, obstacles))
        self.is_on, self.fuses, self.obstacle = False, self.has_stepped, None
        self.cases.forget(also_sightings=True)
        if self._settings.cuda_graph is True:
            raise CudaGraphError(self.explain(obstacle, "With cuda_graph='auto', such a run goes on without graphs."))
        (rank_zero_warn if is_agreed else warnings.warn)(self.explain(obstacle, "Training goes on without graphs."))

    @staticmethod
    def explain(obstacle: Obstacle, consequence: str) -> str:
        """The message for an obstacle."""
        text = f"The training step cannot be a CUDA graph, because {obstacle.cause}. {obstacle.advice} {consequence}"
        if obstacle.place is None:
            return text
        return f"{text}\n{obstacle.place}"


@contextmanager
def graphing(settings: Settings, loop: FitLoop) -> Iterator[None]:
    """The context of a `fit` under `cuda_graph`, from before the module is wrapped."""
    state = Graphing(settings)
    graphs = _graphs_of(settings)
    obstacle = _obstacle_in_flags(settings)
    if obstacle or graphs is None:
        state.give_up([obstacle])
        yield
        return
    require("cuda_graph")
    loop.new_step = state.new_step
    state.graphs = graphs
    try:
        with graphs.running():
            yield
        if state.obstacle is not None:  # found in the last step
            state.give_up([state.obstacle], is_agreed=False)
    finally:
        loop.new_step = new_step
        state.cases.forget(also_sightings=True)  # frees the graphs' memory
