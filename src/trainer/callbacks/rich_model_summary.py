"""The model's table, drawn with rich."""

from typing import Any

from ...errors import MisconfigurationException
from ...utils.keywords import takes_keywords
from ...utils.messages import import_extra
from ..profilers.summary import totals_lines
from .model_summary import ModelSummary


class RichModelSummary(ModelSummary):
    """As `ModelSummary`, drawn with rich. `summarize_kwargs` takes a `header_style`."""

    @takes_keywords({"header_style": str})
    def __init__(self, max_depth: int = 1, **summarize_kwargs: Any) -> None:
        import_extra("rich", "rich")
        unknown = summarize_kwargs.keys() - {"header_style"}
        if unknown and type(self).summarize is RichModelSummary.summarize:
            raise MisconfigurationException(f"RichModelSummary has no use for {', '.join(unknown)}. Leave it out.")
        super().__init__(max_depth, **summarize_kwargs)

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
        from rich import get_console
        from rich.table import Table
        from rich.text import Text

        titles, columns = zip(*summary_data, strict=True)
        table = Table(*titles, header_style=summarize_kwargs.get("header_style", "bold"))
        for row in zip(*columns, strict=True):
            table.add_row(*map(Text, row))
        totals = totals_lines(total_parameters, trainable_parameters, model_size, total_training_modes, total_flops)
        get_console().print(table, Text("\n".join(totals)))
