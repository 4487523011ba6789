"""A pass of the step on all stages together, which shows whether the model can be cut into stages."""

import bisect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ...errors import MisconfigurationException, RankError
from ...integrations.autograd import in_autograd_function, next_node_number, node_number
from ...integrations.loss_graph import nodes_behind
from ...integrations.modules import buffer_dict
from ...integrations.replacing import replacing
from ...utils.nesting import map_nested, tensors_by_place
from ...utils.placeholder import Placeholder
from ...utils.random_state import isolate_rng
from ..blocks import Stages
from ..recompute.recomputing import keeping_results
from . import refusals

T = TypeVar("T")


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
    """The context of trials: they leave no random draws, changes of buffers or auxiliary losses behind."""
    with ExitStack() as stack:
        stack.enter_context(isolate_rng())
        for each in root.modules():
            own = {name: buffer for name, buffer in each.named_buffers(recurse=False) if type(buffer) is Tensor}
            stack.enter_context(replacing(buffer_dict(each), **{name: buffer.clone() for name, buffer in own.items()}))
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


class _Span(NamedTuple):
    """The numbers of the graph nodes that a layer has made."""

    start: int
    stop: int
    layer: nn.Module


class _Failure(NamedTuple):
    """What a stage tells the others of an error in its step."""

    description: str
    refusal: str | None
    missing_attribute: str | None

    @classmethod
    def of(cls, error: Exception) -> "_Failure":
        if isinstance(error, MisconfigurationException):
            return cls(repr(error), str(error), None)
        if isinstance(error, AttributeError):
            return cls(repr(error), None, error.name)
        return cls(repr(error), None, None)


class Trial:
    """Watches a joint pass. Each layer's output starts a new autograd graph, so that the graph tells who uses it.

    Args:
        stage: This one's index.
        group: All stages, over gloo.
        keeps_shape: Where to note whether a block's output has the shapes of the one before it.
    """

    def __init__(self, stages: Stages, stage: int, group: ProcessGroup, keeps_shape: dict[nn.Module, bool]) -> None:
        self._stages = stages
        self._names = stages.names
        self._stage = stage
        self._group = group
        self._keeps_shape = keeps_shape
        self._next_index = [0] * len(stages.lists)
        self._latest_shapes: list[object] = [None] * len(stages.lists)
        self._first_node = 0
        self._spans: list[_Span] = []
        self._made_by: dict[Tensor, nn.Module] = {}
        self._last_output: Tensor | None = None
        self._faults: list[str] = []
        self._has_failed = False

    def run(self, step: Callable[[], Tensor | None]) -> TrialResult:
        """An error of the step is raised on all stages."""
        try:
            loss = step()
        except Exception as error:
            if not self._has_failed:  # else it is the error that all stages have just agreed on
                self.raise_if_any_failed(error)
            raise
        self.raise_if_any_failed()
        last_stage = self._stages.count - 1
        self._check_uses(loss, "the loss", last_stage)
        self._check_all_blocks_ran()
        if isinstance(loss, Placeholder) and self._stage == last_stage:
            self._faults.append(str(loss.refusal()))
        result = TrialResult(loss, self._last_output, self._faults)
        self._last_output = None  # this object may wait for the garbage collector
        return result

    def before_layer(self, layer: nn.Module, arguments: object) -> None:
        """Before a block or an embedding, of whichever stage."""
        if layer in self._stages.positions:
            list_index, index = self._stages.positions[layer]
            if index != self._next_index[list_index]:
                raise refusals.out_of_order(self._names[layer])
            if in_autograd_function():
                raise MisconfigurationException(
                    f"{self._names[layer]} runs inside a reentrant checkpoint, which hides its output from the "
                    "pipeline. Pass use_reentrant=False there, or use the flag activation_checkpointing."
                )
            self._next_index[list_index] += 1
        self._check_uses(arguments, self._names[layer], self._stages.layers[layer])
        self._first_node = next_node_number()

    def after_layer(self, layer: nn.Module, output: object) -> object:
        """Returns what the step gets as the layer's output."""
        self._spans.append(_Span(self._first_node, next_node_number(), layer))
        if layer in self._stages.positions:
            self._note_shapes(layer, output)
        is_of_submodule = layer not in self._stages.lists[0].layers

        def in_new_graph(tensor: Tensor) -> Tensor:
            # With a gradient for a frozen teacher's output, the loss would have another graph than in a real pass.
            if not tensor.is_floating_point() or (is_of_submodule and not tensor.requires_grad):
                return tensor.detach().clone()
            leaf = tensor.new_zeros((), requires_grad=True)  # a scalar, or each stage would keep all blocks' outputs
            self._made_by[leaf] = layer
            return tensor.detach() + leaf

        output = map_nested(output, Tensor, in_new_graph)
        if not is_of_submodule:
            self._last_output = next((each for _, each in tensors_by_place(output) if each.is_floating_point()), None)
        return output

    def _note_shapes(self, block: nn.Module, output: object) -> None:
        list_index, _ = self._stages.positions[block]
        shapes = type(output), [(place, tensor.shape, tensor.dtype) for place, tensor in tensors_by_place(output)]
        if shapes == self._latest_shapes[list_index]:
            self._keeps_shape.setdefault(block, True)
        else:
            self._keeps_shape[block] = False
        self._latest_shapes[list_index] = shapes

    # Faults

    def _check_uses(self, values: object, user: str, stage: int) -> None:
        """Note a fault for all that `values` are computed from, and that the user's stage would not have."""
        received = []
        if stage > 0:
            received = [cut.blocks[cut.starts[stage] - 1] for cut in self._stages.lists]
        for node in nodes_behind([tensor for _, tensor in tensors_by_place(values)]):
            maker = None
            if hasattr(node, "variable"):
                maker = self._made_by.get(node.variable)
            if maker is not None and self._stages.layers[maker] != stage and maker not in received:
                self._faults.append(
                    f"The output of {self._names[maker]} skips over a cut of the pipeline: {user} uses it, on stage "
                    f"{stage}. Only the output of a stage's last block crosses the cut after it. Have the blocks pass "
                    "the tensor on, or move the cut with pipeline_cuts."
                )
            # Outputs start new graphs, so a node from inside a layer can have come out only by another way.
            number = node_number(node)
            index = bisect.bisect_right(self._spans, number, key=lambda span: span.start) - 1
            if index >= 0 and number < self._spans[index].stop:
                self._faults.append(str(refusals.auxiliary_loss(self._names[self._spans[index].layer])))

    def _check_all_blocks_ran(self) -> None:
        for list_index, cut in enumerate(self._stages.lists):
            index = self._next_index[list_index]
            if index == len(cut.blocks):
                continue
            if list_index == 0:
                advice = "name the list of its blocks with blocks="
            else:
                advice = "leave it out of submodule_plans"
            self._faults.append(
                f"The step does not run {self._names[cut.blocks[index]]}, but a pipeline needs each block to run "
                f"once. Run the model on every batch, or {advice}."
            )

    # Errors

    def raise_if_any_failed(self, error: Exception | None = None) -> None:
        """All stages call this before each broadcast and at the end. One whose step raises calls it with the error."""
        own = None
        if error is not None:
            own = _Failure.of(error)
        of_stages = self._of_all_stages(own)
        failures = [failure for failure in of_stages if failure is not None]
        self._has_failed = bool(failures)
        if not failures:
            return

        causes = [failure.refusal for failure in failures if failure.refusal]
        keeping = self._block_that_keeps({failure.missing_attribute for failure in failures})
        # An error that every stage has alike is the step's own, and not due to the cuts.
        is_everywhere = len(set(of_stages)) == 1 and not isinstance(error, AttributeError)
        if keeping is not None and not is_everywhere:
            causes.append(str(refusals.auxiliary_loss(keeping)))
        if causes:
            raise MisconfigurationException(causes[0]) from error
        if error is not None:
            raise error
        raise RankError(f"On another stage of the pipeline: {failures[0].description}")

    def _block_that_keeps(self, missing: set[str | None]) -> str | None:
        """The first block, of any stage, that has kept a result or has an attribute that another stage has missed."""
        own = None
        for span in self._spans:
            has_missing = any(name in vars(layer) for layer in span.layer.modules() for name in missing)
            if has_missing or keeps_results(span.layer, span.start):
                own = self._names[span.layer]
                break
        return next(filter(None, self._of_all_stages(own)), None)

    def _of_all_stages(self, report: T) -> list[T]:
        reports = [report] * self._group.size()
        dist.all_gather_object(reports, report, self._group)
        return reports
