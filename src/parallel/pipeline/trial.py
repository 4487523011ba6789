"""A pass of the step on all stages together, which shows whether the model can be cut into stages."""

import bisect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...errors import MisconfigurationException, RankError
from ...integrations.autograd import next_node_number, node_number
from ...integrations.loss_graph import nodes_behind
from ...integrations.replacing import replacing
from ...utils.elsewhere import Elsewhere
from ...utils.nesting import map_nested, tensors_by_place
from ...utils.random_state import isolate_rng
from ..blocks import Stages
from ..recompute.recomputing import keeping_results


def out_of_order(name: str) -> MisconfigurationException:
    """The error for a block that runs when it is not its turn."""
    return MisconfigurationException(
        f"{name} runs twice in a step, or out of turn. A pipeline needs each block to run once, in the order of their "
        "list. Join the inputs into one batch and call the model once, or use another strategy."
    )


def side_loss(name: str) -> str:
    """The refusal of a step that reaches into a block."""
    return (
        f"The step uses a value from inside {name}, such as a side loss, which the other stages of the pipeline do "
        "not have. Have each block take the sum so far and return it with its output, or use another strategy."
    )


def keeps_results(block: nn.Module, since: int) -> bool:
    """Whether an attribute inside the block holds a tensor whose graph node has at least that number."""
    for layer in block.modules():
        public = {key: value for key, value in vars(layer).items() if not key.startswith("_")}
        for _, tensor in tensors_by_place(public):
            if tensor.grad_fn is not None and node_number(tensor.grad_fn) >= since:
                return True
    return False


@contextmanager
def isolated(root: nn.Module) -> Iterator[None]:
    """The context of trials: they leave no random draws, changes of buffers or side losses behind."""
    with ExitStack() as stack:
        stack.enter_context(isolate_rng())
        for each in root.modules():
            own = {name: buffer for name, buffer in each.named_buffers(recurse=False) if type(buffer) is Tensor}
            stack.enter_context(replacing(each._buffers, **{name: buffer.clone() for name, buffer in own.items()}))
            stack.enter_context(keeping_results(vars(each)))
        yield


class TrialResult(NamedTuple):
    """What this rank has seen.

    Attributes:
        loss: What the step has returned.
        last_output: The first floating-point tensor from the last block, or from the output layer after it.
        faults: Why the model cannot be cut.
    """

    loss: Tensor | None
    last_output: Tensor | None
    faults: list[str]


class Trial:
    """Each layer's output starts a new autograd graph here, so that the graph tells who uses it."""

    def __init__(self, stages: Stages, names: dict[nn.Module, str], stage: int, group: Any) -> None:
        self._stages = stages
        self._names = names
        self._stage = stage
        self._group = group
        self._has_failed = False
        self._blocks = list(stages.blocks)
        self._ran = self._start = 0
        self._made_by: dict[Tensor, nn.Module] = {}
        self._inside: list[tuple[int, int, nn.Module]] = []  # the numbers of the nodes that each layer has made
        self._last_output: Tensor | None = None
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

        output = map_nested(output, Tensor, anew)
        self._last_output = next((each for _, each in tensors_by_place(output) if each.is_floating_point()), None)
        return output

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
            number = node_number(node)
            index = bisect.bisect_right(self._inside, number, key=lambda span: span[0]) - 1
            if index >= 0 and number < self._inside[index][1]:
                self._faults.append(side_loss(self._names[self._inside[index][2]]))

    def agree(self, error: Exception | None = None) -> None:
        """Where the stages meet, raise on all if the step has failed on one."""
        refusal = str(error) if isinstance(error, MisconfigurationException) else None
        missing = error.name if isinstance(error, AttributeError) else None
        failures, refusals, missed = zip(*self._of_all_stages((error and repr(error), refusal, missing)), strict=True)
        self._has_failed = any(failures)
        if not self._has_failed:
            return
        # The step may have looked for what a block of another stage keeps.
        kept = [
            side_loss(self._names[block])
            for start, _, block in self._inside
            if keeps_results(block, start) or any(name in vars(layer) for layer in block.modules() for name in missed)
        ]
        kept = list(chain(*self._of_all_stages(kept[:1])))
        is_anywhere = len(set(failures)) == 1 and not isinstance(error, AttributeError)  # not due to the cuts
        causes = [*filter(None, refusals), *(() if is_anywhere else kept)]
        if causes:
            raise MisconfigurationException(causes[0]) from error
        raise error or RankError(f"On another stage of the pipeline: {next(filter(None, failures))}")

    def _of_all_stages(self, report: Any) -> list[Any]:
        reports = [report] * self._group.size()
        dist.all_gather_object(reports, report, self._group)
        return reports

    def run(self, step: Callable[[], Tensor | None]) -> TrialResult:
        """An error of the step is raised on all stages."""
        try:
            loss = step()
        except Exception as error:
            if not self._has_failed:
                self.agree(error)
            raise
        self.agree()
        last_stage = len(self._stages.starts) - 1
        self._check_uses(loss, "the loss", last_stage)
        if self._ran < len(self._blocks):
            self._faults.append(
                f"The step does not run {self._names[self._blocks[self._ran]]}, but a pipeline needs each block to run "
                "once. Run the model on every batch, or name the list of its blocks with blocks=."
            )
        if isinstance(loss, Elsewhere) and self._stage == last_stage:
            self._faults.append(str(loss.refusal()))
        last_output, self._last_output = self._last_output, None  # this object may wait for the garbage collector
        return TrialResult(loss, last_output, self._faults)
