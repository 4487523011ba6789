"""One block under context parallelism. A layer that needs more than this rank's positions is given all of them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ...integrations.autograd import next_node_number
from ...integrations.replacing import replacing
from ...utils.nesting import tensors_by_place
from ..checks.probing import Arguments, map_arguments, stop_if_any_failed
from ..collectives import gather, local_shard
from ..random_streams import own_random_stream
from .attention import WholeSequence

Place = tuple[Any, ...]
"""The index or keyword of an argument, and the keys that lead into it."""


@dataclass
class BlockCall:
    """How the arguments of one call are split.

    Attributes:
        sizes: The lengths of the ranks' parts.
        rows: The size of the batch.
        parts: The arguments that are a rank's part of what blocks take and return. The first is the sequence.
        sliced: The other arguments that have been cut, such as positions: each one's dimension, and its full tensor.
    """

    sizes: list[int]
    rows: int
    parts: list[Place]
    sliced: dict[Place, tuple[int, Tensor]]


@dataclass
class BlockLayout:
    """What a check has settled for one kind of call.

    Attributes:
        gathered: The layers that get the whole sequence. The block itself may be one.
        is_cross: For each attention outside of those, whether its keys are of another sequence.
        places: For each of those layers, its arguments that are a part of the sequence.
    """

    gathered: list[nn.Module] = field(default_factory=list)
    is_cross: list[bool] = field(default_factory=list)
    places: dict[nn.Module, set[Place]] = field(default_factory=dict)

    def has_other_keys(self, number: int, key: Tensor) -> bool:
        return number < len(self.is_cross) and self.is_cross[number]


def tensors_of(arguments: Arguments) -> dict[Place, Tensor]:
    """Those among a call's arguments."""
    args, kwargs = arguments
    return dict(tensors_by_place({**dict(enumerate(args)), **kwargs}))


class BlockRun:
    """Runs a block once.

    Attributes:
        whole_spans: The numbers of the graph nodes that the gathered layers have made.
    """

    def __init__(
        self, block: nn.Module, layout: BlockLayout, call: BlockCall, attention: WholeSequence, group: ProcessGroup
    ) -> None:
        self._block = block
        self._layout = layout
        self._call = call
        self._attention = attention
        self._group = group
        self._given: dict[Place, Tensor] = {}
        self.whole_spans: list[range] = []

    def run(self, forward: Callable[..., Any], arguments: Arguments) -> Any:
        """`forward` is the block's own."""
        args, kwargs = arguments
        if self._layout.gathered:
            self._given = tensors_of(arguments)
        if self._block in self._layout.gathered:
            forward = partial(self._on_whole, self._block, forward)
        random_stream = nullcontext() if torch.compiler.is_compiling() else own_random_stream(self._group.rank())
        with self._attention, self._attention.also_eager(self._block), random_stream:
            if not self._layout.gathered:
                return forward(*args, **kwargs)
            with self._gathering():
                return forward(*args, **kwargs)

    @contextmanager
    def _gathering(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in self._layout.gathered:
                if layer is not self._block:
                    stack.enter_context(replacing(vars(layer), forward=partial(self._on_whole, layer, layer.forward)))
            yield

    def _on_whole(self, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Join the parts among the layer's arguments, and keep this rank's positions of its first output."""
        if self._attention.is_paused:  # a layer around it has done so
            return forward(*args, **kwargs)
        sizes = self._call.sizes
        if layer not in self._layout.places:  # settled once, as other lengths may equal a part's by chance
            self._layout.places[layer] = {at for at, each in tensors_of((args, kwargs)).items() if self._is_part(each)}
        full = {id(self._given[place]): tensor for place, (_, tensor) in self._call.sliced.items()}

        def joined(place: Place, value: Any) -> Any:
            if id(value) not in full and place in self._layout.places[layer] and isinstance(value, Tensor):
                full[id(value)] = gather(value, 1, sizes, self._group, sums_gradients=True)
            return full.get(id(value), value)

        if not torch.compiler.is_compiling():
            stop_if_any_failed(self._group)
        start = next_node_number()
        args, kwargs = map_arguments(joined, args, kwargs, copies=False)
        self._attention.is_paused = True
        try:
            output = forward(*args, **kwargs)
        finally:
            self._attention.is_paused = False
        self.whole_spans.append(range(start, next_node_number()))

        _, first = next(tensors_by_place(output), ((), None))
        if first is None or first.shape[:2] != (self._call.rows, sum(sizes)):
            raise RuntimeError("it does not return a sequence of the same length first")
        own = local_shard(first, 1, sizes, self._group).clone(memory_format=torch.contiguous_format)
        (output,), _ = map_arguments(lambda _, value: own if value is first else value, [output], {})
        return output

    def _is_part(self, tensor: Tensor) -> bool:
        for place, given in self._given.items():
            if tensor is given:
                return place in self._call.parts
        return tensor.ndim >= 3 and tensor.shape[:2] == (self._call.rows, self._call.sizes[self._group.rank()])
