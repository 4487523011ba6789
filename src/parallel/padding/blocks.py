"""The blocks in one pass through a model: packed, or else padded and observed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...integrations.autograd import in_backward, may_run_again
from ...integrations.compiler import never_compiled
from ...integrations.replacing import replacing
from ...integrations.transformers import also_when_recomputed, checkpoints_itself, collected_outputs, wrapping_attention
from ...utils.nesting import tensors_by_place
from ..checks.probing import Arguments, is_cache, is_probing, map_arguments, without_cache
from ..padded_positions import PaddedPositions
from ..pipeline.mirror import Mirror, attribute_name
from ..recompute.recomputing import recomputed
from .block_check import find_obstacle
from .findings import Finding
from .packing import Packing, filler_for
from .stacks import Stack

ATTRIBUTE = "_padding_pass"
"""A block has it during a pass. Recomputing puts attributes back, and so finds the pass that it belongs to."""

Forward = Callable[..., Any]


def run_block(block: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """The `forward` of a block, inside of recomputing and compiling."""
    current: Pass | None = vars(block).get(ATTRIBUTE)
    if current is None or is_probing.get() or not current.fits(args, kwargs):
        return forward(*args, **kwargs)
    return current.run(block, forward, args, kwargs)


@dataclass(eq=False)
class Pass:
    """One call of a model, whose blocks from `first_block` on are packed.

    Attributes:
        attend: Takes a packing, and then the arguments for a wrapper of attention.
        has_run: Whether a block has taken part.
    """

    stack: Stack
    packing: Packing
    padded: PaddedPositions
    attend: Callable[..., Any]
    first_block: int
    has_run: bool = False

    @never_compiled
    def fits(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Not where the model has added positions, or merged some, since it got the mask."""
        hidden = _first_tensor((args, kwargs))
        fits = hidden is not None and hidden.ndim == 3 and hidden.shape[:2] == self.packing.shape
        self.has_run |= fits
        return fits

    def run(self, block: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._index_of(block) < self.first_block:
            return forward(*args, **kwargs)
        return self._run_packed(self.packing, block, forward, args, kwargs)

    @never_compiled
    def _index_of(self, block: nn.Module) -> int:
        return list(self.stack.blocks).index(block)

    def _run_packed(
        self, packing: Packing, block: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Of this, only `forward` is compiled."""
        stack, (args, kwargs) = self._enter(packing, block, args, kwargs)
        try:
            output = forward(*args, **kwargs)
        finally:
            _close(stack)
        return self._with_padding(packing, output)

    @never_compiled
    def _enter(
        self, packing: Packing, block: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> tuple[ExitStack, Arguments]:
        arguments = packing.pack_arguments(args, kwargs)
        stack = ExitStack()
        stack.enter_context(also_when_recomputed(block, partial(wrapping_attention, partial(self.attend, packing))))
        stack.enter_context(self._unpacking_collected(packing))
        for cache in filter(is_cache, (*args, *kwargs.values())):
            stack.enter_context(replacing(vars(cache), update=partial(_update_cache, packing, cache.update)))
        return stack, arguments

    @contextmanager
    def _unpacking_collected(self, packing: Packing) -> Iterator[None]:
        """What transformers records inside a block, such as a router's logits, gets its padded shape."""
        lengths = {key: len(items) for key, items in collected_outputs().items()}
        yield
        for key, items in collected_outputs().items():
            for index in range(lengths.get(key, 0), len(items)):
                item = items[index]
                if isinstance(item, Tensor) and item.ndim == 2 and len(item) == packing.count:
                    items[index] = self._unpacked(packing, item.unsqueeze(0)).flatten(0, 1)
                elif isinstance(item, Tensor) and item.shape[:2] == (1, packing.count):
                    items[index] = self._unpacked(packing, item)

    @never_compiled
    def _with_padding(self, packing: Packing, output: Any) -> Any:
        hidden = _first_tensor(output)
        if hidden is None or hidden.shape[:2] != (1, packing.count):
            raise RuntimeError("it does not return a sequence of the same length first")
        return _replaced(output, hidden, self._unpacked(packing, hidden))

    def _unpacked(self, packing: Packing, packed: Tensor) -> Tensor:
        padded = packing.unpack(packed, filler_for if packed.is_floating_point() else None)
        self.padded.guard_gradient(padded, self.padded.mask)
        return padded


@dataclass(eq=False)
class ObservedPass(Pass):
    """It computes all positions, and adds to `finding` what stands in the way of leaving some out.

    Attributes:
        checks_blocks: Whether each block is compared with its packed form.
        may_recompute: Whether blocks may run again in the backward pass, so that the padding takes no memory.
        shared: The experts that other ranks take part in, which a check has to do without.
    """

    finding: Finding = field(default_factory=Finding)
    checks_blocks: bool = True
    may_recompute: bool = True
    shared: frozenset[nn.Module] = frozenset()
    _latest: tuple[int, Tensor] | None = None

    @never_compiled
    def run(self, block: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        if in_backward():
            return forward(*args, **kwargs)
        index = self._index_of(block)
        name = self.stack.blocks[block]
        if self._latest is not None and not self._follows_latest(index, _first_tensor((args, kwargs))):
            self._note_obstacle(index, f"{name} does not get the output of the block before it")

        obstacle = None
        if self.checks_blocks:
            packed = partial(self._run_packed, self.packing.shuffled(), block, forward)
            obstacle = find_obstacle(block, forward, packed, (args, kwargs), self.packing, self.shared)
        elif index < self.first_block:  # as the pass before has found
            return forward(*args, **kwargs)
        mirror = Mirror(list(block.modules()))
        is_recomputed = may_run_again() or checkpoints_itself(block)
        if obstacle is None and self.may_recompute and torch.is_grad_enabled() and not is_recomputed:
            output = _recomputed(block, forward, args, kwargs)
        else:
            output = forward(*args, **kwargs)
        for change in mirror.changed():
            if obstacle is None and _first_tensor(change.new) is not None:
                obstacle = f"keeps a statistic or a result, in {attribute_name(change.keys)}"
        if obstacle is not None:
            self._note_obstacle(index + 1, f"{name} {obstacle}")
            self._latest = None
            return output

        hidden = _first_tensor(output)
        assert hidden is not None
        if index == len(self.stack.blocks) - 1:
            self._latest = None
            return _replaced(output, hidden, self.padded.guard(hidden, self.padded.mask))
        finding = self.finding
        self.padded.guard_gradient(hidden, self.padded.mask, applies=lambda: index >= finding.first_block)
        self._latest = index, hidden.detach().clone()
        return output

    def _follows_latest(self, index: int, hidden: Tensor | None) -> bool:
        """Code between two blocks may mix positions. It is let pass if it only casts them."""
        assert self._latest is not None and hidden is not None
        latest_index, latest = self._latest
        return latest_index >= index or torch.allclose(latest.to(hidden.dtype), hidden, 0, 0, equal_nan=True)

    def _note_obstacle(self, first_block: int, obstacle: str) -> None:
        self.finding.take_over(Finding(first_block=first_block, obstacle=obstacle))


def _recomputed(block: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
    """Only the first run gets a cache of keys and values, which it adds to."""
    first_arguments = [(args, kwargs)]

    def run(*args: Any, **kwargs: Any) -> Any:
        if first_arguments:
            args, kwargs = first_arguments.pop()
        return forward(*args, **kwargs)

    args, kwargs = without_cache(args, kwargs)
    return recomputed(block, run, *args, **kwargs)


@never_compiled
def _update_cache(packing: Packing, update: Forward, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The cache was empty, so attention needs only the new keys and values."""
    update(packing.unpack_heads(key), packing.unpack_heads(value), *args, **kwargs)
    return key, value


@never_compiled
def _close(stack: ExitStack) -> None:
    stack.close()


def _first_tensor(values: object) -> Tensor | None:
    return next((tensor for _, tensor in tensors_by_place(values)), None)


def _replaced(output: Any, old: Tensor, new: Tensor) -> Any:
    (output,), _ = map_arguments(lambda _, value: new if value is old else value, [output], {})
    return output
