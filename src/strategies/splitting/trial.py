"""A first pass of the step on all stages together, which shows whether the model can be cut."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...errors import MisconfigurationException, RankError
from ...utils.elsewhere import Elsewhere
from ...utils.nesting import map_nested, tensors_by_place
from ...utils.random_state import isolate_rng
from ...utils.replacing import replacing
from ..sharded.recomputing import keeping_results
from .blocks import Stages
from .probing import next_node_number, nodes_behind, refuse_together


def out_of_order(name: str) -> MisconfigurationException:
    """The error for a block that runs when it is not its turn."""
    return MisconfigurationException(
        f"{name} runs twice in a step, or out of turn. A pipeline needs each block to run once, in the order of their "
        "list. Join the inputs into one batch and call the model once, or use another strategy."
    )


class Trial:
    """Each layer's output starts a new autograd graph here, so that the graph tells who uses it."""

    def __init__(self, stages: Stages, names: dict[nn.Module, str], stage: int, group: Any) -> None:
        self._stages, self._names, self._stage, self._group = stages, names, stage, group
        self._has_failed = False
        self._blocks = list(stages.blocks)
        self._ran = self._start = 0
        self._made_by: dict[Tensor, nn.Module] = {}
        self._inside: list[tuple[int, int, nn.Module]] = []
        self._faults: list[str] = []

    def enter(self, layer: nn.Module, arguments: Any) -> None:
        """Before a block or an embedding, or its stand-in."""
        if layer in self._stages.blocks:
            if self._blocks[self._ran : self._ran + 1] != [layer]:
                raise out_of_order(self._names[layer])
            if not torch._C._is_fwd_grad_enabled():  # as inside an autograd function
                raise MisconfigurationException(
                    f"{self._names[layer]} runs inside a reentrant checkpoint, which hides its output from the "
                    "pipeline. Pass use_reentrant=False there, or use the flag activation_checkpointing."
                )
            self._ran += 1
        self._check_uses(arguments, self._names[layer], self._stages.layers[layer])
        self._start = next_node_number()

    def leave(self, layer: nn.Module, output: Any) -> Any:
        """After it. Returns what takes the place of its output."""
        self._inside.append((self._start, next_node_number(), layer))

        def anew(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor.detach().clone()
            leaf = tensor.new_zeros((), requires_grad=True)  # or each stage would keep the outputs of all blocks
            self._made_by[leaf] = layer
            return tensor.detach() + leaf

        return map_nested(output, Tensor, anew)

    def _check_uses(self, values: Any, user: str, stage: int) -> None:
        layers, start = self._stages.layers, self._stages.starts[stage]
        for node in nodes_behind([each for _, each in tensors_by_place(values)]):
            maker = self._made_by.get(node.variable) if hasattr(node, "variable") else None
            if maker is not None and layers[maker] != stage and not (start and maker is self._blocks[start - 1]):
                self._faults.append(
                    f"The output of {self._names[maker]} skips over a cut of the pipeline: {user} uses it, on stage "
                    f"{stage}. Only the output of a stage's last block crosses the cut after it. Have the blocks pass "
                    "the tensor on, or move the cut with pipeline_cuts."
                )
            self._faults += [self._side_loss(each) for a, b, each in self._inside if a <= node._sequence_nr() < b]

    def _side_loss(self, block: nn.Module) -> str:
        return (
            f"The step uses a value from inside {self._names[block]}, such as a side loss, which the other stages of "
            "the pipeline do not have. Have each block take the sum so far and return it with its output, or use "
            "another strategy."
        )

    def _kept_values(self) -> list[str]:
        """For a step that has failed: it may have looked for what a block of another stage keeps."""
        return [
            self._side_loss(block)
            for start, stop, block in self._inside
            for each in block.modules()
            for _, tensor in tensors_by_place({key: value for key, value in vars(each).items() if key[0] != "_"})
            if tensor.grad_fn is not None and start <= tensor.grad_fn._sequence_nr() < stop
        ]

    def agree(self, error: Exception | None = None) -> None:
        """Where the stages meet, raise on all if the step has failed on one."""
        refusal = str(error) if isinstance(error, MisconfigurationException) else None
        reports: list[Any] = [None] * self._group.size()
        dist.all_gather_object(reports, (error and repr(error), refusal, self._kept_values()[:1]), self._group)
        failures, refusals, kept = zip(*reports, strict=True)
        self._has_failed = any(failures)
        is_anywhere = len(set(failures)) == 1 and not isinstance(error, AttributeError)  # not due to the cuts
        causes = [*filter(None, refusals), *(() if is_anywhere else chain(*kept))]
        if self._has_failed and causes:
            raise MisconfigurationException(causes[0]) from error
        if self._has_failed:
            raise error or RankError(f"On another stage of the pipeline: {next(filter(None, failures))}")

    def run(self, root: nn.Module, step: Callable[[], Any], strategy: Any) -> None:
        """Raise on all ranks if one finds a fault."""
        with ExitStack() as stack:
            stack.enter_context(isolate_rng())
            for each in root.modules():
                own = {name: buffer for name, buffer in each.named_buffers(recurse=False) if type(buffer) is Tensor}
                stack.enter_context(replacing(each._buffers, **{name: buffer.clone() for name, buffer in own.items()}))
                stack.enter_context(keeping_results(vars(each)))
            try:
                output = step()
            except Exception as error:
                if not self._has_failed:
                    self.agree(error)
                raise
            self.agree()
            loss = output.get("loss") if isinstance(output, Mapping) else output
            self._check_uses(loss, "the loss", len(self._stages.starts) - 1)
        if self._ran < len(self._blocks):
            self._faults.append(
                f"The step does not run {self._names[self._blocks[self._ran]]}, but a pipeline needs each block to run "
                "once. Run the model on every batch, or name the list of its blocks with blocks=."
            )
        if isinstance(loss, Elsewhere) and self._stage == len(self._stages.starts) - 1:
            self._faults.append(str(loss.refusal()))
        refuse_together(next(iter(self._faults), None), strategy.host_group)
