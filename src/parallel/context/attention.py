"""Attention under context parallelism: the ranks trade parts of the sequence for parts of the heads, and back."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import MisconfigurationException
from ...integrations.transformers import with_query_heads_per_key, wrapping_eager_attention
from ..collectives import exchange, local_shard


class WholeSequence(torch.overrides.TorchFunctionMode):
    """Runs `scaled_dot_product_attention` on the whole sequence and this rank's heads.

    Args:
        name: That of the block.
        sizes: The lengths of the ranks' parts, or `None` where each has the whole.
        note: Is shown each query.
    """

    def __init__(self, name: str, sizes: list[int] | None, group: Any, note: Any = None) -> None:
        super().__init__()
        self._name = name
        self._sizes = sizes
        self._group = group
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        return self._fused(*args, **(kwargs or {}))

    def also_eager(self, block: nn.Module) -> AbstractContextManager[Any]:
        """The context in which the same holds for transformers' eager attention, which Gemma 2 needs."""
        return wrapping_eager_attention(block, self._eager)

    def _fused(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        result = F.scaled_dot_product_attention(*self._by_heads(query, key, value, attn_mask), *args, **kwargs)
        return self._by_positions(result, positions=2, heads=1)

    def _eager(self, attend: Callable[..., Any], layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        query, key, value = args[:3]
        if len(args) > 3:
            mask = args[3]
        else:
            mask = kwargs.pop("attention_mask", None)
        query, key, value, mask = self._by_heads(query, key, value, mask)
        with with_query_heads_per_key(layer, query.size(1) // key.size(1)):
            result, weights = attend(layer, query, key, value, mask, *args[4:], **kwargs)
        if self._sizes is not None:
            weights = None  # they are those of this rank's heads alone
        return self._by_positions(result, positions=1, heads=2), weights

    def _by_heads(self, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> tuple[Tensor, Tensor, Tensor, Any]:
        if self._note is not None:
            self._note(query)
        if (sizes := self._sizes) is None:
            return query, key, value, mask
        group = self._group
        count = len(sizes)
        heads = query.size(1) if query.ndim == 4 else 1
        if heads % count:
            raise MisconfigurationException(
                f"The attention in {self._name} has {heads} heads on a rank, which do not divide between {count} "
                f"context-parallel ranks. Choose a context_parallel_size that divides {heads}."
            )
        if not query.size(2) == key.size(2) == sizes[group.rank()]:
            raise RuntimeError("its attention is not over the sequence alone")
        if mask is not None and mask.size(-1) not in (1, sum(sizes)):
            raise RuntimeError("its attention mask is not that of the whole sequence")
        if mask is not None and mask.ndim > 2 and mask.size(-3) > 1:
            mask = local_shard(mask, -3, [heads // count] * count, group)

        def traded(tensor: Tensor) -> Tensor:
            if tensor.size(1) % count:  # too few heads of keys and values
                tensor = tensor.repeat_interleave(heads // tensor.size(1), 1)
            return exchange(tensor, (1, [tensor.size(1) // count] * count), (2, sizes), group)

        return traded(query), traded(key), traded(value), mask

    def _by_positions(self, result: Tensor, positions: int, heads: int) -> Tensor:
        if (sizes := self._sizes) is None:
            return result
        return exchange(result, (positions, sizes), (heads, [result.size(heads)] * len(sizes)), self._group)
