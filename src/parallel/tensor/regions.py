"""The modules inside which features stay split, from their `"colwise"` layers to their `"rowwise"` ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ...errors import MisconfigurationException
from ...integrations.autograd import in_backward
from ...integrations.dtensor import is_sharded
from ...integrations.tensors import write_count
from ...integrations.transformers import is_of_transformers
from ...utils.messages import rank_zero_info
from ...utils.nesting import tensors_by_place
from ..checks.probing import (
    Arguments,
    find_fault_together,
    first_difference,
    is_probing,
    map_arguments,
    probing,
    stop_if_any_failed,
    widened,
    without_cache,
)
from ..checks.samples import sample_of
from ..collectives import Ranges, redistribute, sum_gradient
from .dropout import SplitDropout, dropout_rates
from .features import GUESSES, Guess, Layout, Pair, even_features, lay_out
from .styles import COLUMNS, ROWS, Plan, features_of, is_embedding


def find_regions(
    root: nn.Module, plan: Plan, boundaries: set[nn.Module], group: ProcessGroup
) -> dict[nn.Module, "Region"]:
    """For the modules of the plan: the innermost module around them that holds both halves of a pair."""
    names = {module: name for name, module in root.named_modules()}
    outcomes: dict[type, Guess | None] = {}
    regions: dict[nn.Module, Region] = {}
    for owner in reversed(names):
        inside = list(owner.modules())
        own_plan = {each: plan[each] for each in inside if each in plan and each not in regions}
        styles = {style for module, style in own_plan.items() if not is_embedding(module)}
        is_callable = owner is not root and type(owner).forward is not nn.Module.forward
        if is_callable and {COLUMNS, ROWS} <= styles and boundaries.isdisjoint(inside[1:]):
            region = Region(owner, _pairs(owner, own_plan), names, group, outcomes)
            regions |= dict.fromkeys(own_plan, region)
    return regions


def _pairs(owner: nn.Module, plan: Plan) -> list[Pair]:
    """A pair ends with its `"rowwise"` layer. Layers that are defined after the last one belong to the last pair."""
    pairs = [Pair([], [], [])]
    for layer, style in plan.items():
        if style == COLUMNS:
            if pairs[-1].rows and pairs[-1].columns:
                pairs.append(Pair([], [], []))
            pairs[-1].columns.append(layer)
        elif style == ROWS and not is_embedding(layer):
            pairs[-1].rows.append(layer)
    if not pairs[-1].rows:
        left_over = pairs.pop()
        pairs[-1].columns.extend(left_over.columns)
    for pair in pairs:
        layers = {*pair.columns, *pair.rows}
        pair.holders.extend(each for each in owner.modules() if not layers.isdisjoint(list(each.modules())[1:]))
    return pairs


class Region:
    """At its first call, it looks for a layout that gives the full layers' result. Without one, its layers gather.

    Args:
        outcomes: What has served for each class of module so far. That is tried first.

    Attributes:
        dropout: Follows the split features, during a call that may drop some out.
    """

    def __init__(
        self,
        owner: nn.Module,
        pairs: list[Pair],
        names: dict[nn.Module, str],
        group: ProcessGroup,
        outcomes: dict[type, Guess | None],
    ) -> None:
        self.owner = owner
        self._pairs = pairs
        self._names = names
        self._group = group
        self._outcomes = outcomes
        # The weights are still whole, so their shapes tell the features.
        self._layouts = {guess: lay_out(pairs, guess, group.rank(), group.size()) for guess in GUESSES}
        self._even = {layer: even_features(features_of(layer)[1], group.size()) for p in pairs for layer in p.columns}
        self._even |= {layer: even_features(features_of(layer)[0], group.size()) for p in pairs for layer in p.rows}

        self._layout: Layout | None = None
        self._is_settled = False
        self._is_running = False
        self._ran_split = False
        self._entered: tuple[Tensor, int, Tensor] | None = None
        self._rates = dropout_rates(owner)
        self._has_dropout: bool | None = None  # unknown before the first call in training mode
        self.dropout: SplitDropout | None = None

    # What the layers call

    @property
    def keeps_split(self) -> bool:
        """In the backward pass, a checkpoint may run only a part of the owner again."""
        return self._ran_split and (self._is_running or in_backward())

    def enter(self, tensor: Tensor) -> Tensor:
        """Layers that take the same input, as those for query, key and value do, share one all-reduce."""
        if not self._is_running or not tensor.requires_grad or torch.compiler.is_compiling():
            return sum_gradient(tensor, self._group)
        if not torch.is_grad_enabled():
            return tensor
        if self._entered is None or self._entered[0] is not tensor or self._entered[1] != write_count(tensor):
            self._entered = tensor, write_count(tensor), sum_gradient(tensor, self._group)
        return self._entered[2]

    def own_features(self, layer: nn.Module, part: Tensor) -> Tensor:
        """Those that this rank works on, from the outputs of its part of a `"colwise"` layer."""
        wanted = self._features(layer)
        if wanted is not self._even[layer]:
            self.before_collective()
            part = redistribute(part, self._even[layer], wanted, self._group)
        if self.dropout is not None:
            self.dropout.note(part, is_split=True)
        return part

    def features_for_weights(self, layer: nn.Module, own: Tensor) -> Tensor:
        """The other way, for a `"rowwise"` layer."""
        held = self._features(layer)
        if held is self._even[layer]:
            return own
        if own.size(-1) != sum(map(len, held[self._group.rank()])):
            raise RuntimeError(f"{self._names[layer]} gets another number of features than the rank has")
        self.before_collective()
        return redistribute(own, held, self._even[layer], self._group)

    def before_collective(self) -> None:
        """A wrong guess may fail on only some ranks, for which the others must not wait."""
        if not torch.compiler.is_compiling():
            stop_if_any_failed(self._group)

    def _features(self, layer: nn.Module) -> list[Ranges]:
        assert self._layout is not None
        return self._layout.features.get(layer, self._even[layer])

    # The owner's `forward`

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_settled and not is_probing.get():
            torch.compiler.disable(self._settle)(forward, without_cache(args, kwargs))
        # Attention maps are those of all heads.
        config = vars(self.owner).get("config")
        wants_maps = kwargs.get("output_attentions") or getattr(config, "output_attentions", False)
        is_split = self._layout is not None and not wants_maps
        if is_split and self._may_have_dropout() and not is_probing.get():
            return torch.compiler.disable(self._run_with_dropout)(forward, args, kwargs)
        return self._run(forward, args, kwargs, is_split)

    def _may_have_dropout(self) -> bool:
        """Following the features takes time, which a module without dropout is spared."""
        if self.owner.training and self._has_dropout is not False:
            return True
        return any(layer.training and getattr(layer, name) for layer, name in self._rates)

    def _run_with_dropout(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.dropout = dropout = SplitDropout(self._names[self.owner], self._group.rank())
        try:
            with dropout:
                output = self._run(forward, args, kwargs, is_split=True)
        finally:
            self.dropout = None
        if self.owner.training:
            self._has_dropout = self._has_dropout or dropout.has_drawn
        return output

    def _run(self, forward: Callable[..., Any], args: Any, kwargs: Any, is_split: bool) -> Any:
        layout = self._layout
        self._is_running = True
        self._ran_split = is_split
        try:
            if not is_split or layout is None or not (layout.counts or layout.config_counts):
                return forward(*args, **kwargs)
            with layout.showing_counts():
                return forward(*args, **kwargs)
        finally:
            self._is_running = False
            self._entered = None

    # Finding a layout

    def _settle(self, forward: Callable[..., Any], arguments: Arguments) -> None:
        _, first = next(tensors_by_place(arguments), ((), None))
        if first is not None and not first.numel():  # as for an expert without tokens, which shows nothing
            return
        # Whole, the features take as many times the memory as there are ranks, and comparing them takes more.
        sample = sample_of(self.owner, *arguments, shrink=4 * self._group.size())
        inputs = [arguments] if sample is None else [sample, arguments]
        kind = type(self.owner)
        faults = []
        for guess in sorted(GUESSES, key=lambda guess: guess != self._outcomes.get(kind)):
            self._layout = self._layouts[guess]
            if self._layout is None:
                continue
            fault = find_fault_together(self.owner, inputs, partial(self._find_fault, forward), self._group)
            if fault is None:
                self._outcomes[kind] = guess
                break
            faults.append(fault)
        else:
            self._layout = None
            if self._outcomes.get(kind, ...) is not None:
                reason = faults[-1] if faults else f"they do not divide between {self._group.size()} ranks"
                rank_zero_info(f"In {self._names[self.owner]} and its like, the features are gathered, as {reason}.")
            self._outcomes[kind] = None
        self._is_settled = True

    def _find_fault(self, forward: Callable[..., Any], arguments: Arguments, in_float32: bool) -> str | None:
        try:
            values, gradients = self._probe(forward, arguments, in_float32, is_split=False)
            own_values, own_gradients = self._probe(forward, arguments, in_float32, is_split=True)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            first_line, _, _ = str(error).partition("\n")
            return f"it fails when they are split ({first_line})"
        floor = 1e-2 * max((float(each.norm()) for each in gradients.values()), default=0)
        what = first_difference(own_values, values) or first_difference(own_gradients, gradients, floor)
        if what is None:
            return None
        return f"splitting them changes {what}"

    def _probe(
        self, forward: Callable[..., Any], arguments: Arguments, in_float32: bool, is_split: bool
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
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
            if not is_split:
                ranges = self._features(layer)[self._group.rank()]
                features = torch.cat([features[..., each.start : each.stop] for each in ranges], -1)
            values[f"the input of {self._names[layer]}"] = features

        args, kwargs = widened(arguments) if in_float32 else arguments
        trained = [name for name, each in self.owner.named_parameters() if each.requires_grad and not is_sharded(each)]
        with torch.enable_grad():
            args, kwargs = map_arguments(as_leaf, args, kwargs)
        with probing(self.owner, in_float32), torch.enable_grad():
            copies = dict(self.owner.named_parameters(remove_duplicate=False))
            for name in trained:
                leaves[f"the gradient of {self._names[self.owner]}.{name}"] = copies[name].requires_grad_()
            for pair in self._pairs:
                for layer in pair.rows:
                    layer.register_forward_hook(note_input)
            outputs = [each for _, each in tensors_by_place(self._run(forward, args, kwargs, is_split))]
            if is_of_transformers(self.owner):
                outputs = [each for each in outputs if each is outputs[0] or not _is_attention_map(each, outputs)]
            for index, output in enumerate(outputs):
                values[f"its output {index}" if index else "its output"] = output.detach()
            weighed = [(each * _pattern(each)).sum() for each in outputs if each.requires_grad]
            self.before_collective()
            found: Any = ()
            if weighed and leaves:
                found = torch.autograd.grad(weighed, list(leaves.values()), allow_unused=True, retain_graph=True)
        for leaf in leaves.values():
            leaf.register_hook(self._refuse_leak)
        return values, {name: each for name, each in zip(leaves, found, strict=False) if each is not None}

    def _refuse_leak(self, _: Tensor) -> None:
        raise MisconfigurationException(
            f"The loss uses a value from inside {self._names[self.owner]}, such as an auxiliary loss, that is kept "
            "outside of the model, where a check of that module has left one too. Keep it in an attribute of its "
            "layer, or use another strategy."
        )


def _is_attention_map(output: Tensor, outputs: list[Tensor]) -> bool:
    """Eager attention always returns one, last. The model hands it out only under `output_attentions`."""
    return output is outputs[-1] and output.ndim == 4 and len(output) == len(outputs[0])


def _pattern(like: Tensor) -> Tensor:
    return torch.arange(like.numel(), device=like.device).remainder_(7).sub_(3).view(like.shape)
