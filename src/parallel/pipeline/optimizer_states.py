"""An optimizer has all parameters, in their usual order, but no state for those of other stages or experts."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ...distributed.ranks import Ranks
from ...integrations.dtensor import is_sharded
from ...utils.nesting import map_nested
from ...utils.placeholder import Placeholder, is_on_this_rank
from ...utils.shards import held_by, source_rank


class _Described:
    def __init__(self, tensor: Tensor) -> None:
        self.shape = tensor.shape
        self.dtype = tensor.dtype


def states_of_all_stages(saved: dict[str, Any], parameters: list[Tensor], ranks: Ranks) -> dict[str, Any]:
    """An optimizer's state dict, with placeholders for the tensors of other stages. Every rank has to call this."""
    firsts = sorted({0, *(source_rank(each) or 0 for each in parameters)})

    def describe(tensor: Tensor) -> Any:
        return _Described(tensor) if tensor.ndim or is_sharded(tensor) else tensor.cpu()  # a counter goes along

    of_parameters = {index: state for index, state in saved["state"].items() if isinstance(index, int)}
    own = {index: state for index, state in of_parameters.items() if state and is_on_this_rank(parameters[index])}
    everyones: list[Any] = ranks.all_gather_object(map_nested(own, Tensor, describe) if ranks.rank in firsts else {})
    states = {key: value for key, value in saved["state"].items() if key not in of_parameters}
    for index, rank in sorted((at, first) for first in firsts for at in everyones[first]):

        def mark(each: Any, rank: int = rank) -> Tensor:
            if isinstance(each, _Described):
                return held_by(rank, Placeholder(each.shape, each.dtype, ranks.device, "an optimizer's state"))
            if each.ndim or is_sharded(each):
                return held_by(rank, (each.to_dense() if each.is_sparse else each).detach())
            counter: Tensor = each
            return counter

        if index not in states:
            is_own = index in own
            states[index] = map_nested(
                own[index] if is_own else everyones[rank][index], Tensor if is_own else _Described, mark
            )
    return {**saved, "state": states}


def own_states(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """A state dict without the states of other stages' parameters."""
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    absent = {index for index, each in zip(indices, _parameters(optimizer), strict=False) if not is_on_this_rank(each)}
    return {**saved, "state": {index: state for index, state in saved["state"].items() if index not in absent}}


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
