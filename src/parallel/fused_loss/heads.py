"""Finding a module's output layers, and making them return lazy logits."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...integrations.autograd import may_run_again
from ...integrations.compiler import never_compiled
from ...integrations.dtensor import is_sharded
from ...integrations.fsdp.in_place import GatheredParameter
from ...integrations.fsdp.units import is_unit
from ...integrations.modules import parameter_dict
from ...integrations.peft import active_lora, is_lora_linear
from ...integrations.replacing import replacing
from ...integrations.transformers import declared_output_layer, is_plain_linear
from ...utils.messages import SaidOnce
from ...utils.shadowed import Shadowed
from ..blocks import submodules_by_name
from ..collectives import sum_gradient
from ..fsdp.units import repeated_blocks
from ..host_reads import HostReads
from ..padded_positions import PaddedPositions
from . import functions  # noqa: F401  (it gives the logits their fused functions)
from .logits import lazy_logits
from .matrix import LayerCall, with_copied_weights
from .recipe import Factors, Groups


def find_heads(root: nn.Module) -> dict[nn.Module, str]:
    """Those that Hugging Face models declare, and the linear layers outside of blocks with an output for each word.

    A wrong guess costs only time.
    """
    tables = [each for each in root.modules() if isinstance(each, nn.Embedding)]
    declared = {declared_output_layer(each) for each in root.modules()}
    of_declared = {inner for each in declared if each is not None for inner in each.modules()}
    of_blocks = {inner for block in repeated_blocks(root) for inner in block.modules()}
    modules = submodules_by_name(root)

    heads = {}
    for name, module in modules.items():
        layer = module.get_submodule("base_layer") if is_lora_linear(module) else module
        if not is_plain_linear(layer) or ".lora_" in name or (module in of_blocks and module not in of_declared):
            continue
        outputs, inputs = vars(layer)["out_features"], vars(layer)["in_features"]
        is_tied = any(parameter_dict(layer).get("weight") is table.weight for table in tables)
        has_words = outputs > inputs and any(table.num_embeddings == outputs for table in tables)
        if module in of_declared or is_tied or has_words:
            heads[module] = name
    return heads


class FusedHeads:
    """Those of one module.

    Args:
        elsewhere: Those that another stage of a pipeline runs.
        groups: Those for a layer whose weight has only this rank's words.
        padded: Gives the padded positions of the model that is running.
    """

    def __init__(
        self,
        root: nn.Module,
        heads: dict[nn.Module, str],
        elsewhere: set[nn.Module],
        groups: Groups,
        padded: Callable[[], PaddedPositions | None],
    ) -> None:
        self._heads = heads
        self._elsewhere = elsewhere
        self._groups = groups
        self._padded = padded
        self._say = SaidOnce()
        # FSDP frees the weights of a unit when its `forward` returns, which may be before the loss.
        in_units = {inner for each in root.modules() if is_unit(each) for inner in each.modules()}
        self._freed_early = {head for head in heads if not in_units.isdisjoint(head.modules())}
        self._forwards = {head: partial(self._forward, head) for head in heads}
        self._own_forwards: dict[nn.Module, Callable[..., Any]] = {}
        self._host_reads = HostReads(None, may_wait=False)
        self._calls: list[LayerCall] = []

    @contextmanager
    def fusing(self, host_reads: HostReads) -> Iterator[None]:
        """The context of a call of the module, in which its weights are gathered and do not change."""
        self._host_reads = host_reads
        self._own_forwards = {head: head.forward for head in self._heads}
        try:
            with ExitStack() as stack:
                for head, forward in self._forwards.items():
                    stack.enter_context(replacing(vars(head), forward=forward))
                yield
            for call in self._calls:
                call.outlast_weights()
        finally:
            self._calls = []
            self._host_reads = HostReads(None, may_wait=False)

    @never_compiled
    def _forward(self, head: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        name = self._heads[head]
        input = args[0] if len(args) == 1 and not kwargs else None
        padded = self._padded()
        factors = None
        if head not in self._elsewhere and isinstance(input, Tensor) and self._may_fuse(name, input):
            if isinstance(input, Shadowed):
                padded = PaddedPositions(input.unknown_rows(), shadows=input.shadows)
                input = input.without_shadow()
            elif padded is not None and (padded.mask.shape != input.shape[:-1] or padded.shadows is not None):
                padded = None
            factors = self._factors(head, input)
        if factors is None:
            output = self._own_forwards[head](*args, **kwargs)
            if not isinstance(output, Factors):
                return output
            factors = output  # from the stage of a pipeline that has the layer
        elif head in self._freed_early:
            factors = with_copied_weights(factors)

        self._say(f"fused_loss: the logits of {name} are computed in chunks, together with the loss.")
        groups = self._groups
        if len(factors.weights[0]) == factors.words:
            groups = Groups(None, groups.rows, None if groups.rows is None else groups.host)
        self._calls.append(LayerCall(self._host_reads, padded, partial(self._say_computed, name)))
        return lazy_logits(factors, groups, self._calls[-1])

    def _say_computed(self, name: str, user: str) -> None:
        self._say(f"fused_loss: the logits of {name} are computed whole where {user} needs them.", topic=name)

    def _may_fuse(self, name: str, input: Tensor) -> bool:
        is_decoding = input.ndim == 3 and input.size(1) == 1
        if type(input) not in (Tensor, Shadowed) or input.ndim < 2 or input.is_nested or is_decoding:
            return False
        if may_run_again():
            self._say(f"fused_loss: {name} runs as before where it is inside an activation checkpoint.")
            return False
        return bool(input.numel()) and input.is_floating_point()

    def _factors(self, head: Any, input: Tensor) -> Factors | None:
        base = head
        adapters: list[Any] | None = []
        if is_lora_linear(head):
            base = head.base_layer
            adapters = active_lora(head)
        if adapters is None or input.size(-1) != base.in_features:
            return None
        layers = [base, *(b for _, _, b, _ in adapters)]
        is_split = is_sharded(base.weight)
        if not all(self._is_usable(layer, is_split) for layer in layers):
            return None
        dtype = base.weight.dtype
        if torch.is_autocast_enabled(input.device.type) and torch.float64 not in (dtype, input.dtype):
            dtype = torch.get_autocast_dtype(input.device.type)
        elif input.dtype != dtype:
            return None

        inputs = [input]
        for dropout, a, _, scale in adapters:
            inputs.append(a(dropout(input.to(a.weight.dtype))) * scale)
        # A copy, if only because the step may change its tensor in place before the logits are read.
        inputs = [each.to(dtype, memory_format=torch.contiguous_format, copy=True) for each in inputs]
        if is_split:
            assert self._groups.words is not None
            inputs = [sum_gradient(each, self._groups.words) for each in inputs]
        weights = [_own_part(layer.weight).to(dtype) for layer in layers]
        bias = None if base.bias is None else _own_part(base.bias).to(dtype)
        return Factors(tuple(inputs), tuple(weights), bias, len(base.weight))

    def _is_usable(self, layer: Any, is_split: bool) -> bool:
        """Not if its weight is quantized, is on another stage, or is divided other than by words."""
        weight = layer.weight
        if not is_split:
            return type(weight) in (nn.Parameter, GatheredParameter, Tensor)
        if self._groups.words is None or not is_sharded(weight) or weight.device_mesh.ndim > 1:
            return False
        return weight.placements[0].is_shard(0) and weight.device_mesh.get_group() is self._groups.words


def _own_part(weight: Any) -> Tensor:
    part: Tensor = weight.to_local() if is_sharded(weight) else weight
    return part
