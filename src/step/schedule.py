"""The order of a pipeline stage's forward and backward passes."""

from collections.abc import Callable

from torch import Tensor

from ..parallel.pipeline.stage import Pipeline

Forward = Callable[[int], Tensor | None]
"""Runs the micro-batch with that index. On the last stage, it returns the loss as it counts, if there is one."""

Backward = Callable[[Tensor | None, bool], None]
"""Takes a loss, and whether this is the batch's last backward pass."""


def one_forward_one_backward(stage: Pipeline, count: int, forward: Forward, backward: Backward) -> None:
    """Run that many micro-batches. A stage holds the activations of no more of them than there are stages."""
    # Until the first gradients come back from the last stage, there is time for one forward pass for each later stage.
    ahead = min(stage.later_stages, count)
    for index in range(ahead):
        forward(index)
        stage.end_forward()

    for index in range(ahead, count):
        loss = forward(index)
        stage.end_forward()
        with stage.oldest_backward(loss) as due:
            backward(due, ahead == 0 and index == count - 1)

    for index in range(ahead):
        with stage.oldest_backward(None) as due:
            backward(due, index == ahead - 1)
