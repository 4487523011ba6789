"""`torch.compile`: for the `compile` flag, and for modules that the user passed through it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ...errors import MisconfigurationException
from ...integrations.compiler import compiled_in_place, compiled_like
from ...integrations.replacing import replacing
from ...integrations.torch_internals import require
from ...strategies import Strategy
from ...utils.messages import unknown_choice
from ..module import LightningModule
from ..run.run import Run

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def compile_options(given: object, strategy: Strategy) -> dict[str, Any] | None:
    """The arguments of `torch.compile` that `compile=` stands for, or `None` for no compiling."""
    if not isinstance(given, bool | Mapping | None):
        raise MisconfigurationException(
            f"compile={given!r} is not valid. Give True, False, or arguments of torch.compile such as "
            "{'mode': 'max-autotune'}."
        )
    if given is None or given is False:
        return None
    if not strategy.plan.allows_compiling:
        raise MisconfigurationException(f"{type(strategy).__name__} cannot run compiled. Use 'ddp', or compile=False.")
    options = {} if given is True else dict(given)
    known = list(inspect.signature(torch.compile).parameters)[1:]
    for name in options.keys() - known:
        raise unknown_choice("compile: option", name, known)
    plan = strategy.language_model_plan
    if options.get("fullgraph") and (plan.fused_loss or plan.skip_padding):
        raise MisconfigurationException(
            "fused_loss and skip_padding run between compiled graphs, which fullgraph=True forbids. Leave that out."
        )
    return options


@contextmanager
def compiled(run: Run, model: Any) -> Iterator[None]:
    """Run compiled inside the block, as far as the flag or a wrapper around `model` asks for it."""
    module = run.module
    strategy = run.strategy
    options = run.settings.compile_options
    if module is not model:
        require("Compiling")
    with ExitStack() as stack:

        def replace(owner: object, name: str, value: Any) -> None:
            stack.enter_context(replacing(vars(owner), **{name: value}))

        if module is not model:
            stack.enter_context(compiled_like(module, model))
        if options is None:
            pass
        elif blocks := strategy.placed.blocks_to_compile():
            for block in blocks:  # only `forward`, so that the hooks that gather its parameters stay outside
                replace(block, "forward", torch.compile(block.forward, **options))
        elif not module.automatic_optimization:  # the step itself calls backward and the optimizers
            for part in _callable_parts(module):
                stack.enter_context(compiled_in_place(part, options))
        else:
            steps = {name: _logging_afterwards(run, torch.compile(getattr(module, name), **options)) for name in _STEPS}
            replace(strategy.placed, "replaced_steps", steps)
        yield


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost submodules that have parameters and a `forward`."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict | LightningModule):
            yield from _callable_parts(child)
        elif any(True for _ in child.parameters()):
            yield child


def _logging_afterwards(run: Run, step: Callable[..., Any]) -> Callable[..., Any]:
    """`self.log` only appends to a list during the step. That is all of it that the compiler has to follow."""
    held: list[tuple[Any, ...]] = []
    loggers = [vars(each) for each in run.module.modules() if isinstance(each, LightningModule)]

    def step_and_log(*args: Any) -> Any:
        for attributes in loggers:
            attributes["_held_logs"] = held
        try:
            output = step(*args)
            for call in held:
                run.metrics.log(*call)
            return output
        finally:
            held.clear()
            for attributes in loggers:
                attributes["_held_logs"] = None

    return step_and_log
