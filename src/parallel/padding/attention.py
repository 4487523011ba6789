"""Attention for packed tokens. Each gets the keys, the mask and the bias that it would have got in its padded row."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...integrations.compiler import never_compiled
from ...integrations.transformers import attention_kind
from ...utils.messages import SaidOnce
from ..checks.probing import compares_values, first_difference, is_probing, map_arguments
from .packing import Packing, is_over_pairs

SHORTEST_ROW = 24
"""On the CPU, each row gets a call of its own if they have this many tokens on average."""

_Attend = Callable[..., Any]
_LIMITS_OF_SIGHT = ("sliding_window", "attention_chunk_size", "local_attention", "window_size")


class PackedAttention:
    """That of one module's layers."""

    def __init__(self, say: SaidOnce) -> None:
        self._say = say
        self._has_varlen: dict[nn.Module, bool] = {}

    @never_compiled
    def run(
        self, packing: Packing, has_plain_mask: bool, attend: _Attend, layer: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        """In the place of one of transformers' attention functions.

        Args:
            has_plain_mask: Whether the model was given nothing but the padding mask that could shape its attention.
        """
        query, key, value, *others = args
        if any(each.ndim != 4 or (len(each), each.size(2)) != (1, packing.count) for each in (query, key, value)):
            raise RuntimeError("its attention is not over the tokens alone")
        if not others:
            others = [kwargs.pop("attention_mask", None)]
        call = _Call(packing, attend, layer, (query, key, value), others, kwargs)
        if packing.is_shuffled:
            return call.in_padded_places(), None
        if query.is_cpu and call.suits_rows():
            return call.row_by_row(), None
        if has_plain_mask and call.suits_varlen() and not is_probing.get():
            if layer not in self._has_varlen:
                self._has_varlen[layer] = self._check_varlen(call)
            if self._has_varlen[layer]:
                return call.varlen(), None
        return call.in_padded_places(), None

    def _check_varlen(self, call: "_Call") -> bool:
        try:
            with torch.no_grad():
                differs = first_difference({"result": call.varlen()}, {"result": call.in_padded_places()})
            fault = "gives another result" if differs else None
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # such as a card or a size of head that it does not take
            fault = f"fails ({str(error).splitlines()[0]})"
        if fault is not None:
            self._say(f"skip_padding: attention runs on padded rows, as the variable-length kernel {fault}.", "varlen")
        return fault is None


class _Call:
    """Each method gives the result in its own way, with the shape `(1, tokens, heads, features)`."""

    def __init__(
        self,
        packing: Packing,
        attend: _Attend,
        layer: nn.Module,
        inputs: tuple[Tensor, Tensor, Tensor],
        args: list[Any],
        kwargs: dict[str, Any],
    ) -> None:
        self._packing = packing
        self._attend = attend
        self._layer = layer
        self._inputs = inputs
        self._args = args
        self._kwargs = kwargs

    def in_padded_places(self) -> Tensor:
        """This works anywhere."""
        padded = map(self._packing.unpack_heads, self._inputs)
        result, _ = self._attend(self._layer, *padded, *self._args, **self._kwargs)
        return self._packing.pack(result)

    def suits_rows(self) -> bool:
        packing = self._packing
        rows, length = packing.shape
        is_long = packing.count >= SHORTEST_ROW * rows
        # An estimate is for a GPU.
        return is_long and is_over_pairs(self._args[0], length) and packing.spans is not None and compares_values.get()

    def row_by_row(self) -> Tensor:
        packing = self._packing
        assert packing.spans is not None
        # Split along the positions first, so that the gradients are joined in the layout that they came from.
        parts = [each.transpose(1, 2).split(packing.lengths, 1) for each in self._inputs]
        results = []
        for row, span in enumerate(packing.spans):
            if span.start == span.stop:
                continue
            (mask, *args), kwargs = self._arguments_of_row(row, span)
            if self._hides_nothing_more(mask):
                mask = None  # the kernel is then faster, and needs no copies of shared keys
            inputs = [each[row].transpose(1, 2) for each in parts]
            results.append(self._attend(self._layer, *inputs, mask, *args, **kwargs)[0])
        return torch.cat(results, 1)

    def _arguments_of_row(self, row: int, span: slice) -> tuple[Any, dict[str, Any]]:
        def of_row(_: Any, value: Any) -> Any:
            if not is_over_pairs(value, self._packing.shape[1]):
                return value
            if len(value) > 1:
                value = value[row : row + 1]
            if value.size(2) > 1:
                value = value[:, :, span]
            return value[..., span]

        return map_arguments(of_row, self._args, self._kwargs)

    @property
    def _is_causal(self) -> bool:
        """What transformers assumes where there is no mask."""
        given = self._kwargs.get("is_causal")
        return bool(getattr(self._layer, "is_causal", True) if given is None else given)

    def _hides_nothing_more(self, mask: Tensor) -> bool:
        if attention_kind(self._layer) != "sdpa" or mask.dtype != torch.bool:
            return False
        everything = torch.ones_like(mask)
        return torch.equal(mask, everything.tril() if self._is_causal else everything)

    def suits_varlen(self) -> bool:
        query = self._inputs[0]
        options = self._kwargs
        length = self._packing.shape[1]
        if not query.is_cuda or self._kernel_dtype not in (torch.float16, torch.bfloat16):
            return False
        if attention_kind(self._layer) != "sdpa" or options.get("dropout") or len(self._args) > 1:
            return False
        has_bias = any(isinstance(each, Tensor) and each.is_floating_point() for each in options.values())
        limits = [getattr(self._layer.config, name, None) for name in _LIMITS_OF_SIGHT]
        sees_all = all(not limit or 2 * length <= limit for limit in limits)
        return self._packing.has_only_real and self._packing.spans is not None and sees_all and not has_bias

    @property
    def _kernel_dtype(self) -> torch.dtype:
        if torch.is_autocast_enabled("cuda"):
            return torch.get_autocast_dtype("cuda")
        return self._inputs[0].dtype

    def varlen(self) -> Tensor:
        """torch's kernel for rows of several lengths."""
        from torch.nn.attention import varlen

        heads = self._inputs[0].size(1)
        inputs = []
        for each in self._inputs:
            by_token = each[0].transpose(0, 1).to(self._kernel_dtype)
            if by_token.size(1) != heads:
                by_token = by_token.repeat_interleave(heads // by_token.size(1), 1)
            inputs.append(by_token.contiguous())
        lengths = [length for length in self._packing.lengths if length]
        starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cpu")
        starts = starts.to(inputs[0].device, non_blocking=True)
        window = (-1, 0) if self._is_causal else (-1, -1)
        scale = self._kwargs.get("scaling")
        query, key, value = inputs
        result: Any = varlen.varlen_attn(
            query, key, value, starts, starts, max(lengths), max(lengths), scale=scale, window_size=window
        )
        return result.unsqueeze(0)  # type: ignore[no-any-return]
