"""The profiler that records each operator, and writes a trace."""

import os
import shutil
import tempfile
from typing import Any

import torch
from torch import nn
from torch.autograd.profiler_util import EventList, FunctionEventAvg

from ...utils.keywords import keywords_of, takes_keywords
from ...utils.messages import rank_zero_info, unknown_choice
from ...utils.storage import Path, atomic_write
from .profiler import Profiler

_STEPS = ("forward", "validation_step", "test_step", "predict_step")
_DEFAULT_STEPS = 5


class PyTorchProfiler(Profiler):
    """Runs `torch.profiler`, by default from the start of a run to the end of its fifth step.

    Args:
        dirpath: The folder for the traces and the report's file. By default `trainer.log_dir`.
        filename: With this, the report goes to a file instead of the screen.
        group_by_input_shapes: Whether the table tells an operator's calls apart by their shapes.
        emit_nvtx: Whether to mark operators for Nsight instead of recording them.
        export_to_chrome: Whether to write a `.pt.trace.json` for Perfetto.
        row_limit: The rows of the table, or -1 for all.
        sort_by_key: The column to sort by, such as `"self_cpu_time_total"`.
        record_module_names: Whether the trace shows the module that each operator ran in.
        table_kwargs: For the table's `table(...)`.
        profiler_kwargs: For `torch.profiler.profile`, such as a `schedule`. Each batch is a step of it.
    """

    @takes_keywords(keywords_of(torch.profiler.profile))
    def __init__(
        self,
        dirpath: Path | None = None,
        filename: str | None = None,
        group_by_input_shapes: bool = False,
        emit_nvtx: bool = False,
        export_to_chrome: bool = True,
        row_limit: int = 20,
        sort_by_key: str | None = None,
        record_module_names: bool = True,
        table_kwargs: dict[str, Any] | None = None,
        **profiler_kwargs: Any,
    ) -> None:
        super().__init__(dirpath, filename)
        keys = [name for name in dir(FunctionEventAvg()) if name == "count" or "time" in name or "usage" in name]
        if sort_by_key is not None and sort_by_key.replace("cuda", "device") not in keys:
            raise unknown_choice("sort_by_key", sort_by_key, keys)
        self._by_shapes = group_by_input_shapes
        self._emit_nvtx = emit_nvtx
        self._export_to_chrome = export_to_chrome
        self._record_module_names = record_module_names
        self._profiler_kwargs = profiler_kwargs
        self._table_kwargs = {
            "sort_by": sort_by_key or "cpu_time_total",
            "row_limit": row_limit,
            **(table_kwargs or {}),
        }
        self._reset()

    def _reset(self) -> None:
        self.profiler: Any = None
        self.function_events: EventList | None = None
        self._ranges: list[tuple[object, Any]] = []
        self._module_hooks: list[Any] = []
        self._is_over = False
        self._steps = self._traces = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"profiler": None, "function_events": None, "_ranges": [], "_module_hooks": []}

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        super().setup(stage, local_rank, log_dir)
        self._reset()

    def _begin(self) -> None:
        options = {"record_shapes": self._by_shapes, **self._profiler_kwargs, "on_trace_ready": self._collect}
        if self._emit_nvtx:
            self.profiler = torch.autograd.profiler.emit_nvtx(record_shapes=options["record_shapes"])
        else:
            self.profiler = torch.profiler.profile(**options)
        self.profiler.__enter__()
        if self._record_module_names:
            self._module_hooks = [
                nn.modules.module.register_module_forward_pre_hook(self._enter_module),
                nn.modules.module.register_module_forward_hook(self._leave_module, always_call=True),
            ]

    def _end(self) -> None:
        for hook in self._module_hooks:
            hook.remove()
        while self._ranges:
            self._leave(self._ranges[-1][0])
        if self.profiler is not None and not self._is_over:
            self._is_over = True
            self.profiler.__exit__(None, None, None)

    def _enter(self, key: object, label: str) -> None:
        self._ranges.append((key, torch.profiler.record_function(label).__enter__()))

    def _leave(self, key: object) -> None:
        for index in reversed(range(len(self._ranges))):
            if self._ranges[index][0] == key:
                self._ranges.pop(index)[1].__exit__(None, None, None)
                return

    def _enter_module(self, module: nn.Module, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._enter(id(module), f"[module]{type(module).__name__}")

    def _leave_module(self, module: nn.Module, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._leave(id(module))

    def start(self, action_name: str) -> None:
        if self.profiler is None:
            self._begin()
        # A training step lasts until the next batch is fetched, so that its backward pass and update belong to it.
        if self._stage == "fit":
            begins_step = action_name == "train_dataloader_next"
        else:
            begins_step = action_name in _STEPS
        if begins_step and not self._is_over and not self._emit_nvtx:
            if self._steps == _DEFAULT_STEPS and "schedule" not in self._profiler_kwargs:
                self._end()
            elif self._steps:
                self.profiler.step()
            self._steps += 1
        if not self._is_over:
            self._enter(action_name, action_name)

    def stop(self, action_name: str) -> None:
        self._leave(action_name)

    def _collect(self, profile: Any) -> None:
        self.function_events = profile.events()
        if handler := self._profiler_kwargs.get("on_trace_ready"):
            handler(profile)
        elif self._export_to_chrome:
            self._traces += 1
            path = self._path(f"{self.filename or 'trace'}-{self._traces}", ".pt.trace.json")
            with tempfile.TemporaryDirectory() as folder:
                profile.export_chrome_trace(local := os.path.join(folder, "trace.json"))
                with open(local, "rb") as source, atomic_write(path) as file:
                    shutil.copyfileobj(source, file)
            rank_zero_info(f"The trace is in {path}.")

    def summary(self) -> str:
        self._end()
        if not self.function_events:
            return ""
        return str(self.function_events.key_averages(self._by_shapes).table(**self._table_kwargs))

    def teardown(self, stage: str | None) -> None:
        self._end()
