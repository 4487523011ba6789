"""Saving the gradients that wait for an optimizer's next step."""

from typing import Any

from ..errors import CheckpointError
from ..parallel.saved_gradients import carried_over
from ..plugins.transfer import move_data_to_device
from ..strategies import Strategy
from .optimizer import FabricOptimizer


def saved_gradients(optimizer: FabricOptimizer, strategy: Strategy) -> list[dict[str, Any]]:
    """For each of the optimizer's models, all ranks' gradients; or nothing if there are none. All ranks call this."""
    placed_models = [model._placed for model in optimizer._models]
    own = [placed.get_gradients() for placed in placed_models]
    if not strategy.reduce_boolean_decision(any(own), all=False):
        return []
    return [
        {
            "layout": placed.sync.layout,
            "data_ranks": strategy.ranks.data_ranks,
            "is_scaled": _is_scaled(strategy),
            "ranks": strategy.ranks.gather_object(move_data_to_device(gradients, "cpu")),
        }
        for placed, gradients in zip(placed_models, own, strict=True)
    ]


def load_gradients(optimizer: Any, saved: list[dict[str, Any]], strategy: Strategy) -> None:
    """The inverse of `saved_gradients`."""
    models = optimizer._models if isinstance(optimizer, FabricOptimizer) else []
    if len(models) != len(saved):
        raise _unusable("the optimizer is not yet set up with its models. Load after fabric.setup")
    for model, of_model in zip(models, saved, strict=True):
        placed = model._placed
        ranks = of_model["ranks"]
        has_same_ranks = len(ranks) == strategy.world_size and of_model["data_ranks"] == strategy.ranks.data_ranks
        if has_same_ranks and of_model["layout"] == placed.sync.layout:
            gradients = ranks[strategy.global_rank]
        else:
            gradients = carried_over(placed, of_model["layout"], of_model["data_ranks"], ranks)
        if gradients is None or of_model["is_scaled"] != _is_scaled(strategy):
            raise _unusable("they do not fit this strategy or precision. Load it with those that saved it")
        placed.load_gradients(gradients)


def _is_scaled(strategy: Strategy) -> bool:
    return "scale" in strategy.precision_plugin.state_dict()


def _unusable(reason: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint holds gradients that wait for an optimizer step, but {reason}, or take a checkpoint that was "
        "saved after optimizer.step() and zero_grad()."
    )
