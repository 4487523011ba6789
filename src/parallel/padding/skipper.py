"""Deciding, for each pass through a model, whether its padding is skipped."""

import copy
import functools
import gc
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ...integrations.autograd import may_run_again
from ...integrations.compiler import never_compiled
from ...integrations.replacing import replacing
from ...integrations.transformers import also_when_recomputed, attention_kind
from ...utils.messages import SaidOnce, rank_zero_warn
from ...utils.nesting import map_nested
from ...utils.shadowed import Shadows
from ..checks.probing import compares_values, is_cache, is_probing
from ..host_reads import HostReads
from ..padded_positions import PaddedPositions
from ..recompute.recomputing import BREAKS_GRAPH
from .attention import PackedAttention
from .blocks import ATTRIBUTE, ObservedPass, Pass
from .findings import Finding, Findings
from .packing import Packing, positions_to_compute
from .stacks import Stack, pretrained_models

FIRST_OBSERVED = 2
"""The passes with padding that are observed before any is skipped. Fabric's loop holds a result until the next one."""

_LATER_OBSERVED = 64  # the first of the steps that are observed as well, with each power of two after it
_OF_PLAIN_MASKS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position")


@dataclass
class _Observation:
    key: str
    step: int
    shadows: Shadows
    is_held: bool = False


class PaddingSkipper:
    """That of one module.

    Args:
        group: The ranks that work on the same batches, and so have to decide alike.
        shared: The experts that ranks with other batches take part in.

    Attributes:
        padded: Those of the model that is running, for its output layer.
    """

    def __init__(
        self,
        root: nn.Module,
        stacks: list[Stack],
        findings: Findings,
        group: ProcessGroup | None,
        shared: frozenset[nn.Module],
    ) -> None:
        self._stacks = {stack.model: stack for stack in stacks}
        self._findings = findings
        self._group = group
        self._shared = shared
        self._say = SaidOnce()
        self._attention = PackedAttention(self._say)
        self._observations: list[_Observation] = []
        self._latest_steps: dict[str, int] = {}
        self._has_skipped: set[str] = set()
        models = [each for each in pretrained_models(root) if not self._stacks.keys().isdisjoint(each.modules())]
        self._signatures = {model: inspect.signature(model.forward) for model in models}
        # `generate` and peft look at a model's signature.
        self._forwards = {model: functools.wraps(model.forward)(partial(self._forward, model)) for model in models}

        # The step that is running
        self._method = ""
        self._decided: dict[str, Finding] = {}
        self._awaited: set[str] = set()
        self._host_reads = HostReads(None, may_wait=False)
        self._own_forwards: dict[nn.Module, Callable[..., Any]] = {}
        self._labels: list[Any] = []
        self.padded: PaddedPositions | None = None

    # A step

    def begin_step(self, method: str) -> None:
        """All that has been seen so far takes effect. All ranks of the group call this together."""
        findings = self._findings
        self._method = method
        findings.steps[method] = findings.steps.get(method, 0) + 1
        self._awaited = self._still_held()
        if self._group is not None:
            of_ranks: list[Any] = [None] * self._group.size()
            dist.all_gather_object(of_ranks, (findings.by_key, self._awaited), self._group)
            for by_key, awaited in of_ranks:
                self._awaited |= awaited
                for key, finding in by_key.items():
                    findings.by_key.setdefault(key, Finding()).take_over(finding)
        self._decided = copy.deepcopy(findings.by_key)

    def _still_held(self) -> set[str]:
        """The keys of the passes whose results the program still holds, although it has got newer ones since."""
        older = [each for each in self._observations if self._latest_steps[each.key] > each.step]
        if any(each.shadows.are_alive and not each.is_held for each in older):
            gc.collect()  # so that the answer does not depend on when that last happened
        for each in older:
            each.is_held = each.shadows.are_alive
        self._observations = [each for each in self._observations if each.shadows.are_alive]
        return {each.key for each in older if each.is_held}

    @contextmanager
    def skipping(self, host_reads: HostReads) -> Iterator[None]:
        """The context of a call of the module."""
        self._host_reads = host_reads
        self._own_forwards = {model: model.forward for model in self._forwards}
        with ExitStack() as stack:
            for model, forward in self._forwards.items():  # no hooks, as peft calls `forward` itself
                stack.enter_context(replacing(vars(model), forward=forward))
            try:
                yield
            finally:
                self._host_reads = HostReads(None, may_wait=False)

    # A call of a model

    def _forward(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Of this, only the model's own `forward` is compiled."""
        stack, current = self._enter(model, args, kwargs)
        try:
            output = self._own_forwards[model](*args, **kwargs)
        finally:
            self._leave(stack)
        if current is None:
            return output
        return self._finish(current, output)

    @never_compiled
    def _enter(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[ExitStack, Pass | None]:
        given = dict(zip(self._signatures[model].parameters, args, strict=False)) | kwargs
        current = None
        if model in self._stacks:
            self.padded = None
            current = self._new_pass(self._stacks[model], given)
        stack = ExitStack()
        self._labels.append(given.get("shift_labels", given.get("labels")))
        if current is not None:
            for block in current.stack.blocks:
                in_pass = partial(replacing, vars(block), **{ATTRIBUTE: current, BREAKS_GRAPH: True})
                stack.enter_context(also_when_recomputed(block, in_pass))
        return stack, current

    @never_compiled
    def _leave(self, stack: ExitStack) -> None:
        stack.close()
        self._labels.pop()
        if not self._labels:
            self.padded = None

    @never_compiled
    def _finish(self, current: Pass, output: Any) -> Any:
        if not current.has_run:
            self._as_before(current.stack, "its blocks get other positions than its mask has")
            return output
        padded = current.padded
        if not isinstance(current, ObservedPass):
            self.padded = padded if self._labels else None
            return output

        def guarded(tensor: Tensor) -> Tensor:  # such as hidden states from between the blocks, and routers' logits
            if type(tensor) is not Tensor or current.finding.first_block == len(current.stack.blocks):
                return tensor
            if tensor.ndim > 2 and tensor.shape[:2] == padded.mask.shape:
                return padded.guard(tensor, padded.mask)
            if tensor.ndim == 2 and len(tensor) == padded.mask.numel():
                return padded.guard(tensor, padded.mask.flatten())
            return tensor

        return map_nested(output, Tensor, guarded)

    def _new_pass(self, stack: Stack, given: dict[str, Any]) -> Pass | None:
        mask = given.get("attention_mask")
        if type(mask) is not Tensor or mask.ndim != 2 or is_probing.get() or any(map(is_cache, given.values())):
            return None
        key = f"{self._method} {stack.name} {'with' if torch.is_grad_enabled() else 'without'} gradients"
        self._latest_steps[key] = self._findings.steps[self._method]
        decided = self._decided.get(key, Finding())
        obstacle = self._obstacle_of_call(stack, given) or self._known_obstacle(stack, key, decided)
        if obstacle is not None:
            self._as_before(stack, obstacle)
            return None

        labels = [each for each in self._labels if type(each) is Tensor and each.shape == mask.shape][-1:]
        on_host = self._host_reads.read([mask, *labels])
        if on_host is None:
            self._as_before(stack, "the host would have to wait a second time in a step to read its mask")
            return None
        is_kept = positions_to_compute(
            on_host[0], on_host[1] if labels else None, attention_kind(stack.model) == "sdpa"
        )
        if is_kept.all():
            if not on_host[0].all():
                self._as_before(stack, "its labels depend on the padded positions")
            return None

        packing = Packing.of(is_kept, on_host[0], mask.device)
        is_skipped = (~is_kept).to(mask.device, non_blocking=True)
        has_plain_mask = all(name in _OF_PLAIN_MASKS for name, value in given.items() if isinstance(value, Tensor))

        def attend(packing: Packing, /, *args: Any, **kwargs: Any) -> Any:
            return self._attention.run(packing, has_plain_mask, *args, **kwargs)

        if self._is_due(decided):
            return self._observed_pass(stack, key, packing, is_skipped, attend)
        self._say_skipping(stack, key, decided)
        return Pass(stack, packing, PaddedPositions(is_skipped, packing.count), attend, decided.first_block)

    def _obstacle_of_call(self, stack: Stack, given: dict[str, Any]) -> str | None:
        if may_run_again():
            return "all of it is inside an activation checkpoint"
        if given.get("encoder_hidden_states") is not None:
            return "it attends to another sequence"
        if given.get("output_attentions") or getattr(stack.model.config, "output_attentions", False):
            return "its attention maps are asked for"
        return None

    def _known_obstacle(self, stack: Stack, key: str, decided: Finding) -> str | None:
        if decided.first_block == len(stack.blocks):
            return decided.obstacle
        if decided.is_read:
            return "the step depends on its results at padded positions"
        if key in self._awaited:
            return "the program holds earlier results, and may yet read their padded positions"
        return None

    def _is_due(self, decided: Finding) -> bool:
        if not compares_values.get():  # an estimate has two steps, of which the second is to be a usual one
            return not decided.observed
        step = self._findings.steps[self._method]
        return decided.observed < FIRST_OBSERVED or (step >= _LATER_OBSERVED and step.bit_count() == 1)

    def _observed_pass(
        self, stack: Stack, key: str, packing: Packing, is_skipped: Tensor, attend: Callable[..., Any]
    ) -> Pass:
        finding = self._findings.by_key.setdefault(key, Finding())
        finding.observed += 1
        shadows = Shadows(partial(self._note_read, stack, key))
        shadows.is_read = not compares_values.get()  # made-up values need no shadow
        self._observations.append(_Observation(key, self._findings.steps[self._method], shadows))
        padded = PaddedPositions(is_skipped, shadows=shadows)
        return ObservedPass(
            stack,
            packing,
            padded,
            attend,
            finding.first_block,
            finding=finding,
            checks_blocks=finding.observed != FIRST_OBSERVED,
            # Ranks with other batches may be packing, and would not join the experts' exchanges a second time.
            may_recompute=not self._shared,
            shared=self._shared,
        )

    def _note_read(self, stack: Stack, key: str) -> None:
        finding = self._findings.by_key.setdefault(key, Finding())
        if key in self._has_skipped and not finding.is_read:
            rank_zero_warn(
                f"The step has begun to read padded positions of {stack.name}, which skip_padding computes again from "
                "now on. What it has read there since it began, without a gradient, was not the model's result."
            )
        finding.is_read = True

    # Messages

    def _as_before(self, stack: Stack, reason: str) -> None:
        self._say(f"skip_padding: in {self._place}, {stack.name} computes all positions, as {reason}.")

    def _say_skipping(self, stack: Stack, key: str, decided: Finding) -> None:
        self._has_skipped.add(key)
        if decided.first_block:
            first = list(stack.blocks.values())[decided.first_block]
            self._say(f"skip_padding: {stack.name} computes only real tokens from {first} on, as {decided.obstacle}.")
        else:
            self._say(f"skip_padding: the blocks of {stack.name} compute only real tokens.")

    @property
    def _place(self) -> str:
        return "forward" if self._method == "__call__" else self._method
