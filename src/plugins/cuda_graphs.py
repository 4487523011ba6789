"""The CUDA calls behind `Trainer(cuda_graph=...)`. What may be captured, and when, is decided elsewhere."""

import functools
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..integrations.tensors import clear_cublas_workspaces

_WAIT_WARNING = "called a synchronizing CUDA operation"

capturing_streams: dict[torch.device, torch.cuda.Stream] = {}
"""The streams of the runs under `cuda_graph` that are going on."""


def take_over(tensor: torch.Tensor) -> torch.Tensor:
    """Make a batch that a loader's thread has put on the GPU, on the default stream, safe to use in such a run."""
    if (steps := capturing_streams.get(tensor.device)) is not None:
        steps.wait_stream(torch.cuda.default_stream(tensor.device))
        tensor.record_stream(steps)
    return tensor


@functools.cache  # cuBLAS keeps a workspace for every stream that it has seen
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class CudaGraphs:
    """Captures functions as CUDA graphs that share one memory pool.

    So what one graph wrote holds only until any of them is replayed.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._alive: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context of a whole run. The default stream cannot capture, and autograd remembers its streams."""
        outer = torch.cuda.current_stream(self.device)
        side = _side_stream(self.device)
        side.wait_stream(outer)
        is_outermost = self.device not in capturing_streams  # a hook may run a Trainer of its own
        capturing_streams[self.device] = side
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            if is_outermost:
                del capturing_streams[self.device]
            outer.wait_stream(side)
            for graph in list(self._alive):  # or else a traceback could keep one, and its memory, into the next run
                graph.reset()

    @contextmanager
    def noting_waits(self, note: Callable[[], None]) -> Iterator[None]:
        """Inside the block, call `note` from wherever this thread waits for the device."""
        mode = torch.cuda.get_sync_debug_mode()
        thread = threading.get_ident()
        with warnings.catch_warnings():
            show = warnings.showwarning

            def intercept(message: Warning | str, *details: Any, **more: Any) -> None:
                if _WAIT_WARNING not in str(message):
                    show(message, *details, **more)
                elif threading.get_ident() == thread:
                    note()

            warnings.showwarning = intercept
            warnings.filterwarnings("always", _WAIT_WARNING)
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            torch.cuda.set_sync_debug_mode(mode or "warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(mode)

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """Record the kernels that `function` launches, without running them. Returns the function that runs them."""
        graph = torch.cuda.CUDAGraph()
        sibling = next(iter(self._alive), None)  # a pool ends with its last graph
        pool = None if sibling is None else sibling.pool()
        # A loader's thread pins memory meanwhile, which the default mode takes for an error.
        capturing = torch.cuda.graph(graph, pool, _side_stream(self.device), capture_error_mode="thread_local")
        with warnings.catch_warnings(), _without_collecting(), _own_workspaces(), capturing:
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # a step may skip its batch
            function()
        self._alive.add(graph)
        return graph.replay


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Freeing an old graph would end a capture."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


@contextmanager
def _own_workspaces() -> Iterator[None]:
    """Make cuBLAS take its workspace from the graph's pool. Its usual one can be freed while the graph lives."""
    clear_cublas_workspaces()
    try:
        yield
    finally:
        clear_cublas_workspaces()
