"""A set-up's memory and traffic by arithmetic. It is good enough to choose what the estimator tries."""

from typing import NamedTuple

from ..estimator.communicators import COMMUNICATOR_BYTES
from .profile import Profile
from .set_ups import Layout, SetUp

_WHOLE_UNDER_TENSOR = 0.36  # of a Llama block's activations: those of its norms, and the inputs of its first layers


class Guess(NamedTuple):
    """The bytes of the fullest rank."""

    peak: float
    communicators: int


def guess_memory(profile: Profile, set_up: SetUp) -> Guess:
    """The peak is that of the passes or that of the update."""
    layout = set_up.layout
    share = 1 / (layout.tensor * layout.pipeline * layout.shards)
    gradients = profile.trained * share
    state = profile.optimizer * share / (layout.devices if layout.base == "ddp_sharded" else 1)
    lasting = profile.weights * share + gradients + state
    if layout.base in ("ddp", "ddp_sharded"):
        lasting += gradients  # DDP's buckets
    update = state / 2  # Adam's temporary copy

    gathered = 0.0
    reduced = 0.0
    half = 0.5 if profile.is_mixed else 1.0
    block = (
        profile.largest_block - profile.experts / max(profile.blocks, 1) * (1 - 1 / layout.experts)
    ) / layout.tensor
    root = profile.outside_blocks / layout.tensor / min(layout.pipeline, 2)
    if layout.shards > 1:
        trained_share = profile.trained / profile.weights
        gathered = half * (root + 2 * block) + (half + 1) * block * trained_share
        reduced = half * root + (half + 1) * root * trained_share
    elif not set_up.recomputes:
        gathered = profile.cast_weights / (layout.tensor * layout.pipeline)
    passes = gathered + _activations(profile, set_up)

    groups = [layout.tensor, layout.context, layout.pipeline, layout.experts, layout.shards]
    communicators = int(layout.devices > 1)
    if layout.sizes or layout.is_hybrid:
        communicators += sum(1 < size < layout.devices for size in groups) + layout.is_hybrid
        communicators += layout.context > 1 and layout.data > 1
    return Guess(lasting + max(passes, reduced, update), communicators * COMMUNICATOR_BYTES)


def _activations(profile: Profile, set_up: SetUp) -> float:
    layout = set_up.layout
    part = 1.0 if set_up.micro_batch is None else min(set_up.micro_batch / max(profile.samples, 1), 1.0)
    in_blocks = profile.in_blocks * (_WHOLE_UNDER_TENSOR + (1 - _WHOLE_UNDER_TENSOR) / layout.tensor) / layout.context
    inputs = profile.block_inputs / layout.context
    if profile.is_mixed and layout.shards > 1:  # with weights in the half type, so are the hidden states
        inputs /= 2
        in_blocks *= 0.85
    of_one_block = in_blocks / max(profile.blocks, 1)
    kept = inputs if set_up.recomputes else in_blocks
    under_way = min(layout.pipeline, set_up.micro_batches(profile))  # on the first stage
    backward = of_one_block * (1.3 if set_up.recomputes else 0.3)

    if set_up.fuses:
        loss = min(2.5 * profile.head / layout.tensor, profile.head + 2 * part * profile.logits)
    else:
        loss = 3 * part * profile.logits
    first_stage = part * (kept * under_way / layout.pipeline + profile.elsewhere + backward)
    last_stage = part * (kept / layout.pipeline + profile.elsewhere) + loss
    return max(first_stage, last_stage)


def guess_traffic(profile: Profile, set_up: SetUp) -> tuple[float, float]:
    """What a rank sends for one global batch: to other nodes, and in all."""
    layout = set_up.layout
    batches = layout.group
    passes = batches * set_up.micro_batches(profile)
    half = 0.5 if profile.is_mixed else 1.0
    own = 1 / (layout.tensor * layout.pipeline)
    # Of one tensor of hidden states for each block that the rank runs
    states = (
        batches * half * profile.block_inputs / (layout.pipeline * layout.context) * (1.5 if set_up.recomputes else 1)
    )

    # Each is the bytes, and over how many neighbouring ranks they travel.
    sent: list[tuple[float, int]] = []
    if layout.base != "fsdp":
        sent.append(((3 if layout.base == "ddp_sharded" else 2) * profile.trained, layout.devices))
    elif layout.shards > 1:
        dense = 1 - profile.experts / profile.weights if layout.experts > 1 else 1
        of_pass = own * dense * (2 * half * profile.weights + profile.trained)
        sent.append((passes * of_pass, layout.shards * layout.tensor))
    if layout.is_hybrid:
        sent.append((2 * passes * profile.trained / layout.shards, layout.devices))
    if layout.tensor > 1:
        sent.append((8 * states, layout.tensor))
    if layout.context > 1:
        sent.append((6 * states / layout.tensor, layout.context * layout.tensor))
    if layout.experts > 1:
        sent.append((8 * states, layout.experts * layout.tensor))
        if layout.shards > layout.experts:
            sent.append((2 * own * profile.experts / layout.experts, layout.shards * layout.tensor))
    if layout.pipeline > 1:
        sent.append((2 * states * layout.pipeline / profile.blocks, layout.devices))
    return sum(size for size, span in sent if span > layout.per_node), sum(size for size, _ in sent)


def work_of_estimate(profile: Profile, layout: Layout, micro_batches: int) -> float:
    """In passes through a block. The estimator's time grows with it."""
    accumulated = min(layout.group, 2)
    return max(profile.blocks, 8) * accumulated * micro_batches * (1 + len(layout.sizes))
