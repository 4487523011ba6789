"""What the formula needs to know of a model: its parameters, and what one forward pass keeps."""

import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import MisconfigurationException
from ..estimator.fake_ranks import FakeRanks
from ..estimator.step_monitor import Measured
from ..estimator.trial import FakeRun, Trial, trial_store
from ..integrations.modules import AnyBatchNorm
from ..integrations.pytree import tree_leaves
from ..integrations.transformers import is_packed_experts
from ..parallel.blocks import size_of
from ..parallel.fsdp.units import repeated_blocks
from ..parallel.fused_loss.heads import find_heads
from ..step.batch_statistics import Recording
from ..step.cut_check import LossForm
from ..trainer.callbacks.callback import Callback
from ..trainer.loops.losses import read_loss
from ..utils.nesting import tensors_by_place


@dataclass(frozen=True)
class Profile:
    """Sizes are in bytes, and activations are those of one rank's whole batch.

    Attributes:
        weights: All parameters and buffers.
        trained: The parameters that get a gradient.
        optimizer: Its state.
        largest_block: The weights of one.
        outside_blocks: The weights that lie in no block.
        experts: The weights of all experts.
        expert_count: How many a layer has.
        in_blocks: What the blocks keep for the backward pass.
        block_inputs: What they keep if they are recomputed.
        elsewhere: What the rest of the step keeps, but for what follows from the logits.
        cast_weights: The copies of the weights that autocast keeps.
        logits: One float32 copy of them, or 0 without an output layer over words.
        head: The weights of that layer.
        heads: Those of attention, or 0 if that is not known.
        positions: The length of the sequence that the blocks get, or 0 if they get none.
        samples: Those of the batch, or 0 if it cannot be cut.
        may_cut: Whether micro-batches would give the whole batch's loss, as far as shapes can show.
        is_automatic: Whether the Trainer steps the optimizers.
        is_mixed: Whether weights are cast to a half type for their use.
    """

    weights: int
    trained: int
    optimizer: int
    blocks: int
    largest_block: int
    outside_blocks: int
    experts: int
    expert_count: int
    in_blocks: int
    block_inputs: int
    elsewhere: int
    cast_weights: int
    logits: int
    head: int
    heads: int
    positions: int
    samples: int
    may_cut: bool
    is_automatic: bool
    is_mixed: bool


def run_profile(trial: Trial) -> Profile:
    """In a process of its own."""
    profiler = _Profiler()
    with tempfile.TemporaryDirectory() as folder:
        FakeRun(trial, 0, FakeRanks(0, [0], trial_store())).fit(profiler, folder)
    return profiler.profile


class _Saved:
    """Adds up what autograd keeps, by the part of the step that is running."""

    def __init__(self, module: nn.Module) -> None:
        self.part = "elsewhere"
        self.sizes: Counter[str] = Counter()
        self.positions = 0
        weights = list(module.parameters())
        self._seen = {id(each.untyped_storage()): each.untyped_storage() for each in weights}
        self._shapes = {tuple(sorted(each.shape)) for each in weights if each.ndim > 1 and each.element_size() == 4}

    def keep(self, tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and id(tensor.untyped_storage()) not in self._seen:
            self._seen[id(tensor.untyped_storage())] = tensor.untyped_storage()
            is_weight = tensor.element_size() == 2 and tuple(sorted(tensor.shape)) in self._shapes
            self.sizes["cast_weights" if is_weight else self.part] += tensor.untyped_storage().nbytes()
        return tensor.detach()

    def before_block(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        self.part = "in_blocks"
        hidden = next((each for _, each in tensors_by_place((args, kwargs))), None)
        if hidden is not None:
            self.sizes["block_inputs"] += hidden.nbytes
            self.positions = max(self.positions, hidden.size(1) if hidden.ndim == 3 else 0)

    def after_block(self, *_: Any) -> None:
        self.part = "elsewhere"

    def after_head(self, _: nn.Module, args: Any, logits: Tensor) -> None:
        self.part = "of_logits"
        self.sizes["logits"] = max(self.sizes["logits"], 4 * logits.numel())


class _Profiler(Callback):
    profile: Profile

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        blocks = repeated_blocks(pl_module)
        heads = find_heads(pl_module)
        saved = _Saved(pl_module)
        with ExitStack() as stack:
            for block in blocks:
                stack.enter_context(block.register_forward_pre_hook(saved.before_block, with_kwargs=True))
                stack.enter_context(block.register_forward_hook(saved.after_block))
            for head in heads:
                stack.enter_context(head.register_forward_hook(saved.after_head))
            with torch.autograd.graph.saved_tensors_hooks(saved.keep, lambda tensor: tensor):
                _run_step(trainer, batch)

        try:
            samples = pl_module.count_samples(batch)
        except MisconfigurationException:
            samples = 0
        in_blocks = {each for block in blocks for each in block.parameters()}
        experts = [each for name, each in pl_module.named_modules() if _is_experts(name, each)]
        self.profile = Profile(
            weights=_bytes_of(*pl_module.parameters(), *pl_module.buffers()),
            trained=_bytes_of(*(each for each in pl_module.parameters() if each.requires_grad)),
            optimizer=sum(map(_state_of, trainer.optimizers)),
            blocks=len(blocks),
            largest_block=max((_bytes_of(*block.parameters()) for block in blocks), default=0),
            outside_blocks=_bytes_of(*(each for each in pl_module.parameters() if each not in in_blocks)),
            experts=sum(_bytes_of(*each.parameters()) for each in experts),
            expert_count=min(
                (getattr(each, "num_experts", 0) or len(list(each.children())) for each in experts), default=0
            ),
            head=max((_bytes_of(*head.parameters()) for head in heads), default=0),
            heads=_attention_heads(max(blocks, key=size_of)) if blocks else 0,
            positions=saved.positions,
            samples=samples,
            may_cut=samples > 1 and pl_module.automatic_optimization and _may_cut(trainer, batch, samples),
            is_automatic=pl_module.automatic_optimization,
            is_mixed=str(trainer.precision).endswith("-mixed"),
            **{
                name: saved.sizes[name] for name in ("in_blocks", "block_inputs", "elsewhere", "cast_weights", "logits")
            },
        )
        raise Measured


def _run_step(trainer: Any, batch: Any) -> Any:
    step = trainer.fit_loop.step
    return step.training_step(*((batch, 0) if step.takes_index else (batch,)))


def _bytes_of(*tensors: Tensor) -> int:
    return sum(each.nbytes for each in tensors)


def _is_experts(name: str, module: nn.Module) -> bool:
    return is_packed_experts(module) or (name.rpartition(".")[2] == "experts" and isinstance(module, nn.ModuleList))


def _attention_heads(block: nn.Module) -> int:
    for layer in block.modules():
        for owner in (layer, getattr(layer, "config", None)):
            for name in ("num_attention_heads", "num_heads", "n_head", "n_heads", "heads"):
                count = getattr(owner, name, None)
                if type(count) is int:
                    return count
    return 0


def _state_of(optimizer: Any) -> int:
    """From a step of its largest parameter alone."""
    trained = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
    if not trained:
        return 0
    largest = max(trained, key=Tensor.numel)
    if not optimizer.state:
        largest.grad = torch.zeros_like(largest)
        try:
            optimizer.step()
        except Exception:  # it needs a closure, or all gradients. The estimator will tell.
            return 2 * _bytes_of(*trained)
    state = [each for each in tree_leaves(optimizer.state.get(largest)) if isinstance(each, Tensor)]
    return int(_bytes_of(*state) * _bytes_of(*trained) // largest.nbytes)


def _may_cut(trainer: Any, batch: Any, samples: int) -> bool:
    """The step runs on two numbers of samples. A plan must not change what a loss such as a contrastive one means."""
    module = trainer.lightning_module
    if any(isinstance(each, AnyBatchNorm) and each.training for each in module.modules()):
        return False
    forms = []
    recordings = []
    for count in (2, 3) if samples > 2 else (1, 2):
        part = module.slice_batch(batch, 0, count)
        recording = Recording()
        try:
            with recording:
                loss, outputs = read_loss(_run_step(trainer, part), takes_any_tensor=False)
        except Exception:  # the step needs its whole batch
            return False
        if loss is None:
            return False
        recording.end_with(loss)
        recordings.append(recording)
        forms.append(LossForm.of(loss, outputs.get("loss_weight"), count))
    return forms[0].goes_with(forms[1]) and recordings[0].keeps_samples_apart(
        recordings[1], forms[1].samples / forms[0].samples
    )
