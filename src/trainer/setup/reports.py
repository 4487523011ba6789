"""What a run tells loggers at its start, and the user at its end."""

from typing import Any

from ...errors import MisconfigurationException
from ...utils.secrets import without_secrets
from ..run.run import Run


def log_hyperparameters(run: Run) -> None:
    """Give the loggers the hyperparameters of the module and the data module, and the model's graph."""
    if not run.settings.loggers:
        return
    owners = [owner for owner in (run.module, run.settings.datamodule) if owner is not None]
    parts = [getattr(owner, "_hparams_initial", {}) for owner in owners if getattr(owner, "_log_hyperparams", False)]
    if not run.settings.enable_autolog_hparams:
        parts = []
    if len(parts) == 2:
        if clashing := [name for name in parts[0] if name in parts[1] and not _is_same(parts[0][name], parts[1][name])]:
            raise MisconfigurationException(
                f"The module and the data module have different values for the hyperparameters {clashing}, and loggers "
                "can show only one. Rename them, or call save_hyperparameters(logger=False) in one of the two."
            )
        parts = [{**parts[0], **parts[1]}]
    for logger in run.settings.loggers:
        if parts:
            logger.log_hyperparams(without_secrets(parts[0]))
        logger.log_graph(run.module)
        logger.save()


def _is_same(one: Any, other: Any) -> bool:
    return repr(one) == repr(other) or (one == other) is True  # arrays and tensors compare element by element


def print_results(results: list[dict[str, float]]) -> None:
    """Print the metrics of `validate` or `test`, with one column for each loader."""
    columns = [
        {name.partition("/dataloader_idx_")[0]: f"{value:.6g}" for name, value in each.items()} for each in results
    ]
    names = sorted({name for column in columns for name in column})
    if not names:
        return
    if len(columns) > 1:
        header = ["metric", *(f"loader {index}" for index in range(len(columns)))]
    else:
        header = ["metric", "value"]
    rows = [header, *([name, *(column.get(name, "") for column in columns)] for name in names)]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
