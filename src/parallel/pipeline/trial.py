"""A pass of the step on all stages together, which shows whether the model can be cut into stages."""

import bisect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ...errors import MisconfigurationException, RankError
from ...integrations.autograd import in_autograd_function, next_node_number, node_number
from ...integrations.dispatch import plain_tensor_functions
from ...integrations.loss_graph import nodes_behind
from ...integrations.modules import buffer_dict
from ...integrations.pytree import tree_leaves
from ...integrations.replacing import replacing
from ...utils.nesting import map_nested, tensors_by_place
from ...utils.placeholder import Placeholder
from ...utils.random_state import isolate_rng
from ..recompute.recomputing import keeping_results
from . import refusals
from .cuts import Stages
from .mirror import Change
from .side_values import is_handed_out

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
        obstacle: Why the step can run only as a joint pass, if it does.
        uses_side_values: Whether it uses a value from inside a block.
    """

    loss: Tensor | None
    last_output: Tensor | None
    faults: list[str]
    obstacle: str | None
    uses_side_values: bool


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


class _Watched(Tensor):
    """A side value from another stage, which tells when it is used."""

    note_use: Callable[[], None]

    @classmethod
    def of(cls, tensor: Tensor, note_use: Callable[[], None]) -> "_Watched":
        watched = tensor.as_subclass(cls)
        watched.note_use = note_use
        return watched

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") != "__get__":  # as for its shape
            for each in tree_leaves((args, kwargs)):
                if isinstance(each, cls):
                    each.note_use()
        with plain_tensor_functions():
            return func(*args, **(kwargs or {}))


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
        self._obstacles: list[str] = []
        self._current_list = 0
        self._side_nodes: set[object] = set()
        self._uses_side_values = False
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
        self._check_uses(loss, None)
        self._check_all_blocks_ran()
        if isinstance(loss, Placeholder) and self._stage == last_stage:
            self._faults.append(str(loss.refusal()))
        obstacle = next(iter(self._obstacles), None)
        result = TrialResult(loss, self._last_output, self._faults, obstacle, self._uses_side_values)
        # This object may wait for the garbage collector.
        self._last_output = None
        self._side_nodes.clear()
        return result

    def before_layer(self, layer: nn.Module, arguments: object) -> None:
        """Before a block or an embedding, of whichever stage."""
        if layer in self._stages.positions:
            list_index, index = self._stages.positions[layer]
            is_own = list_index < self._stages.own_lists
            if index != self._next_index[list_index] or (is_own and list_index < self._current_list):
                self._obstacles.append(f"{self._names[layer]} runs twice in a step, or out of turn")
            if is_own:
                self._current_list = list_index
            if in_autograd_function():
                raise MisconfigurationException(
                    f"{self._names[layer]} runs inside a reentrant checkpoint, which hides its output from the "
                    "pipeline. Pass use_reentrant=False there, or use the flag activation_checkpointing."
                )
            self._next_index[list_index] += 1
        self._check_uses(arguments, layer)
        self._first_node = next_node_number()

    def after_layer(self, layer: nn.Module, output: object, changes: list[Change]) -> tuple[object, list[Change]]:
        """Returns what the step gets as the layer's output, and as its side values."""
        self._spans.append(_Span(self._first_node, next_node_number(), layer))
        if layer in self._stages.positions:
            self._note_shapes(layer, output)
        is_of_submodule = self._stages.is_of_submodule(layer)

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
        return output, self._watched(layer, changes)

    def _watched(self, layer: nn.Module, changes: list[Change]) -> list[Change]:
        def note_use() -> None:
            self._uses_side_values = True
            self._obstacles.append(f"the step uses a value from inside {self._names[layer]}, such as an auxiliary loss")

        if any(map(is_handed_out, changes)):
            note_use()
        if self._stages.layers[layer] == self._stage:
            self._side_nodes.update(tensor.grad_fn for _, tensor in tensors_by_place(changes))
            return changes
        watched: list[Change] = map_nested(changes, Tensor, lambda tensor: _Watched.of(tensor, note_use))
        return watched

    def _note_shapes(self, block: nn.Module, output: object) -> None:
        list_index, _ = self._stages.positions[block]
        shapes = type(output), [(place, tensor.shape, tensor.dtype) for place, tensor in tensors_by_place(output)]
        if shapes == self._latest_shapes[list_index]:
            self._keeps_shape.setdefault(block, True)
        else:
            self._keeps_shape[block] = False
        self._latest_shapes[list_index] = shapes

    # Faults

    def _check_uses(self, values: object, user: nn.Module | None) -> None:
        """Look at all that the input of a layer is computed from, or with `None` the loss."""
        tensors = [tensor for _, tensor in tensors_by_place(values)]
        for node in nodes_behind(tensors, is_end=self._side_nodes.__contains__):
            if hasattr(node, "variable") and node.variable in self._made_by:
                self._note_use(self._made_by[node.variable], user)
            # Outputs start new graphs, so a node from inside a layer can have come out only by another way.
            number = node_number(node)
            index = bisect.bisect_right(self._spans, number, key=lambda span: span.start) - 1
            if index >= 0 and number < self._spans[index].stop and node not in self._side_nodes:
                self._faults.append(str(refusals.auxiliary_loss(self._names[self._spans[index].layer])))

    def _note_use(self, maker: nn.Module, user: nn.Module | None) -> None:
        stages = self._stages
        stage = stages.count - 1 if user is None else stages.layers[user]
        if stages.layers[maker] > stage or (stages.layers[maker] < stage and maker not in stages.positions):
            user_name = "the loss" if user is None else self._names[user]
            self._obstacles.append(f"{user_name}, on stage {stage}, needs the output of {self._names[maker]}")
        elif maker in stages.positions:
            if user not in stages.positions or stages.positions[user][0] != stages.positions[maker][0]:
                stage = stages.count - 1  # all later stages run the code between two lists, which may read values
            stages.last_users[maker] = max(stages.last_users[maker], stage)

    def _check_all_blocks_ran(self) -> None:
        own_lists = self._stages.own_lists
        if not any(self._next_index[:own_lists]):
            self._faults.append(
                f"The step does not run {self._names[self._stages.lists[0].blocks[0]]}, which the pipeline has cut "
                "into stages. Run the model on every batch, or name the list of its blocks with blocks=."
            )
        for list_index, (cut, index) in enumerate(zip(self._stages.lists, self._next_index, strict=True)):
            if index < len(cut.blocks) and (index > 0 or list_index >= own_lists):
                self._obstacles.append(f"the step does not run {self._names[cut.blocks[index]]}")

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
