"""Context parallelism: inside the blocks, each rank has a part of the sequence.

The backward pass of each collective is its exact adjoint, so the mean of the ranks' gradients is the gradient of one
process, for every parameter.
"""

import bisect
import re
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakTensorKeyDictionary

from ...errors import MisconfigurationException
from ...integrations.autograd import in_autograd_function, in_backward, next_node_number, node_number
from ...integrations.loss_graph import nodes_behind
from ...integrations.transformers import collected_outputs
from ...utils.messages import rank_zero_info
from ...utils.nesting import tensors_by_place
from ...utils.placeholder import Placeholder
from ..blocks import Blocks
from ..checks.probing import Arguments, is_cache, map_arguments
from ..checks.samples import sequence_dimension
from ..collectives import balanced_sizes, gather, local_shard
from .attention import WholeSequence
from .block import BlockCall, BlockLayout, BlockRun, Place, tensors_of
from .block_check import BlockCheck, kept_tensors

_CALL = "sequence_parts"  # an argument, so that a block that runs again finds those of its own pass
_WATCHED_PASSES = 64  # through the blocks, for one loss
_WAY_OUT = "Name with blocks= a module around that code, or use another strategy."


class SequenceSplits:
    """One for each list of blocks, such as an encoder's and a decoder's."""

    def __init__(self, lists: list[Blocks], group: ProcessGroup, is_pipelined: bool) -> None:
        self._splits = [SequenceSplit(blocks, group, is_pipelined) for blocks in lists]

    def wrap(self, is_here: Callable[[nn.Module], bool]) -> None:
        """Give this stage's blocks the `forward` for a part. This comes before they are recomputed or sharded."""
        for split in self._splits:
            for block in filter(is_here, split.blocks):
                vars(block)["forward"] = partial(split.run_block, block, block.forward)

    def attach(self) -> list[RemovableHandle]:
        """Hook into the blocks, outside of all other hooks."""
        hooks = []
        for split in self._splits:
            for block in split.blocks:
                hooks.append(block.register_forward_pre_hook(split.before_block, prepend=True, with_kwargs=True))
                hooks.append(block.register_forward_hook(split.after_block))
        return hooks

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """The context of a step."""
        with ExitStack() as stack:
            for split in self._splits:
                stack.enter_context(split.explaining())
            yield

    def check_loss(self, loss: Tensor) -> None:
        """Raise if the loss depends on a value that covers only a part of a sequence."""
        for split in self._splits:
            split.check_loss(loss)


class SequenceSplit:
    """Splits the sequence, the second dimension of the first block's input, and joins it after the last block."""

    def __init__(self, blocks: Blocks, group: ProcessGroup, is_pipelined: bool) -> None:
        self.blocks = blocks
        self._group = group
        self._is_pipelined = is_pipelined
        self._first, *_ = blocks
        *_, self._last = blocks
        self._layouts: dict[Hashable, BlockLayout] = {}
        self._dimensions: dict[tuple[nn.Module, Place], int | None] = {}
        self._reported: set[type] = set()

        # The pass that is under way
        self._is_in_block = False
        self._sizes: list[int] | None = None
        self._sizes_by_input: WeakKeyDictionary[Any, list[int] | None] = WeakKeyDictionary()
        self._latest: Tensor | None = None
        self._outputs = WeakTensorKeyDictionary()  # a later block may be given them too
        self._unfilled: WeakSet[Any] = WeakSet()

        # The numbers of the graph nodes that each block has made, and of those that have the whole sequence.
        self._inside: deque[tuple[range, str]] = deque(maxlen=_WATCHED_PASSES * len(blocks))
        self._whole: deque[range] = deque(maxlen=8 * _WATCHED_PASSES * len(blocks))
        self._start = 0

    # Between the blocks

    def before_block(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Arguments | None:
        """Cut the arguments, and add a `BlockCall` to them."""
        place, hidden = next(iter(tensors_of((args, kwargs)).items()), ((), None))
        if block is self._first:
            self._sizes = self._plan(hidden, [each for each in (*args, *kwargs.values()) if is_cache(each)])
        elif in_backward() and hidden is not None:  # under a checkpoint function, and perhaps not for the latest pass
            self._sizes = self._sizes_by_input.get(hidden.untyped_storage(), self._sizes)
        elif self._sizes is not None and not _is_same(hidden, self._latest):
            raise MisconfigurationException(
                f"{self.blocks[block]} does not get the output of the block before it as its first argument. Under "
                f"context parallelism a rank has only a part of that, which code between the blocks may mix. {_WAY_OUT}"
            )
        if type(hidden) is Tensor and not hidden.is_nested:
            self._sizes_by_input[hidden.untyped_storage()] = self._sizes
        sizes = self._sizes
        if sizes is None or hidden is None:
            return None
        call = BlockCall(sizes, len(hidden), [place], {})

        def own(at: Place, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return None if is_cache(value) else value
            if at == place:
                return local_shard(value, 1, sizes, self._group).contiguous() if block is self._first else value
            if value in self._outputs:
                call.parts.append(at)
                return value
            if (block, at) not in self._dimensions:  # settled once, as other lengths may equal it by chance
                self._dimensions[block, at] = sequence_dimension(at, value, call.rows, sum(sizes))
            dimension = self._dimensions[block, at]
            if dimension is None or value.size(dimension) != sum(sizes):
                return value
            call.sliced[at] = dimension, value
            return local_shard(value, dimension, sizes, self._group)

        args, kwargs = map_arguments(own, args, kwargs, copies=False)
        self._start = next_node_number()
        self._is_in_block = True
        return args, {**kwargs, _CALL: _Opaque(call)}

    def _plan(self, hidden: Tensor | None, caches: list[Any]) -> list[int] | None:
        """The lengths of the ranks' parts, or `None` where each is to run the whole sequence."""
        if hidden is None or hidden.ndim < 3:
            raise MisconfigurationException(
                f"{self.blocks[self._first]} does not take a sequence, of the shape (batch, positions, features), as "
                "its first argument. Name with blocks= the module that does, or use another strategy."
            )
        if any(cache in self._unfilled for cache in caches):
            raise MisconfigurationException(
                "Under context parallelism, a pass with gradients leaves its cache of keys and values empty. Fill the "
                "cache under torch.no_grad(), or give the model the whole sequence at once."
            )
        if hidden.is_nested:  # torch's encoder drops the padding in inference
            return None
        length = hidden.size(1)
        count = self._group.size()
        needs_cache = any(not torch.is_grad_enabled() or _is_filled(cache) for cache in caches)
        if length < 2 * count or (needs_cache and not in_backward()):  # models take one position for decoding
            return None
        self._unfilled.update(caches)
        return balanced_sizes(length, count)

    def after_block(self, block: nn.Module, args: Any, output: Any) -> Any:
        """After the last block, join the sequence."""
        self._is_in_block = False
        sizes = self._sizes
        if sizes is None or (in_backward() and block is not self._last):
            return None
        if torch.is_grad_enabled() and not in_backward():
            self._inside.append((range(self._start, next_node_number()), self.blocks[block]))
        _, part = next(tensors_by_place(output))
        if block is not self._last:
            self._latest = part
            self._outputs[part] = True
            return None

        self._latest = None
        start = next_node_number()
        whole = gather(part, 1, sizes, self._group, sums_gradients=True)
        if not in_backward():
            self._join_collected(len(part), sizes)
            self._whole.append(range(start, next_node_number()))
        if in_autograd_function():  # that of a reentrant checkpoint
            self._whole.append(range(self._start - 1, self._start))
        (output,), _ = map_arguments(lambda _, value: whole if value is part else value, [output], {})
        return output

    def _join_collected(self, rows: int, sizes: list[int]) -> None:
        """What transformers has recorded for each position, such as hidden states and the routers' logits."""
        own = sizes[self._group.rank()]
        for items in collected_outputs().values():
            for index, item in enumerate(items):
                if not isinstance(item, Tensor):
                    continue
                if item.ndim >= 3 and item.shape[:2] == (rows, own):
                    items[index] = gather(item, 1, sizes, self._group, sums_gradients=True)
                elif item.ndim == 2 and len(item) == rows * own:
                    joined = gather(item.unflatten(0, (rows, own)), 1, sizes, self._group, sums_gradients=True)
                    items[index] = joined.flatten(0, 1)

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
                f"The step seems to use a value from inside the blocks, {self.blocks[self._first]} to "
                f"{self.blocks[self._last]}, which under context parallelism covers only a part of the sequence "
                f"({error}). Use only the last block's output, or another strategy."
            ) from error
        if self._is_left_split:
            raise self._last_block_skipped()

    @property
    def _is_left_split(self) -> bool:
        """Whether a block has run, and the last one has not joined the sequence again."""
        return self._latest is not None

    def _last_block_skipped(self) -> MisconfigurationException:
        return MisconfigurationException(
            f"The step has left the blocks before {self.blocks[self._last]}, as LayerDrop may. Under context "
            "parallelism the ranks join their parts of the sequence only after that block. Always run it, as with "
            "layerdrop=0, or use another strategy."
        )

    def check_loss(self, loss: Tensor) -> None:
        """Raise if the loss depends on the blocks other than through what has the whole sequence."""
        inside = list(self._inside)
        whole = sorted(self._whole, key=lambda span: span.start)

        def is_whole(node: Any) -> bool:
            index = bisect.bisect_right(whole, node_number(node), key=lambda span: span.start) - 1
            return index >= 0 and node_number(node) in whole[index]

        for node in nodes_behind([loss], is_end=is_whole):
            if is_whole(node) or node.name().startswith("RegisterPostBackward"):  # FSDP's only hands an input on
                continue
            index = bisect.bisect_right(inside, node_number(node), key=lambda entry: entry[0].start) - 1
            if index >= 0 and node_number(node) in inside[index][0]:
                raise _late_side_value(inside[index][1])

    # Inside a block

    def run_block(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The block's `forward`."""
        given = kwargs.pop(_CALL, None)
        if given is None:
            return forward(*args, **kwargs)
        call: BlockCall = given.call
        kind = (block, block.training, tuple(call.parts), tuple(call.sliced), tuple(tensors_of((args, kwargs))))
        if kind not in self._layouts:
            self._layouts[kind] = torch.compiler.disable(self._check)(block, forward, (args, kwargs), call)
        layout = self._layouts[kind]
        run = BlockRun(block, layout, call, WholeSequence(call.sizes, self._group, layout.has_other_keys), self._group)
        output = run.run(forward, (args, kwargs))
        if not torch.compiler.is_compiling() and not in_backward():
            self._whole.extend(run.whole_spans)
            if self._is_pipelined:  # where no stage sees the loss's whole graph
                self._check_kept(block, run.whole_spans)
        return output

    def _check(
        self, block: nn.Module, forward: Callable[..., Any], arguments: Arguments, call: BlockCall
    ) -> BlockLayout:
        check = BlockCheck(block, self.blocks[block], forward, self._group)
        layout = check.settle(arguments, call)
        for layer, (name, reason) in zip(layout.gathered, check.faults, strict=True):
            if type(layer) not in self._reported:
                self._reported.add(type(layer))
                rank_zero_info(f"In {name} and its like, each rank runs the whole sequence, as {reason}.")
        return layout

    def _check_kept(self, block: nn.Module, whole_spans: list[range]) -> None:
        for tensor in kept_tensors(block):
            number = -1 if tensor.grad_fn is None else node_number(tensor.grad_fn)
            if number >= self._start and not any(number in span for span in whole_spans):
                raise _late_side_value(self.blocks[block])


class _Opaque:
    """FSDP and checkpoints look for tensors inside dataclasses, and would take the full ones for inputs."""

    def __init__(self, call: BlockCall) -> None:
        self.call = call


def _late_side_value(block: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"The step uses a value from inside {block}, such as an auxiliary loss or a hidden state, which under context "
        "parallelism covers only a part of the sequence. Keep it in an attribute of its layer, from the first step "
        "on, or use another strategy."
    )


def _is_filled(cache: Any) -> bool:
    try:
        return bool(cache.get_seq_length())
    except ValueError:  # it has only recurrent states
        return bool(cache.has_previous_state())


def _is_same(tensor: Tensor | None, other: Tensor | None) -> bool:
    """A checkpoint function or FSDP may have put a view in its place."""
    if tensor is other or tensor is None or other is None or isinstance(tensor, Placeholder):
        return tensor is other
    return not isinstance(other, Placeholder) and tensor.is_set_to(other)
