"""The state of autograd's engine, and the order in which it runs the nodes of a graph."""

from collections.abc import Callable
from typing import Any

import torch


def in_backward() -> bool:
    """Whether this thread is in a backward pass, as when a layer is recomputed."""
    return torch._C._current_graph_task_id() != -1


def in_autograd_function() -> bool:
    """Whether this runs in the `forward` of an `autograd.Function`, such as a reentrant checkpoint.

    torch turns forward-mode gradients off in there, which `no_grad` does not.
    """
    return not torch._C._is_fwd_grad_enabled()


def innermost_checkpoint() -> object:
    """A value that changes when the code enters one of torch's activation checkpoints.

    One kind of checkpoint installs hooks for saved tensors, and the other is an `autograd.Function`.
    """
    return torch._C._autograd._top_saved_tensors_default_hooks(False), in_autograd_function()


def may_run_again() -> bool:
    """Whether this runs inside an activation checkpoint of either kind, or is run again by one."""
    if torch.is_inference_mode_enabled():
        return False
    return in_backward() or innermost_checkpoint() != (None, False)


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: call this when the pass is over. Callbacks run in the order of these calls."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def next_node_number() -> int:
    """The `node_number` that the next node of a graph will have."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def node_number(node: Any) -> int:
    """Each thread counts its nodes as it makes them. That of a leaf has the highest number there is."""
    return int(node._sequence_nr())


def set_node_number(node: Any, number: int) -> None:
    """Move a node in the backward pass. Of the nodes that are ready, autograd runs that with the highest number."""
    node._set_sequence_nr(number)
