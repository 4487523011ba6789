"""Finding the layers of a block that need the whole sequence, by running it once split and once whole."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ...errors import MisconfigurationException
from ...integrations.autograd import next_node_number, node_number
from ...integrations.modules import AnyRunningNorm
from ...utils.nesting import tensors_by_place
from ..checks.probing import Arguments, find_fault_together, first_difference, map_arguments, probing, widened
from ..checks.samples import at_positions, evenly_spaced, may_hold_indices
from ..collectives import gather, local_shard
from .attention import WholeSequence
from .block import BlockCall, BlockLayout, BlockRun, Place, tensors_of

_OF_ANY_MODULE = frozenset(vars(nn.Module()))


class Fault(NamedTuple):
    """A layer, by its name, that does not work on a part of the sequence."""

    layer: str
    reason: str


class _Case(NamedTuple):
    """The arguments of a call in one process, and on this rank."""

    whole: Arguments
    own: Arguments
    call: BlockCall


def not_a_sequence(block: str, reason: str) -> MisconfigurationException:
    """For a block that does not work even when it is given the whole sequence."""
    return MisconfigurationException(
        f"{block} cannot run on a part of the sequence, as {reason}. Context parallelism needs blocks that take and "
        "return a tensor of the shape (batch, positions, features) first. Name such a list with blocks=, or use "
        "another strategy."
    )


class BlockCheck:
    """All ranks of the group run it together.

    Attributes:
        faults: Why each gathered layer is.
    """

    def __init__(self, block: nn.Module, name: str, forward: Callable[..., Any], group: ProcessGroup) -> None:
        self._block = block
        self._name = name
        self._forward = forward
        self._group = group
        self._layers = dict(block.named_modules(prefix=name))
        self._layout = BlockLayout()
        self.faults: list[Fault] = []

    def settle(self, arguments: Arguments, call: BlockCall) -> BlockLayout:
        """Give one layer after the other the whole sequence, until the block's result is that of one process."""
        # On the whole sequence, a block takes as many times the memory as there are ranks.
        length = _sample_length(call.sizes)
        has_sample = length < call.sizes[-1] and not may_hold_indices(self._block, *arguments)
        # Another sequence among the arguments must not pass for the sample.
        for place, tensor in tensors_of(arguments).items():
            if place not in call.parts and place not in call.sliced and tensor.ndim == 3:
                has_sample &= tensor.size(1) not in (length, length * len(call.sizes))
        cases = [self._sample(arguments, call)] if has_sample else []
        while True:
            find_fault = partial(self._find_fault, arguments, call)
            fault = find_fault_together(self._block, [*cases, None], find_fault, self._group)
            if fault is None:
                self._layout.places.clear()  # the first real call settles them
                return self._layout
            layer = self._layers[fault.layer]
            if self._block in self._layout.gathered or _first(arguments).ndim > 3:
                raise not_a_sequence(self._name, fault.reason)
            inside = set(layer.modules())
            self._layout.gathered = [*(each for each in self._layout.gathered if each not in inside), layer]
            self.faults = [*(each for each in self.faults if self._layers[each.layer] not in inside), fault]

    # The arguments

    def _whole(self, arguments: Arguments, call: BlockCall, kept: Tensor | None) -> Arguments:
        """With all ranks' parts, or the positions `kept` of each part."""

        def join(place: Place, value: Any) -> Any:
            if place in call.sliced:
                return call.sliced[place][1]
            if place not in call.parts:
                return value
            if kept is None:
                return gather(value.detach(), 1, call.sizes, self._group)
            return gather(value.detach().index_select(1, kept), 1, [len(kept)] * len(call.sizes), self._group)

        return map_arguments(join, *arguments)

    def _sample(self, arguments: Arguments, call: BlockCall) -> _Case:
        """A few positions of each rank's part."""
        count = _sample_length(call.sizes)
        kept = evenly_spaced(min(call.sizes), count, _first(arguments).device)
        starts = itertools.accumulate(call.sizes[:-1], initial=0)
        positions = torch.cat([kept + start for start in starts])
        whole = at_positions(*self._whole(arguments, call, kept), call.rows, sum(call.sizes), positions)
        sizes = [count] * len(call.sizes)
        tensors = tensors_of(whole)
        sliced = {place: (dimension, tensors[place]) for place, (dimension, _) in call.sliced.items()}

        def own(place: Place, value: Any) -> Any:
            if place in call.parts:
                return local_shard(value, 1, sizes, self._group)
            if place in sliced and value.size(sliced[place][0]) == sum(sizes):
                return local_shard(value, sliced[place][0], sizes, self._group)
            return value

        return _Case(whole, map_arguments(own, *whole), replace(call, sizes=sizes, sliced=sliced))

    # The comparison

    def _find_fault(self, arguments: Arguments, call: BlockCall, case: _Case | None, in_float32: bool) -> Fault | None:
        if case is None:
            case = _Case(self._whole(arguments, call, None), arguments, call)
        if in_float32:
            sliced = {place: widened(each) for place, each in case.call.sliced.items()}
            case = _Case(widened(case.whole), widened(case.own), replace(case.call, sliced=sliced))
        self._layout.places.clear()
        expected = _Probe(self._layers, case.call, self._group, self._layout, is_split=False)
        found = _Probe(self._layers, case.call, self._group, self._layout, is_split=True)
        try:
            expected.run(self._forward, case.whole, in_float32)
            found.key_lengths_when_whole = expected.key_lengths
            found.run(self._forward, case.own, in_float32)
            self._layout.is_cross = found.is_cross
            fault = found.first_difference(expected)
            if fault is None:
                found = _Probe(self._layers, case.call, self._group, self._layout, is_split=True)
                fault = found.first_side_value(self._forward, case.own, in_float32)
            return fault
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return Fault(found.innermost_layer(found.running), str(error).partition("\n")[0])


class _Probe:
    """One run of the block that leaves no trace, and notes this rank's positions of what its layers take and return.

    Attributes:
        running: The names of the layers that have been called with a sequence and have not returned, outermost first.
        key_lengths_when_whole: Those of another probe, to tell which keys are of another sequence.
    """

    def __init__(
        self, layers: dict[str, nn.Module], call: BlockCall, group: ProcessGroup, layout: BlockLayout, is_split: bool
    ) -> None:
        self._layers = layers
        self._name = next(iter(layers))
        self._call = call
        self._group = group
        self._layout = layout
        self._is_split = is_split
        self._length = call.sizes[group.rank()] if is_split else sum(call.sizes)
        self._inputs: dict[str, Tensor] = {}
        self._values: dict[str, Tensor] = {}
        self._running_at: dict[str, list[str]] = {}
        self._spans: list[tuple[range, list[str]]] = []
        self._starts: dict[str, int] = {}
        self._whole_spans: list[range] = []
        self._other_outputs: dict[Place, Tensor] = {}
        self._returned_by: dict[Tensor, list[str]] = {}
        self._in_gathered = 0
        self.running: list[str] = []
        self.key_lengths: list[int] = []
        self.key_lengths_when_whole: list[int] | None = None
        self.is_cross: list[bool] = []

    def run(self, forward: Callable[..., Any], arguments: Arguments, in_float32: bool) -> None:
        with probing(self._layers[self._name], in_float32), torch.no_grad():
            arguments = map_arguments(lambda _, each: each.clone() if isinstance(each, Tensor) else each, *arguments)
            self._call_block(forward, arguments)

    def _call_block(self, forward: Callable[..., Any], arguments: Arguments) -> Any:
        block = self._layers[self._name]
        handles = []
        for name, layer in self._layers.items():
            if layer is not block:
                handles.append(layer.register_forward_pre_hook(partial(self._before, name), with_kwargs=True))
                handles.append(layer.register_forward_hook(partial(self._after, name)))
        sizes = self._call.sizes if self._is_split else None
        attention = WholeSequence(sizes, self._group, self._has_other_keys, self._note_attention)
        run = BlockRun(block, self._layout if self._is_split else BlockLayout(), self._call, attention, self._group)
        try:
            self._before(self._name, block, *arguments)
            output = run.run(forward, arguments)
            self._after(self._name, block, (), output)
        finally:
            for handle in handles:
                handle.remove()
        self._whole_spans = run.whole_spans
        return output

    def _before(self, name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._in_gathered:
            first = _first((args, kwargs))
            if self._is_sequence(first):
                self._inputs.setdefault(name, self._own_positions(first, 1))
                self._starts[name] = next_node_number()
                self.running.append(name)
            is_wide = isinstance(layer, nn.Conv1d) and layer.kernel_size != (1,)
            mixes = is_wide or isinstance(layer, nn.RNNBase | AnyRunningNorm)  # which need not show in the values
            if mixes and self._is_split and layer not in self._layout.gathered:
                raise RuntimeError(f"it has a {type(layer).__name__}, which mixes positions")
        self._in_gathered += layer in self._layout.gathered

    def _after(self, name: str, layer: nn.Module, args: Any, output: Any) -> None:
        self._in_gathered -= layer in self._layout.gathered
        if self._in_gathered:
            return
        _, first = next(tensors_by_place(output), ((), None))
        if name == self._name and not self._is_sequence(first):
            raise RuntimeError("it does not return a sequence of the same length first")
        if self._is_sequence(first):
            self._note(f"the output of {name}", first, 1)
        others = dict(list(tensors_by_place(output))[1:])
        for tensor in others.values():
            self._returned_by.setdefault(tensor, list(self.running))
        if name == self._name:
            self._other_outputs = others
        if self.running[-1:] == [name]:
            self._spans.append((range(self._starts[name], next_node_number()), list(self.running)))
            self.running.pop()

    def _note_attention(self, query: Tensor, key: Tensor) -> None:
        if not self._in_gathered:
            self.key_lengths.append(key.size(-2))
            if query.size(-2) == self._length:
                self._note(f"the query of attention {len(self.key_lengths)} in {self._name}", query, -2)

    def _has_other_keys(self, number: int, key: Tensor) -> bool:
        if self.key_lengths_when_whole is None:
            return self._layout.has_other_keys(number, key)
        self.is_cross.append(key.size(-2) == self.key_lengths_when_whole[number])
        return self.is_cross[-1]

    def _is_sequence(self, tensor: Any) -> bool:
        return tensor is not None and tensor.ndim >= 3 and tensor.shape[:2] == (self._call.rows, self._length)

    def _own_positions(self, tensor: Tensor, dimension: int) -> Tensor:
        if not self._is_split:
            tensor = local_shard(tensor, dimension, self._call.sizes, self._group)
        return tensor.detach().clone()

    def _note(self, what: str, tensor: Any, dimension: int) -> None:
        """A block's own output would hide a small difference."""
        if what not in self._values:
            self._values[what] = self._own_positions(tensor, dimension)
            self._running_at[what] = list(self.running)

    def innermost_layer(self, names: list[str]) -> str:
        """Of nested layers, the innermost that is not given the whole sequence yet."""
        for name in reversed(names):
            if self._layers[name] not in self._layout.gathered:
                return name
        return self._name

    def first_difference(self, whole: "_Probe") -> Fault | None:
        """The innermost layer around the first value that differs, and whose own input does not."""
        common = {what: tensor for what, tensor in whole._values.items() if what in self._values}
        what = first_difference(self._values, common)
        if what is None:
            return self._first_other_output(whole)
        inputs = {name: whole._inputs[name] for name in self._running_at[what] if name in whole._inputs}
        sound = [name for name, tensor in inputs.items() if first_difference(self._inputs, {name: tensor}) is None]
        return Fault(self.innermost_layer(sound), f"{what} changes when the sequence is split")

    def _first_other_output(self, whole: "_Probe") -> Fault | None:
        """What a block returns beside the sequence, such as a bias for the next one, has to be the full tensor."""
        for place, tensor in self._other_outputs.items():
            if (
                place in whole._other_outputs
                and first_difference({"": tensor}, {"": whole._other_outputs[place]}) is not None
            ):
                return Fault(self.innermost_layer(self._returned_by[tensor]), "it returns more than the sequence")
        return None

    def first_side_value(self, forward: Callable[..., Any], arguments: Arguments, in_float32: bool) -> Fault | None:
        """The first layer that computes something else than the sequence, and hands it out of the block."""

        def with_gradient(place: Place, value: Any) -> Any:
            if place in self._call.parts:
                return value.detach().requires_grad_().clone()
            return value.detach().clone() if isinstance(value, Tensor) else value

        block = self._layers[self._name]
        trained = [name for name, each in block.named_parameters() if each.requires_grad]
        with probing(block, in_float32, keeps_mode=True), torch.enable_grad():
            copies = dict(block.named_parameters(remove_duplicate=False))
            for name in trained:
                copies[name].requires_grad_()
            arguments = map_arguments(with_gradient, *arguments)
            start = next_node_number()
            _, *other_outputs = (each for _, each in tensors_by_place(self._call_block(forward, arguments)))
            handed_out = [*other_outputs, *tensors_of(arguments).values(), *kept_tensors(block)]
            numbers = [node_number(each.grad_fn) for each in handed_out if each.grad_fn is not None]
        for number in numbers:
            if number >= start and not any(number in span for span in self._whole_spans):
                names = next(names for span, names in self._spans if number in span)
                return Fault(self.innermost_layer(names), "it hands out another value, such as an auxiliary loss")
        return None


def kept_tensors(block: nn.Module) -> Iterator[Tensor]:
    """Those in the attributes of its layers. torch's own layers keep no results."""
    for layer in block.modules():
        if not type(layer).__module__.startswith("torch.nn."):
            own = {name: value for name, value in vars(layer).items() if name not in _OF_ANY_MODULE}
            yield from (tensor for _, tensor in tensors_by_place(own))


def _first(arguments: Arguments) -> Any:
    return next(iter(tensors_of(arguments).values()), None)


def _sample_length(sizes: list[int]) -> int:
    """Of each rank's part. It is odd, so that a layer which mixes pairs of positions does so across the ranks."""
    return max(min(sizes) // (2 * len(sizes)), 3) | 1
