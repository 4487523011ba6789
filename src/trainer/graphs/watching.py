"""Taking a real step while looking for whatever a replay would get wrong."""

from contextlib import nullcontext
from typing import Any

from torch import Tensor

from ...plugins.cuda_graphs import CudaGraphs
from ...step.window import Window
from ..run.hooks import is_ours
from ..run.run import Run
from .analysis import Analysis
from .captured import Compute
from .cases import Case
from .host_calls import HostCalls
from .layout import Layout
from .obstacle import Obstacle, Place
from .trace import Trace, storages

_MOST_MISMATCHES = 2


def watch(
    run: Run,
    graphs: CudaGraphs,
    analysis: Analysis,
    calls: HostCalls,
    case: Case,
    compute: Compute,
    batch: Any,
    window: Window,
) -> tuple[tuple[Any, Window], Obstacle | None]:
    """Take a step, and bring `case` up to date. Returns what `compute` does, and an obstacle if there is one."""
    device = run.strategy.root_device
    start = Place.of(run.module.training_step)
    trace = Trace(device, analysis.authors)
    is_traced = not case.is_steady or case.is_trusted
    given = Layout(batch, device)
    passing = _passing_through(run, window)
    versions = [tensor._version for tensor in given.tensors]
    random_states = analysis.random_states()
    waits = graphs.noting_waits(trace.note_wait)
    with waits, calls.noting(trace) as returns, trace if is_traced else nullcontext():
        outputs, part = compute(batch, window)

    results = Layout(outputs, device)
    change = analysis.change()
    trace.note("the result of training_step", (results.key[1], results.tensors))
    obstacle = (
        analysis.draw_since(random_states) or trace.obstacle or (analysis.changed_inside(change) if change else None)
    )
    for index, tensor in enumerate(given.tensors):  # compiled code shows only the first, and `.data` only the second
        if tensor._version != versions[index] or trace.written.intersection(storages([tensor])):
            case.written.add(index)
    obstacle = obstacle or returns.misuse(trace) or _misused_data(run, batch, given, bool(case.written), results)
    trace.finish([*given.tensors, *results.tensors, *passing, *_passing_through(run, part), *returns.given])
    if obstacle is None and is_traced:
        obstacle = _compare(case, trace)
        case.trace = trace
        case.returns = returns.without_tensors()
    case.is_trusted |= not is_traced
    if obstacle is None:
        return (outputs, part), None
    caveat = f" This showed only in a later check, so up to {case.replays} replayed steps before it may be wrong."
    return (outputs, part), Obstacle(
        obstacle.cause, obstacle.advice + caveat * bool(case.replays), obstacle.place or start
    )


def _passing_through(run: Run, window: Window) -> list[Tensor]:
    """The tensors beside the batch that a graph is fed or hands on."""
    parameters = [*run.module.parameters(), *run.strategy.precision_plugin.main_params(run.optimizers[0])]
    held = [*window, *(parameter.grad for parameter in parameters)]
    return [each for each in held if isinstance(each, Tensor)]


def _compare(case: Case, trace: Trace) -> Obstacle | None:
    if case.trace is None:
        return None
    difference = trace.difference(case.trace)
    if difference is None:
        if case.is_steady:
            case.pass_check()
        case.is_steady = True
        return None
    case.mismatches += 1  # caches may need a step to settle
    if case.is_steady or case.mismatches >= _MOST_MISMATCHES:
        return difference
    return None


def _misused_data(run: Run, batch: Any, given: Layout, is_written: bool, results: Layout) -> Obstacle | None:
    if results.foreign:
        return Obstacle(f"training_step returns a {results.foreign[0]}", "Return only tensors, numbers and strings.")
    if is_written and len(set(storages(given.tensors))) < len(given.tensors):
        return Obstacle("it writes into a batch whose tensors share memory", "Clone the tensor first.")
    after = Layout(batch, run.strategy.root_device)
    is_rearranged = after.key != given.key or list(map(id, after.tensors)) != list(map(id, given.tensors))
    if is_rearranged and any(not is_ours(each) for each in run.hooks.on_train_batch_end):
        advice = "Change a copy, such as dict(batch), and return what the hook needs."
        return Obstacle(
            "it reshapes, adds, replaces or removes items of the batch, which on_train_batch_end gets", advice
        )
    return None
