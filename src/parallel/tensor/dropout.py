"""Dropout between a tensor-parallel pair: each rank's features get masks of their own.

What all ranks hold alike, such as the input of an adapter or the pair's output, needs the same mask on each. The two
kinds take turns inside one module, so they are told apart by what a tensor was computed from.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ...errors import MisconfigurationException
from ...integrations.autograd import innermost_checkpoint
from ...integrations.pytree import tree_leaves
from ..random_streams import own_random_stream

_DROPOUTS = {F.dropout, F.alpha_dropout, torch.dropout, torch.dropout_, torch.alpha_dropout}
_OTHER_DRAWS = {
    *(torch.rand_like, torch.randn_like, torch.randint_like, torch.bernoulli, torch.normal, F.gumbel_softmax),
    *(Tensor.bernoulli, Tensor.bernoulli_, Tensor.normal_, Tensor.uniform_, Tensor.exponential_),
}
_TAKE_ONLY_A_TYPE = {Tensor.to, Tensor.type_as}
_MAKE_NEW = {Tensor.new, Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_tensor}


def dropout_rates(owner: nn.Module) -> list[tuple[nn.Module, str]]:
    """The attributes that seem to hold one. A schedule may raise them from zero."""
    places = []
    for layer in owner.modules():
        is_dropout = "Dropout" in type(layer).__name__
        for name, value in vars(layer).items():
            if type(value) in (int, float) and ("drop" in name or (is_dropout and name == "p")):
                places.append((layer, name))
    return places


class SplitDropout(TorchFunctionMode):
    """The context of one call of the module that holds the pair, which has this name.

    Attributes:
        has_drawn: Whether random numbers were drawn for split features.
    """

    def __init__(self, name: str, rank: int) -> None:
        super().__init__()
        self._name = name
        self._rank = rank
        self._split = WeakTensorKeyDictionary()
        self._outer_checkpoint = innermost_checkpoint()
        self.has_drawn = False

    def note(self, tensor: Tensor, is_split: bool) -> None:
        """Say whether a layer's output holds only this rank's features."""
        if is_split:
            self._split[tensor] = True
        else:
            self._split.pop(tensor, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        sources = args[:1] if func in _TAKE_ONLY_A_TYPE else (args, kwargs)
        if func in _MAKE_NEW or not any(each in self._split for each in _tensors_in(sources)):
            return func(*args, **kwargs)
        if _draws(func, args, kwargs):
            self._check_can_be_repeated()
            self.has_drawn = True
            with own_random_stream(self._rank):
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        for tensor in _tensors_in(args[0] if func is Tensor.__setitem__ else result):
            self._split[tensor] = True
        return result

    def _check_can_be_repeated(self) -> None:
        if innermost_checkpoint() != self._outer_checkpoint:
            raise MisconfigurationException(
                f"{self._name} has dropout inside a checkpoint of its own, which would run again with other masks than "
                f"this rank's. Remove that checkpoint, and recompute all of {self._name} with activation_checkpointing."
            )


def _tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _draws(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if func is F.scaled_dot_product_attention:
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    if func in _DROPOUTS:
        given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
        return bool(given.get("p", 0.5) and given.get("training", given.get("train", True)))
    return func in _OTHER_DRAWS and kwargs.get("generator") is None
