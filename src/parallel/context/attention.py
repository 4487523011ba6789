"""Attention under context parallelism: the ranks trade parts of the sequence for parts of the heads, and back."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ...integrations.transformers import with_own_heads, wrapping_eager_attention
from ..checks.probing import stop_if_any_failed
from ..collectives import balanced_sizes, exchange, local_shard


class WholeSequence(torch.overrides.TorchFunctionMode):
    """Runs `scaled_dot_product_attention` on the whole sequence and this rank's heads, in one call of a block.

    Args:
        sizes: The lengths of the ranks' parts, or `None` where each has the whole.
        is_cross: Takes the number of the attention in the block, and its keys. It says whether those are of another
            sequence, which every rank has whole, so that nothing has to be traded.
        note: Is shown each query and key.

    Attributes:
        is_paused: Set inside a layer that is given the whole sequence.
    """

    def __init__(
        self,
        sizes: list[int] | None,
        group: ProcessGroup,
        is_cross: Callable[[int, Tensor], bool],
        note: Callable[[Tensor, Tensor], None] | None = None,
    ) -> None:
        super().__init__()
        self._sizes = sizes
        self._group = group
        self._is_cross = is_cross
        self._note = note
        self._calls = 0
        self.is_paused = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention or self.is_paused:
            return func(*args, **(kwargs or {}))
        return self._fused(*args, **(kwargs or {}))

    def also_eager(self, block: nn.Module) -> AbstractContextManager[Any]:
        """The context in which the same holds for transformers' eager attention, which Gemma 2 needs."""
        return wrapping_eager_attention(block, self._eager)

    def _fused(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        query, key, value, mask, heads = self._by_heads(query, key, value, attn_mask)
        result = F.scaled_dot_product_attention(query, key, value, mask, *args, **kwargs)
        return self._by_positions(result, heads, position_dimension=2, head_dimension=1)

    def _eager(self, attend: Callable[..., Any], layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_paused:
            return attend(layer, *args, **kwargs)
        query, key, value = args[:3]
        if len(args) > 3:
            mask = args[3]
        else:
            mask = kwargs.pop("attention_mask", None)
        query, key, value, mask, heads = self._by_heads(query, key, value, mask)
        if heads is None:
            return attend(layer, query, key, value, mask, *args[4:], **kwargs)
        start = sum(heads[: self._group.rank()])
        with with_own_heads(layer, slice(start, start + query.size(1)), query.size(1) // key.size(1)):
            result, _ = attend(layer, query, key, value, mask, *args[4:], **kwargs)
        # The attention map is that of this rank's heads alone.
        return self._by_positions(result, heads, position_dimension=1, head_dimension=2), None

    def _by_heads(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any
    ) -> tuple[Tensor, Tensor, Tensor, Any, list[int] | None]:
        """The arguments for this rank, and the number of each rank's heads if they have been traded."""
        number = self._calls
        self._calls += 1
        if self._note is not None:
            self._note(query, key)
        sizes = self._sizes
        group = self._group
        if sizes is None:
            return query, key, value, mask, None
        if query.size(-2) != sizes[group.rank()]:
            raise RuntimeError("its attention is not over the sequence alone")
        if self._is_cross(number, key):
            if mask is not None and mask.ndim > 1 and mask.size(-2) == sum(sizes):
                mask = local_shard(mask, -2, sizes, group)
            return query, key, value, mask, None

        head_count = query.size(1) if query.ndim == 4 else 1
        if head_count < len(sizes):
            raise RuntimeError(f"its attention has {head_count} heads on a rank, which are too few to divide")
        if key.size(2) != query.size(2):
            raise RuntimeError("its attention is not over the sequence alone")
        if mask is not None and mask.size(-1) not in (1, sum(sizes)):
            raise RuntimeError("its attention mask is not that of the whole sequence")
        heads = balanced_sizes(head_count, len(sizes))
        if mask is not None and mask.ndim > 2 and mask.size(-3) > 1:
            mask = local_shard(mask, -3, heads, group)

        def traded(tensor: Tensor) -> Tensor:
            if tensor.size(1) % len(sizes):  # each query then takes a copy of its keys and values along
                tensor = tensor.repeat_interleave(head_count // tensor.size(1), 1)
            return exchange(tensor, (1, balanced_sizes(tensor.size(1), len(sizes))), (2, sizes), group)

        self._before_collective()
        return traded(query), traded(key), traded(value), mask, heads

    def _by_positions(
        self, result: Tensor, heads: list[int] | None, position_dimension: int, head_dimension: int
    ) -> Tensor:
        if heads is None or self._sizes is None:
            return result
        self._before_collective()
        return exchange(result, (position_dimension, self._sizes), (head_dimension, heads), self._group)

    def _before_collective(self) -> None:
        if self._note is not None:  # a check, which may have failed on another rank
            stop_if_any_failed(self._group)
