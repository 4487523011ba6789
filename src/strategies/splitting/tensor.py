"""Tensor parallelism: layers that compute with this rank's part of their weights."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...utils.nesting import tensors_by_place
from ...utils.replacing import replacing
from ...utils.shards import gather_whole, is_sharded, local_region
from .collectives import gather, own_part, scatter, shard_sizes, sum_gradient, sum_parts
from .probing import (
    first_difference,
    in_backward,
    is_probing,
    map_arguments,
    probing,
    refuse_together,
    without_cache,
)
from .tensor_plan import COLUMNS, COLUMNS_GATHERED, ON_PARTS, ROWS, ROWS_SCATTERED, VOCABULARY, Plan


def shard(whole: Tensor, dimension: int, mesh: Any) -> Tensor:
    """A `DTensor` with a copy of this rank's part."""
    from torch.distributed.tensor import DTensor, Shard

    part = own_part(whole.detach(), dimension, shard_sizes(whole.size(dimension), mesh.size()), mesh.get_group())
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
        self._owner, self._plan, self._names, self._group = owner, plan, names, group
        self._is_running = self._is_checked = False
        self._entered: tuple[Tensor, int, Tensor] | None = None

    @property
    def is_running(self) -> bool:
        return self._is_running or in_backward()

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_checked and not is_probing.get():
            torch.compiler.disable(self._check)(forward, *without_cache(args, kwargs))
        return self._run(forward, args, kwargs)

    def _run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._is_running = True
        try:
            return forward(*args, **kwargs)
        finally:
            self._is_running, self._entered = False, None

    def enter(self, tensor: Tensor) -> Tensor:
        """Layers that take the same input, as those for query, key and value do, share one all-reduce."""
        if not self._is_running or not tensor.requires_grad or torch.compiler.is_compiling():
            return sum_gradient(tensor, self._group)
        if not torch.is_grad_enabled():
            return tensor
        if self._entered is None or self._entered[0] is not tensor or self._entered[1] != tensor._version:
            self._entered = tensor, tensor._version, sum_gradient(tensor, self._group)
        return self._entered[2]

    def _check(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> None:
        name, cause = self._names[self._owner], None
        advice = (
            f"Between a {COLUMNS!r} layer and a {ROWS!r} one, each rank has only some heads or features, so the code "
            "there must take their number from the shape, and must not mix them. Otherwise use the styles "
            f"{COLUMNS_GATHERED!r} and {ROWS_SCATTERED!r} in tensor_parallel_plan."
        )
        values, gradients = self._probe(forward, args, kwargs, is_whole=True)
        try:
            own_values, own_gradients = self._probe(forward, args, kwargs, is_whole=False)
        except (RuntimeError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            cause, fault = error, f"{name} fails when it is split over {self._group.size()} ranks ({error}). {advice}"
        else:
            floor = 1e-2 * max((float(each.norm()) for each in gradients.values()), default=0)
            what = first_difference(own_values, values) or first_difference(own_gradients, gradients, floor)
            fault = what and f"Splitting {name} over {self._group.size()} ranks changes {what}. {advice}"  # type: ignore[assignment]
            if what in gradients:
                fault += f" A layer that works on each head alike, such as a norm, needs the style {ON_PARTS!r}."
        refuse_together(fault, self._group, cause)
        self._is_checked = True

    def _probe(self, forward: Any, args: Any, kwargs: Any, is_whole: bool) -> tuple[dict[str, Tensor], ...]:
        """What each rank must get as one process would: the outputs, and the gradients of all that is not split."""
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
            sizes = shard_sizes(inputs[0].size(-1), self._group.size())
            values[f"the input of {self._names[layer]}"] = (
                own_part(inputs[0], -1, sizes, self._group) if is_whole else inputs[0]
            )

        with probing(self._owner), torch.enable_grad():
            args, kwargs = map_arguments(as_leaf, args, kwargs)
            for layer in (each for each, style in self._plan.items() if style == ROWS):
                layer.register_forward_hook(note_input)
            with self._own_parameters(leaves, is_whole):
                output = forward(*args, **kwargs) if is_whole else self._run(forward, args, kwargs)
                outputs = [each for _, each in tensors_by_place(output)][:1]  # others may have a value for each head
                values |= {"its output": outputs[0]} if outputs else {}
                weighed = [(each * _pattern(each)).sum() for each in outputs if each.requires_grad]
                found = (
                    torch.autograd.grad(weighed, [*leaves.values()], allow_unused=True) if weighed and leaves else ()
                )
        return values, {name: each for name, each in zip(leaves, found, strict=False) if each is not None}

    @contextmanager
    def _own_parameters(self, leaves: dict[str, Tensor], is_whole: bool) -> Iterator[None]:
        """In place of the real ones, whose hooks must not fire."""
        with ExitStack() as stack:
            for layer in self._owner.modules():
                copies = {}
                for name, parameter in layer.named_parameters(recurse=False):
                    own = parameter.detach()  # without the note of its stage, as only that gathers it
                    copies[name] = gather_whole(own) if is_whole and is_sharded(own) else own
                    if not is_sharded(parameter) and parameter.requires_grad:
                        leaves[f"the gradient of {self._names[layer]}.{name}"] = copies[name].requires_grad_()
                stack.enter_context(replacing(layer._parameters, **copies))
            yield


def _pattern(like: Tensor) -> Tensor:
    return torch.arange(like.numel(), device=like.device).remainder_(7).sub_(3).view(like.shape)


def _multiply(layer: Any, forward: Any, style: str, region: _Region | None, group: Any, /, input: Tensor) -> Any:
    weight, bias = layer.weight, layer.bias
    if not is_sharded(weight):
        return forward(input)
    stays_split = style in (COLUMNS, ROWS) and region is not None and region.is_running
    if style in (COLUMNS, COLUMNS_GATHERED):
        entered = sum_gradient(input, group) if region is None else region.enter(input)
        part = F.linear(entered, weight.to_local(), None if bias is None else bias.to_local())
        return part if stays_split else gather(part, -1, shard_sizes(weight.size(0), group.size()), group)
    part = input if stays_split else scatter(input, -1, shard_sizes(weight.size(1), group.size()), group)
    total = sum_parts(F.linear(part, weight.to_local()), group)
    return total if bias is None else total + bias.to(total.dtype)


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
        replacing(layer._parameters, weight=weight.to_local()),
        replacing(vars(layer), padding_idx=layer.padding_idx - rows.start if has_padding else None),
    ):
        return sum_parts(forward(indices) * is_own.unsqueeze(-1), group)


def _on_parts(layer: Any, forward: Any, style: str, region: Any, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    if region is None or not region.is_running:
        return forward(*args, **kwargs)
    summed = {name: sum_gradient(each, group) for name, each in layer._parameters.items() if each is not None}
    with replacing(layer._parameters, **summed):
        return forward(*args, **kwargs)
