"""Reading the curves that the CSV and TensorBoard loggers wrote."""

import csv
import io
import os
import posixpath
import tempfile
from contextlib import suppress

from ..errors import MisconfigurationException
from ..utils import storage
from ..utils.messages import import_extra

Curves = dict[str, list[tuple[int, float]]]
"""For each metric, its steps and values."""


def read_runs(paths: list[str]) -> dict[str, Curves]:
    """The curves of every run in or below these paths, by the part of its path that tells it from the others."""
    runs: dict[str, Curves] = {}
    for path in map(storage.absolute, paths):
        filesystem = storage.get_filesystem(path)
        found = dict[str, Curves]()
        if storage.exists(path):
            for file in filesystem.find(path):
                folder, name = posixpath.split(file)
                if name == "metrics.csv" or ".tfevents." in name:
                    read = _read_csv if name == "metrics.csv" else _read_events
                    for metric, points in read(filesystem.cat_file(file)).items():
                        found.setdefault(folder, {}).setdefault(metric, []).extend(points)
        if not found:
            raise MisconfigurationException(
                f"{path} holds no logged values. Give a folder with a metrics.csv or TensorBoard files in or below it."
            )
        runs |= found
    common = posixpath.commonpath([posixpath.dirname("/" + folder.lstrip("/")) for folder in runs]).strip("/")
    return {folder.strip("/").removeprefix(common).strip("/"): curves for folder, curves in runs.items()}


def _read_csv(content: bytes) -> Curves:
    curves: Curves = {}
    for row in csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")):
        for name in (name for name in row if name != "step"):
            with suppress(ValueError, TypeError, KeyError):  # an empty cell, text, or a row that a kill cut short
                point = int(float(row["step"])), float(row[name])
                curves.setdefault(name.removeprefix("'"), []).append(point)
    return curves


def _read_events(content: bytes) -> Curves:
    loaders = import_extra("tensorboard.backend.event_processing.event_file_loader", "tensorboard")
    curves: Curves = {}
    with tempfile.TemporaryDirectory() as folder:
        with open(path := os.path.join(folder, "events"), "wb") as file:
            file.write(content)
        for event in loaders.LegacyEventFileLoader(path).Load():
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    curves.setdefault(value.tag, []).append((event.step, value.simple_value))
    return curves
