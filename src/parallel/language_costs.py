"""The tokens of a batch, and saying which flag would spare a language model its largest cost."""

from typing import Any

from torch import Tensor, nn

from ..integrations.transformers import is_transposed_linear
from ..utils.messages import rank_zero_info
from ..utils.nesting import tensors_by_place
from .fused_loss.heads import find_heads
from .padding.stacks import find_stacks
from .plan import ParallelPlan

_BYTES_OF_A_LOGIT = 12  # itself, its log-probability and its gradient, in float32
_BYTES_OF_A_FEATURE = 6  # for each output of a linear layer in a block, with what is computed from it
_RECOMPUTED_SHARE = 0.1
_FEWEST_BYTES = 2**28
_LEAST_PADDING = 0.4
_FEWEST_POSITIONS = 512


def reads_tokens(module: nn.Module) -> bool:
    """Whether it has an output layer over words, or a Hugging Face model that takes a padding mask."""
    if not any(isinstance(each, nn.Embedding) for each in module.modules()):
        return False
    return bool(find_heads(module) or find_stacks(module))


def token_tensors(batch: Any) -> tuple[list[Tensor], list[Tensor]]:
    """The batch's padding masks, and its tokens: those named so, or else its first matrix of integers."""
    matrices = [(place, each) for place, each in tensors_by_place(batch) if each.ndim == 2]
    masks = [each for place, each in matrices if _is_named(place, "attention_mask")]
    tokens = [each for place, each in matrices if _is_named(place, "input_ids")]
    if not tokens:
        integers = [each for place, each in matrices if not (each.is_floating_point() or _is_named(place, "mask"))]
        tokens = integers[:1]
    return masks, tokens


def _is_named(place: tuple[Any, ...], name: str) -> bool:
    return bool(place) and name in str(place[-1])


def advise_flags(module: nn.Module, plan: ParallelPlan, batch: Any) -> None:
    """For the first batch of a run."""
    flags = plan.language_model
    masks, tokens = token_tensors(batch)
    positions = sum(each.numel() for each in tokens)
    if positions < _FEWEST_POSITIONS or not reads_tokens(module):
        return
    heads = find_heads(module)
    if heads and not flags.fused_loss:
        words = max(_outputs_of(layer) for head in heads for layer in head.modules())
        features = sum(_outputs_of(each) for each in module.modules() if each not in heads)
        of_blocks = features * _BYTES_OF_A_FEATURE * (_RECOMPUTED_SHARE if plan.recompute else 1)
        size = positions * words * _BYTES_OF_A_LOGIT
        if words * _BYTES_OF_A_LOGIT > of_blocks and size >= _FEWEST_BYTES:
            rank_zero_info(
                f"The logits are this step's largest cost in memory, about {size / 1e9:.1f} GB. With fused_loss=True "
                "they never exist whole."
            )
    if masks and not flags.skip_padding and not flags.fixed_shapes and find_stacks(module):
        share = 1 - sum(int(each.count_nonzero()) for each in masks) / sum(each.numel() for each in masks)
        if share >= _LEAST_PADDING:
            rank_zero_info(f"{share:.0%} of the first batch is padding. With skip_padding=True it is not computed.")


def _outputs_of(layer: nn.Module) -> int:
    if is_transposed_linear(layer):
        return int(vars(layer)["nf"])
    return layer.out_features if isinstance(layer, nn.Linear) else 0
