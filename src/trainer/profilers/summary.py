"""The table of a model's layers."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ...errors import MisconfigurationException
from ...integrations.compiler import is_scripted
from ...utils.modes import undisturbed

if TYPE_CHECKING:
    from ..module import LightningModule

UNKNOWN_SIZE = "?"


def get_human_readable_count(number: float) -> str:
    """A count with a letter for thousands, millions and so on, as in `1.2 M`."""
    for power, letter in ((12, "T"), (9, "B"), (6, "M"), (3, "K")):
        if (scaled := number / 10**power) >= 0.9995:
            if scaled < 99.95:
                return f"{scaled:.1f} {letter}"
            return f"{scaled:,.0f} {letter}"
    return str(int(number))


def _materialized(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter for parameter in parameters if not nn.parameter.is_lazy(parameter)]


def _count(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in _materialized(parameters))


def shape_of(value: Any) -> Any:
    """The shape of a tensor, or those of a list of them, as the table has it."""
    if isinstance(value, list | tuple):
        return [shape_of(each) for each in value]
    if hasattr(value, "shape"):
        return list(value.shape)
    return UNKNOWN_SIZE


class ModelSummary:
    """Each layer's type, size and mode. With an `example_input_array`, also its shapes and FLOPs. Print it.

    Args:
        model: The module to describe.
        max_depth: How deep into nested modules the table goes: 0 for no layers, -1 for all.
    """

    def __init__(self, model: LightningModule, max_depth: int = 1) -> None:
        if not isinstance(max_depth, int) or max_depth < -1:
            raise MisconfigurationException(f"max_depth={max_depth!r} must be a depth from 0 up, or -1 for all layers.")
        self._model = model
        self.named_modules = [
            (name, module)
            for name, module in model.named_modules()
            if name and (max_depth == -1 or name.count(".") < max_depth)
        ]
        self.layer_names = [name for name, _ in self.named_modules]
        self.layer_types = [type(module).__name__ for _, module in self.named_modules]
        self.training_modes = [module.training for _, module in self.named_modules]
        self.in_sizes: list[Any] = [UNKNOWN_SIZE] * len(self.named_modules)
        self.out_sizes: list[Any] = [UNKNOWN_SIZE] * len(self.named_modules)
        self.total_flops = 0
        self._flops = [0] * len(self.named_modules)
        self._has_example = getattr(model, "example_input_array", None) is not None
        if self._has_example:
            self._run_example()

        parameters = _materialized(model.parameters())
        modes = [module.training for module in model.modules() if module is not model]
        self.param_nums = [_count(module.parameters()) for _, module in self.named_modules]
        self.total_layer_params = sum(self.param_nums)
        self.total_parameters = _count(parameters)
        self.trainable_parameters = _count(each for each in parameters if each.requires_grad)
        self.model_size = sum(each.numel() * each.element_size() for each in parameters) / 1e6
        self.total_training_modes = {"train": sum(modes), "eval": len(modes) - sum(modes)}

    def _run_example(self) -> None:
        from torch.utils.flop_counter import FlopCounterMode

        model = self._model
        trainer = self._model._trainer
        args, kwargs = model._example_inputs(None)
        counter = FlopCounterMode(display=False)

        def watch(index: int, module: nn.Module) -> None:
            def before(*_: Any) -> None:
                self._flops[index] -= counter.get_total_flops()

            def after(_: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
                self._flops[index] += counter.get_total_flops()
                self.in_sizes[index] = shape_of(inputs[0] if len(inputs) == 1 else inputs)
                self.out_sizes[index] = shape_of(output)

            stack.enter_context(module.register_forward_pre_hook(before))
            stack.enter_context(module.register_forward_hook(after))

        with ExitStack() as stack:
            if trainer is not None:
                stack.enter_context(trainer.strategy.placed.sync.evaluating())
                stack.enter_context(trainer.precision_plugin.forward_context())
                args, kwargs = trainer.precision_plugin.convert_input((args, kwargs))
            stack.enter_context(undisturbed(model))
            if all(type(each) is nn.Parameter for each in model.parameters()):  # shards would count a part only
                stack.enter_context(counter)
            for index, (_, module) in enumerate(self.named_modules):
                if not is_scripted(module):
                    watch(index, module)
            model(*args, **kwargs)
        self.total_flops = counter.get_total_flops()

    def columns(self) -> list[tuple[str, list[str]]]:
        """The table, as each column's title and cells."""
        columns: dict[str, Iterable[object]] = {
            " ": range(len(self.layer_names)),
            "Name": self.layer_names,
            "Type": self.layer_types,
            "Params": map(get_human_readable_count, self.param_nums),
            "Mode": ("train" if is_training else "eval" for is_training in self.training_modes),
        }
        if self.total_flops:
            columns["FLOPs"] = map(get_human_readable_count, self._flops)
        if self._has_example:
            columns |= {"In sizes": self.in_sizes, "Out sizes": self.out_sizes}
        return [(title, [str(cell) for cell in cells]) for title, cells in columns.items()]

    def totals(self) -> tuple[int, int, float, dict[str, int], int]:
        """The figures below the table, in the order that `totals_lines` takes them."""
        return (
            self.total_parameters,
            self.trainable_parameters,
            self.model_size,
            self.total_training_modes,
            self.total_flops,
        )

    def __repr__(self) -> str:
        return format_table(self.columns(), totals_lines(*self.totals()))


def totals_lines(total: int, trainable: int, megabytes: float, modes: dict[str, int], flops: int) -> list[str]:
    """The lines below the table."""
    figures = {
        "Trainable params": get_human_readable_count(trainable),
        "Non-trainable params": get_human_readable_count(total - trainable),
        "Total params": get_human_readable_count(total),
        "MB of params": f"{megabytes:,.3f}",
        "Modules in train mode": modes["train"],
        "Modules in eval mode": modes["eval"],
    }
    if flops:
        figures["FLOPs of the example's forward pass"] = get_human_readable_count(flops)
    return [f"{figure:<10}{label}" for label, figure in figures.items()]


def format_table(columns: list[tuple[str, list[str]]], footer: list[str]) -> str:
    """Columns and the lines below them as text."""
    padded = [[cell.ljust(max(map(len, [title, *cells]))) for cell in [title, *cells]] for title, cells in columns]
    header, *rows = (" | ".join(row) for row in zip(*padded, strict=True))
    rule = "-" * len(header)
    return "\n".join(line.rstrip() for line in [header, rule, *rows, rule, *footer])


def summarize(lightning_module: LightningModule, max_depth: int = 1) -> ModelSummary:
    """The table of a module's layers, down to `max_depth`."""
    return ModelSummary(lightning_module, max_depth)
