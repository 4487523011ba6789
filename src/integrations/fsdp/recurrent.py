"""Recurrent layers whose weights are sharded.

cuDNN's `flatten_parameters` points a layer's weights at a buffer of its own, which FSDP's next gather does not fill.
"""

import warnings

from torch import nn

from ..dtensor import is_sharded


def keep_weights_in_place(root: nn.Module) -> None:
    """Make `flatten_parameters` do nothing in such layers, for as long as they are sharded."""
    for layer in root.modules():
        if isinstance(layer, nn.RNNBase) and any(map(is_sharded, layer.parameters())):
            vars(layer)["flatten_parameters"] = _leave_unflattened
            # cuDNN then copies the weights in each call, and advises what cannot be done here.
            warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


def allow_flattening(layer: nn.Module) -> None:
    """Undo that for one layer."""
    if vars(layer).get("flatten_parameters") is _leave_unflattened:
        del vars(layer)["flatten_parameters"]


def _leave_unflattened() -> None:
    pass
