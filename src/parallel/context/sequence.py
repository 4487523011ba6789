"""Context parallelism: inside the blocks, each rank has a part of the sequence.

The backward pass of each collective is its exact adjoint, so the mean of the ranks' gradients is the gradient of one
process, for every parameter.
"""

import bisect
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from fractions import Fraction
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from ...errors import MisconfigurationException
from ...integrations.autograd import in_autograd_function, in_backward, next_node_number, node_number
from ...integrations.loss_graph import nodes_behind
from ...integrations.modules import AnyRunningNorm
from ...utils.nesting import tensors_by_place
from ...utils.placeholder import Placeholder
from ..checks.probing import (
    Fault,
    check_split,
    first_difference,
    is_cache,
    map_arguments,
    probing,
    widened,
    without_cache,
)
from ..checks.samples import at_positions, evenly_spaced, may_hold_indices, sequence_dimension
from ..collectives import gather, local_shard
from ..random_streams import own_random_stream
from .attention import WholeSequence

_SIZES = "sequence_parts"  # an argument, so that a block that runs again finds those of its own pass
_WATCHED_PASSES = 64  # through the blocks, for one loss
_WAY_OUT = "Name with blocks= a module inside which only attention mixes positions, or use another strategy."


class SequenceSplit:
    """Splits the sequence, the second dimension of the first block's input, and joins it after the last block."""

    def __init__(self, blocks: dict[nn.Module, str], group: Any, is_pipelined: bool) -> None:
        self._is_pipelined = is_pipelined  # a pipeline sees to it that all blocks run
        self._is_in_block = False
        self._blocks = blocks
        self._group = group
        self._first, *_ = blocks
        *_, self._last = blocks
        self._sizes: list[int] | None = None
        self._sizes_by_input: WeakKeyDictionary[Any, list[int] | None] = WeakKeyDictionary()
        self._latest: Tensor | None = None
        self._parts: list[Tensor | None] = []  # the blocks' outputs in a first pass, which may skip to later ones
        self._dimensions: dict[tuple[nn.Module, Any], int | None] = {}
        self._checked: set[nn.Module] = set()
        self._unfilled: WeakSet[Any] = WeakSet()
        # The numbers of the graph nodes that each block has made, and of those through which a pass leaves the blocks.
        self._inside: deque[tuple[int, int, str]] = deque(maxlen=_WATCHED_PASSES * len(blocks))
        self._start = 0
        self._exits: deque[int] = deque(maxlen=_WATCHED_PASSES)
        for block, path in blocks.items():
            for name, layer in block.named_modules(prefix=path):
                is_wide = isinstance(layer, nn.Conv1d) and layer.kernel_size != (1,)
                if is_wide or isinstance(layer, nn.RNNBase | AnyRunningNorm):
                    raise MisconfigurationException(
                        f"{name} is a {type(layer).__name__}, which mixes positions, but under context parallelism a "
                        f"rank has only some. {_WAY_OUT}"
                    )

    def wrap(self, block: nn.Module) -> None:
        """Give a block the `forward` for a part. This comes before it is recomputed or sharded."""
        vars(block)["forward"] = partial(self._run, block, block.forward)

    def attach(self) -> list[Any]:
        """Hook into the blocks, outside of all other hooks."""
        before = [each.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True) for each in self._blocks]
        return before + [each.register_forward_hook(self._after) for each in self._blocks]

    # Between the blocks

    def _before(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        place, hidden = next(tensors_by_place({**dict(enumerate(args)), **kwargs}), ((), None))
        if block is self._first:
            self._parts = []
            self._sizes = self._plan(hidden, [each for each in (*args, *kwargs.values()) if is_cache(each)])
        elif in_backward() and hidden is not None:  # under a checkpoint function, and perhaps not for the latest pass
            self._sizes = self._sizes_by_input.get(hidden.untyped_storage(), self._sizes)
        elif self._sizes is not None and not _is_same(hidden, self._latest):
            raise MisconfigurationException(
                f"{self._blocks[block]} does not get the output of the block before it as its first argument. Under "
                f"context parallelism a rank has only a part of that, which code between the blocks may mix. {_WAY_OUT}"
            )
        if type(hidden) is Tensor:
            self._sizes_by_input[hidden.untyped_storage()] = self._sizes
        if (sizes := self._sizes) is None or hidden is None:
            return None

        def own(at: Any, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return None if is_cache(value) else value
            if at == place:
                if block is self._first:
                    return local_shard(value, 1, sizes, self._group).contiguous()
                return value
            if (block, at) not in self._dimensions:  # settled once, as other lengths may equal it by chance
                self._dimensions[block, at] = sequence_dimension(at, value, len(hidden), sum(sizes))
            dimension = self._dimensions[block, at]
            is_whole = dimension is not None and value.size(dimension) == sum(sizes)
            return local_shard(value, dimension, sizes, self._group) if is_whole else value  # type: ignore[arg-type]

        whole = without_cache(args, kwargs) if block not in self._checked else None
        args, kwargs = map_arguments(own, args, kwargs, copies=False)
        self._start = next_node_number()
        self._is_in_block = True
        return args, {**kwargs, _SIZES: _Pass(sizes, place, whole)}

    def _plan(self, hidden: Tensor | None, caches: list[Any]) -> list[int] | None:
        """The lengths of the ranks' parts, or `None` where each is to run the whole sequence."""
        if hidden is None or hidden.ndim < 3:
            raise MisconfigurationException(
                f"{self._blocks[self._first]} does not take a sequence, of the shape (batch, positions, features), as "
                "its first argument. Name with blocks= the module that does, or use another strategy."
            )
        if any(cache in self._unfilled for cache in caches):
            raise MisconfigurationException(
                "Under context parallelism, a pass with gradients leaves its cache of keys and values empty. Fill the "
                "cache under torch.no_grad(), or give the model the whole sequence at once."
            )
        length = hidden.size(1)
        count = self._group.size()
        needs_cache = any(not torch.is_grad_enabled() or cache.get_seq_length() for cache in caches)
        if length < 2 * count or (needs_cache and not in_backward()):  # models take one position for decoding
            return None
        self._unfilled.update(caches)
        return [length // count + (rank < length % count) for rank in range(count)]

    def _after(self, block: nn.Module, args: Any, output: Any) -> Any:
        self._is_in_block = False
        if (sizes := self._sizes) is None or (in_backward() and block is not self._last):
            return None
        if torch.is_grad_enabled() and not in_backward():
            self._inside.append((self._start, next_node_number(), self._blocks[block]))
        _, self._latest = next(tensors_by_place(output), ((), None))
        if block is not self._last:
            self._parts += [self._latest] if self._last not in self._checked else []
            return None
        part = self._latest
        self._latest = None
        self._parts = []
        assert part is not None
        whole = gather(part, 1, sizes, self._group, sums_gradients=True)
        if whole.grad_fn is not None and not in_backward():
            self._exits.append(node_number(whole.grad_fn))
        elif in_autograd_function():  # that of a reentrant checkpoint
            self._exits.append(self._start - 1)
        return map_arguments(lambda _, value: whole if value is part else value, [output], {})[0][0]

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """The context of a step. A clash of a part's length with the whole's gets its cause."""
        self._latest = None
        try:
            yield
        except (MisconfigurationException, torch.OutOfMemoryError):
            raise
        except (RuntimeError, ValueError, IndexError) as error:
            if self._is_left_split and not self._is_in_block:
                raise self._last_block_skipped() from error
            if not isinstance(error, RuntimeError):
                raise
            sizes = self._sizes
            numbers = set(map(int, re.findall(r"\d+", str(error))))
            shares = {Fraction(part, whole) for part in numbers for whole in numbers if whole}
            if sizes is None or Fraction(sizes[self._group.rank()], sum(sizes)) not in shares:
                raise
            raise MisconfigurationException(
                f"The step seems to use a value from inside the blocks, {self._blocks[self._first]} to "
                f"{self._blocks[self._last]}, which under context parallelism covers only a part of the sequence "
                f"({error}). Use only the last block's output, or another strategy."
            ) from error
        if self._is_left_split:
            raise self._last_block_skipped()

    @property
    def _is_left_split(self) -> bool:
        """Whether a block has run, and the last one has not joined the sequence again."""
        return self._latest is not None and not self._is_pipelined

    def _last_block_skipped(self) -> MisconfigurationException:
        return MisconfigurationException(
            f"The step has left the blocks before {self._blocks[self._last]}, as LayerDrop may. Under context "
            "parallelism the ranks join their parts of the sequence only after that block. Always run it, as with "
            "layerdrop=0, or use another strategy."
        )

    def check_loss(self, loss: Tensor) -> None:
        """Raise if the loss depends on the blocks other than through the last one's output."""
        inside = list(self._inside)
        exits = set(self._exits)
        for node in nodes_behind([loss], lambda node: node_number(node) in exits):
            if node.name().startswith("RegisterPostBackward"):  # FSDP's, which only hands a block's input on
                continue
            index = bisect.bisect_right(inside, node_number(node), key=lambda span: span[0]) - 1
            if index >= 0 and node_number(node) < inside[index][1]:
                name = inside[index][2]
                raise MisconfigurationException(
                    f"The loss uses a value from inside {name}, such as an auxiliary loss or a hidden state. Under "
                    "context parallelism that covers only a part of the sequence. Use only the last block's output, "
                    "or another strategy."
                )

    # Inside a block

    def _run(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (this := kwargs.pop(_SIZES, None)) is None:
            return forward(*args, **kwargs)
        if block not in self._checked:
            torch.compiler.disable(self._check)(block, forward, args, kwargs, this)
        attention = WholeSequence(self._blocks[block], this.sizes, self._group)
        with attention, attention.also_eager(block), _own_random_stream(self._group.rank()):
            return forward(*args, **kwargs)

    def _check(self, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any, this: "_Pass") -> None:
        assert this.whole is not None
        given = this.whole
        this.whole = None
        part = dict(tensors_by_place({**dict(enumerate(args)), **kwargs}))[this.place]
        sizes = this.sizes

        def find_fault(is_sample: bool, in_float32: bool) -> Fault:
            if is_sample:
                whole, own, lengths = self._sample(block, given, part, this)
            else:
                whole = self._joined(given, part, this, None)
                own = (args, kwargs)
                lengths = sizes
            if in_float32:
                whole = widened(whole)
                own = widened(own)
            return self._find_fault(block, forward, whole, own, lengths, len(part), in_float32)

        # On the whole sequence, a block takes as many times the memory as there are ranks.
        has_sample = _sample_length(sizes) < sizes[-1] and not may_hold_indices(block, *given)
        check_split(block, [True, False] if has_sample else [False], find_fault, self._group)
        self._checked.add(block)

    def _joined(self, given: Any, part: Tensor, this: "_Pass", kept: Tensor | None) -> Any:
        """The arguments, with all ranks' parts of the blocks' outputs, or the positions `kept` of each part."""

        def join(at: Any, value: Any) -> Any:
            if at != this.place and not any(value is each for each in self._parts):
                return value
            own = (part if at == this.place else value).detach()
            if kept is None:
                return gather(own, 1, this.sizes, self._group)
            return gather(own.index_select(1, kept), 1, [len(kept)] * len(this.sizes), self._group)

        return map_arguments(join, *given)

    def _sample(self, block: nn.Module, given: Any, part: Tensor, this: "_Pass") -> tuple[Any, Any, list[int]]:
        """A few positions of each rank's part: as one call's arguments, as this rank's, and the lengths."""
        count = _sample_length(this.sizes)
        rows = len(part)
        kept = evenly_spaced(min(this.sizes), count, part.device)
        starts = itertools.accumulate(this.sizes[:-1], initial=0)
        positions = torch.cat([kept + start for start in starts])
        args, kwargs = self._joined(given, part, this, kept)
        whole = at_positions(args, kwargs, rows, sum(this.sizes), positions)
        lengths = [count] * len(this.sizes)

        def own(at: Any, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            is_output = at == this.place or any(_at(given, at) is each for each in self._parts)
            dimension = 1 if is_output else self._dimensions.get((block, at))
            if dimension is None or value.size(dimension) != sum(lengths):
                return value
            return local_shard(value, dimension, lengths, self._group)

        return whole, map_arguments(own, *whole), lengths

    def _find_fault(
        self, block: nn.Module, forward: Any, whole: Any, own: Any, sizes: list[int], rows: int, in_float32: bool
    ) -> Fault:
        advice = (
            "Under context parallelism only scaled_dot_product_attention may mix positions (in transformers, set "
            "attn_implementation to 'sdpa' or 'eager'), and a block has to get its positions and masks as "
            "arguments. Change the block, or use another strategy."
        )
        try:
            expected = self._probe(block, forward, whole, sizes, rows, in_float32, is_whole=True)
            found = self._probe(block, forward, own, sizes, rows, in_float32, is_whole=False)
        except (MisconfigurationException, torch.OutOfMemoryError):
            raise
        except Exception as error:
            return f"{self._blocks[block]} fails on a part of the sequence ({error}). {advice}", error
        what = first_difference(found, expected)
        if what is None:
            return None, None
        return f"{what} changes when the sequence is split over {len(sizes)} ranks. {advice}", None

    def _probe(
        self,
        block: nn.Module,
        forward: Any,
        arguments: Any,
        sizes: list[int],
        rows: int,
        in_float32: bool,
        is_whole: bool,
    ) -> dict[str, Tensor]:
        """This rank's positions of what each layer returns. A block's own output would hide a small difference."""
        values: dict[str, Tensor] = {}
        name = self._blocks[block]
        length = sum(sizes) if is_whole else sizes[self._group.rank()]

        def note(what: str, tensor: Tensor, dimension: int) -> None:
            own = local_shard(tensor, dimension, sizes, self._group) if is_whole else tensor
            values.setdefault(what, own.clone())

        def note_output(path: str, layer: nn.Module, inputs: Any, output: Any) -> None:
            _, first = next(tensors_by_place(output), ((), None))
            if first is not None and first.ndim == 3 and first.shape[:2] == (rows, length):
                note(f"The output of {path}", first, 1)

        def note_query(query: Tensor) -> None:
            note(f"The query of the attention in {name}", query, -2)

        with probing(block, in_float32), torch.no_grad():
            for path, layer in block.named_modules(prefix=name):
                layer.register_forward_hook(partial(note_output, path))
            args, kwargs = map_arguments(lambda _, x: x.clone() if isinstance(x, Tensor) else x, *arguments)
            attention = WholeSequence(name, None if is_whole else sizes, self._group, note_query)
            with attention, attention.also_eager(block):
                note(f"The output of {name}", next(tensors_by_place(forward(*args, **kwargs)))[1], 1)
        return values


class _Pass:
    """The lengths of the parts, where among the arguments the sequence is, and for a first pass the others whole."""

    def __init__(self, sizes: list[int], place: Any, whole: tuple[Any, Any] | None) -> None:
        self.sizes = sizes
        self.place = place
        self.whole = whole


def _is_same(tensor: Tensor | None, other: Tensor | None) -> bool:
    """A checkpoint function or FSDP may have put a view in its place."""
    if tensor is other or tensor is None or other is None or isinstance(tensor, Placeholder):
        return tensor is other
    return not isinstance(other, Placeholder) and tensor.is_set_to(other)


def _sample_length(sizes: list[int]) -> int:
    """Of each rank's part. It is odd, so that a layer which mixes pairs of positions does so across the ranks."""
    return max(min(sizes) // (2 * len(sizes)), 3) | 1


def _at(arguments: tuple[Any, Any], place: tuple[Any, ...]) -> Any:
    value: Any = {**dict(enumerate(arguments[0])), **arguments[1]}
    for key in place:
        value = value[key]
    return value


def _own_random_stream(rank: int) -> Any:
    if torch.compiler.is_compiling():
        return nullcontext()
    return own_random_stream(rank)
