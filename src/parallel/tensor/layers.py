"""Tensor parallelism: layers that compute with this rank's part of their weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...integrations.autograd import in_backward
from ...integrations.dtensor import is_sharded, local_region
from ...integrations.modules import parameter_dict
from ...integrations.replacing import replacing
from ...integrations.tensors import write_count
from ...utils.nesting import tensors_by_place
from ..checks.probing import (
    Fault,
    check_split,
    first_difference,
    is_probing,
    map_arguments,
    probing,
    widened,
    without_cache,
)
from ..checks.samples import sample_of
from ..collectives import gather, local_shard, scatter, shard_sizes, sum_gradient, sum_parts
from .dropout import SplitDropout, dropout_rates
from .styles import COLUMNS, COLUMNS_GATHERED, ON_PARTS, ROWS, ROWS_SCATTERED, VOCABULARY, Plan


def shard(whole: Tensor, dimension: int, mesh: Any) -> Tensor:
    """A `DTensor` with a copy of this rank's part."""
    from torch.distributed.tensor import DTensor, Shard

    part = local_shard(whole.detach(), dimension, shard_sizes(whole.size(dimension), mesh.size()), mesh.get_group())
    part = part.clone(memory_format=torch.contiguous_format)
    strides = torch.empty(whole.shape, device="meta").stride()
    return DTensor.from_local(part, mesh, [Shard(dimension)], shape=whole.shape, stride=strides)


def split_layers(
    root: nn.Module, plan: Plan, boundaries: set[nn.Module], group: Any, is_here: Callable[[nn.Module], bool]
) -> None:
    """Give the plan's layers a `forward` for their shards. Features are whole between any two `boundaries`."""
    names = {module: name for name, module in root.named_modules()}
    regions: dict[nn.Module, _Region] = {}
    for owner in reversed(names):  # the innermost that holds both halves of a pair
        inside = list(owner.modules())
        layers = [each for each in inside if each in plan and each not in regions]
        is_callable = owner is not root and type(owner).forward is not nn.Module.forward
        if is_callable and {COLUMNS, ROWS} <= set(map(plan.get, layers)) and boundaries.isdisjoint(inside[1:]):
            region = _Region(owner, {each: plan[each] for each in layers}, names, group)
            regions |= dict.fromkeys(layers, region)
            if is_here(owner):
                vars(owner)["forward"] = partial(region.run, owner.forward)
    for layer, style in plan.items():
        function = {VOCABULARY: _look_up, ON_PARTS: _on_parts}.get(style, _multiply)
        if is_here(layer):
            vars(layer)["forward"] = partial(function, layer, layer.forward, style, regions.get(layer), group)


class _Region:
    """A module inside which features stay split, from its `"colwise"` layers to its `"rowwise"` ones."""

    def __init__(self, owner: nn.Module, plan: Plan, names: dict[nn.Module, str], group: Any) -> None:
        self._owner = owner
        self._plan = plan
        self._names = names
        self._group = group
        self._is_running = self._is_checked = self._gathers_outputs = False
        self._entered: tuple[Tensor, int, Tensor] | None = None
        self._rates = dropout_rates(owner)
        self._has_dropout: bool | None = None  # unknown before the first call in training mode
        self.dropout: SplitDropout | None = None

    @property
    def is_running(self) -> bool:
        return not self._gathers_outputs and (self._is_running or in_backward())

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_checked and not is_probing.get():
            torch.compiler.disable(self._check)(forward, *without_cache(args, kwargs))
        if self._may_have_dropout() and not is_probing.get():
            return torch.compiler.disable(self._run_with_dropout)(forward, args, kwargs)
        return self._run(forward, args, kwargs)

    def _may_have_dropout(self) -> bool:
        """Following the features takes time, which a module without dropout is spared."""
        if self._owner.training and self._has_dropout is not False:
            return True
        return any(layer.training and getattr(layer, name) for layer, name in self._rates)

    def _run_with_dropout(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.dropout = dropout = SplitDropout(self._names[self._owner], self._group.rank())
        try:
            with dropout:
                output = self._run(forward, args, kwargs)
        finally:
            self.dropout = None
        if self._owner.training:
            self._has_dropout = self._has_dropout or dropout.has_drawn
        return output

    def _run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._is_running = True
        try:
            return forward(*args, **kwargs)
        finally:
            self._is_running = False
            self._entered = None

    def enter(self, tensor: Tensor) -> Tensor:
        """Layers that take the same input, as those for query, key and value do, share one all-reduce."""
        if not self._is_running or not tensor.requires_grad or torch.compiler.is_compiling():
            return sum_gradient(tensor, self._group)
        if not torch.is_grad_enabled():
            return tensor
        if self._entered is None or self._entered[0] is not tensor or self._entered[1] != write_count(tensor):
            self._entered = tensor, write_count(tensor), sum_gradient(tensor, self._group)
        return self._entered[2]

    def _check(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> None:
        # Whole, the features take as many times the memory as there are ranks, and comparing them takes more.
        sample = sample_of(self._owner, args, kwargs, shrink=4 * self._group.size())
        inputs = [(args, kwargs)] if sample is None else [sample, (args, kwargs)]
        check_split(self._owner, inputs, partial(self._find_fault, forward), self._group)
        self._is_checked = True

    def _find_fault(self, forward: Callable[..., Any], arguments: Any, in_float32: bool) -> Fault:
        name = self._names[self._owner]
        ranks = self._group.size()
        advice = (
            f"Between a {COLUMNS!r} layer and a {ROWS!r} one, each rank has only some heads or features, so the code "
            "there must take their number from the shape, and must not mix them. Otherwise use the styles "
            f"{COLUMNS_GATHERED!r} and {ROWS_SCATTERED!r} in tensor_parallel_plan."
        )
        try:
            values, gradients = self._probe(forward, arguments, in_float32, is_whole=True)
            own_values, own_gradients = self._probe(forward, arguments, in_float32, is_whole=False)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"{name} fails when it is split over {ranks} ranks ({error}). {advice}", error
        floor = 1e-2 * max((float(each.norm()) for each in gradients.values()), default=0)
        what = first_difference(own_values, values) or first_difference(own_gradients, gradients, floor)
        if what is None:
            return None, None
        if what in gradients:
            advice += f" A layer that works on each head alike, such as a norm, needs the style {ON_PARTS!r}."
        return f"Splitting {name} over {ranks} ranks changes {what}. {advice}", None

    def _probe(self, forward: Any, arguments: Any, in_float32: bool, is_whole: bool) -> tuple[dict[str, Tensor], ...]:
        """What each rank must get as one process would: the outputs, and the gradients of all that is not split.

        For the whole result, each layer gathers its output. So no weight has to be gathered.
        """
        values: dict[str, Tensor] = {}
        leaves: dict[str, Tensor] = {}

        def as_leaf(place: Any, value: Any) -> Any:
            if not (isinstance(value, Tensor) and value.is_floating_point()):
                return value
            if "mask" in str(place) or (leaves and not value.requires_grad):
                return value.detach()
            leaves[f"the gradient of its argument {place[0]!r}"] = leaf = value.detach().requires_grad_()
            return leaf.clone()

        def note_input(layer: nn.Module, inputs: Any, _: Any) -> None:
            features = inputs[0].detach()
            if is_whole:
                sizes = shard_sizes(features.size(-1), self._group.size())
                features = local_shard(features, -1, sizes, self._group).clone()
            values[f"the input of {self._names[layer]}"] = features

        args, kwargs = widened(arguments) if in_float32 else arguments
        trained = [name for name, each in self._owner.named_parameters() if each.requires_grad and not is_sharded(each)]
        self._gathers_outputs = is_whole
        try:
            with torch.enable_grad():
                args, kwargs = map_arguments(as_leaf, args, kwargs)
            with probing(self._owner, in_float32), torch.enable_grad():
                copies = dict(self._owner.named_parameters(remove_duplicate=False))
                for name in trained:
                    leaves[f"the gradient of {self._names[self._owner]}.{name}"] = copies[name].requires_grad_()
                for layer in (each for each, style in self._plan.items() if style == ROWS):
                    layer.register_forward_hook(note_input)
                output = forward(*args, **kwargs) if is_whole else self._run(forward, args, kwargs)
                outputs = [each for _, each in tensors_by_place(output)][:1]  # others may have a value for each head
                if outputs:
                    values["its output"] = outputs[0].detach()
                weighed = [(each * _pattern(each)).sum() for each in outputs if each.requires_grad]
                found: Any = ()
                if weighed and leaves:
                    found = torch.autograd.grad(weighed, list(leaves.values()), allow_unused=True)
        finally:
            self._gathers_outputs = False
        return values, {name: each for name, each in zip(leaves, found, strict=False) if each is not None}


def _pattern(like: Tensor) -> Tensor:
    return torch.arange(like.numel(), device=like.device).remainder_(7).sub_(3).view(like.shape)


def _multiply(layer: Any, forward: Any, style: str, region: _Region | None, group: Any, /, input: Tensor) -> Any:
    weight = layer.weight
    bias = layer.bias
    if not is_sharded(weight):
        return forward(input)
    stays_split = style in (COLUMNS, ROWS) and region is not None and region.is_running
    if style in (COLUMNS, COLUMNS_GATHERED):
        entered = sum_gradient(input, group) if region is None else region.enter(input)
        part = F.linear(entered, weight.to_local(), None if bias is None else bias.to_local())
        if stays_split:
            output = part
        else:
            output = gather(part, -1, shard_sizes(weight.size(0), group.size()), group)
    else:
        if stays_split:
            part = input
        else:
            part = scatter(input, -1, shard_sizes(weight.size(1), group.size()), group)
        total = sum_parts(F.linear(part, weight.to_local()), group)
        output = total if bias is None else total + bias.to(total.dtype)
    if region is not None and region.dropout is not None:
        region.dropout.note(output, is_split=stays_split and style == COLUMNS)
    return output


def _look_up(layer: Any, forward: Any, style: str, region: Any, group: Any, /, input: Tensor) -> Any:
    """Each rank looks up the rows that it has. The layer's own `forward` runs, as it may scale them."""
    if not is_sharded(weight := layer.weight):
        return forward(input)
    rows = local_region(weight)[0]
    is_own = (input >= rows.start) & (input < rows.stop)
    is_invalid = (input < 0) | (input >= weight.size(0))  # which is to fail as in one process
    indices = torch.where(is_own, input - rows.start, is_invalid * -1)
    has_padding = layer.padding_idx is not None and rows.start <= layer.padding_idx < rows.stop
    with (
        replacing(parameter_dict(layer), weight=weight.to_local()),
        replacing(vars(layer), padding_idx=layer.padding_idx - rows.start if has_padding else None),
    ):
        return sum_parts(forward(indices) * is_own.unsqueeze(-1), group)


def _on_parts(layer: Any, forward: Any, style: str, region: Any, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    if region is None or not region.is_running:
        return forward(*args, **kwargs)
    summed = {name: sum_gradient(each, group) for name, each in parameter_dict(layer).items() if each is not None}
    with replacing(parameter_dict(layer), **summed):
        return forward(*args, **kwargs)
