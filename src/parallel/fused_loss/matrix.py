"""The memory that lazy logits and their views would share: a matrix with a column for each word."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..host_reads import HostReads
from ..padded_positions import PaddedPositions
from .chunks import rows_in_chunk
from .recipe import Factors, Recipe


@dataclass(eq=False)
class LayerCall:
    """One call of an output layer.

    Attributes:
        padded: The positions of its input that `skip_padding` has left out, or would.
        on_computed: Is told for which operator many logits are computed at once.
        matrices: Those of which the program holds a tensor.
    """

    host_reads: HostReads
    padded: PaddedPositions | None
    on_computed: Callable[[str], None]
    matrices: "weakref.WeakSet[Matrix]" = field(default_factory=weakref.WeakSet)

    def outlast_weights(self) -> None:
        """From now on the weights may be updated or freed, although the program can still read the logits."""
        copies: Factors | None = None
        for matrix in list(self.matrices):
            recipe = matrix.recipe
            if recipe is None:
                continue
            # Ranks may differ in what they hold, so this must not take a collective.
            if len(recipe.rows) <= rows_in_chunk(recipe.factors) and recipe.groups.words is None:
                matrix.values("")
                continue
            copies = copies or with_copied_weights(recipe.factors)
            matrix.recipe = replace(recipe, factors=copies)


def with_copied_weights(factors: Factors) -> Factors:
    """Gradients pass through the copies."""
    bias = None if factors.bias is None else factors.bias.clone()
    return factors._replace(weights=tuple(weight.clone() for weight in factors.weights), bias=bias)


class Matrix:
    """It has either a recipe or values. Those may have been changed in place, so nothing is fused from then on."""

    def __init__(self, recipe: Recipe, call: LayerCall) -> None:
        self.recipe: Recipe | None = recipe
        self.call = call
        self.words = recipe.factors.words
        self.size = len(recipe.rows) * self.words
        self._values: Tensor | None = None
        self._is_inference = torch.is_inference_mode_enabled()
        call.matrices.add(self)
        if call.padded is not None and call.padded.shadows is not None:
            call.padded.shadows.add(self)

    def values(self, user: str) -> Tensor:
        """`user` is the operator that needs them."""
        if self.recipe is not None:
            recipe = self.recipe
            padded = self.call.padded
            if len(recipe.rows) > rows_in_chunk(recipe.factors):
                self.call.on_computed(user)
            with torch.inference_mode(self._is_inference), torch.no_grad():
                self._values = recipe.values()
                if padded is not None:
                    self._values = padded.guard(self._values, padded.mask.flatten()[recipe.rows])
            self.recipe = None
        assert self._values is not None
        return self._values
