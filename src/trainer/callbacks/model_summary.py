"""The callback that shows the model before training."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

from ...errors import MisconfigurationException
from ...utils.messages import rank_zero_info
from ..profilers.summary import format_table, summarize, totals_lines
from .callback import Callback

if TYPE_CHECKING:
    from ..module import LightningModule
    from ..trainer import Trainer


class ModelSummary(Callback):
    """Shows a table of the layers when `fit` starts.

    Args:
        max_depth: How deep into nested modules the table goes: 0 for no table, -1 for all layers.
        summarize_kwargs: For a subclass's `summarize`.
    """

    def __init__(self, max_depth: int = 1, **summarize_kwargs: Any) -> None:
        if summarize_kwargs and type(self).summarize is ModelSummary.summarize:
            raise MisconfigurationException(
                f"ModelSummary has no use for {', '.join(summarize_kwargs)}. Leave it out, or override `summarize`."
            )
        self._max_depth = max_depth
        self._summarize_kwargs = summarize_kwargs

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._max_depth:
            summary = summarize(pl_module, self._max_depth)  # on all ranks, as a sharded forward pass needs them
            if trainer.is_global_zero:
                arguments: list[Any] = [summary.columns(), *summary.totals()]
                parameters = inspect.signature(self.summarize).parameters.values()
                has_place = sum(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters) != len(arguments) - 1
                flops: dict[str, Any] = {} if has_place else {"total_flops": arguments.pop()}
                show: Any = self.summarize
                show(*arguments, **flops, **self._summarize_kwargs)

    @staticmethod
    def summarize(
        summary_data: list[tuple[str, list[str]]],
        total_parameters: int,
        trainable_parameters: int,
        model_size: float,
        total_training_modes: dict[str, int],
        total_flops: int,
        **summarize_kwargs: Any,
    ) -> None:
        """Show the table. Override this to show it another way."""
        totals = totals_lines(total_parameters, trainable_parameters, model_size, total_training_modes, total_flops)
        rank_zero_info("\n" + format_table(summary_data, totals))
