"""Finding out whether an optimizer's update of one parameter depends on others, as with a global norm.

A copy of the optimizer steps tiny parameters twice. The second time, only some of them have other gradients.
"""

import copy
import inspect
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import MisconfigurationException
from ..integrations.dispatch import TorchDispatchMode
from ..integrations.optimizers import is_hook_table
from ..integrations.pytree import tree_leaves
from ..utils.random_state import isolate_rng, seed_all
from .models import Models

_STEPS = 3
_LARGEST_SIZE = 4
_PARAMETERS_OF_A_KIND = 2


def check_uncoupled(optimizer: Optimizer, models: Models, way_out: str) -> None:
    """Raise unless each rank can step some of the parameters without the others."""
    if couples_parameters(optimizer, models):
        raise MisconfigurationException(
            f"{type(optimizer).__name__} takes statistics over all parameters, such as a global norm, but under "
            f"{models.strategy_name} a rank steps only some. Turn that off (to clip, there is gradient_clip_val), "
            f"or use {way_out}."
        )


def couples_parameters(optimizer: Optimizer, models: Models) -> bool:
    """Whether it is seen to. It leaves no trace in the optimizer, the module or the random state."""
    if type(optimizer).step.__module__.startswith("torch.optim."):
        return False
    with isolate_rng(), torch.compiler.set_stance("force_eager"), _WithoutCollectives():  # type: ignore[no-untyped-call]
        try:
            usual = _trial(optimizer, models, scaled=None)
            if _differ(usual, _trial(optimizer, models, scaled=None)):
                return False  # nothing can be learnt from one that does not repeat itself
            with_even_scaled = _trial(optimizer, models, scaled=0)
            with_odd_scaled = _trial(optimizer, models, scaled=1)
        except Exception:
            return False  # it needs the real module, or talks to other ranks itself
    return _differ(usual[1::2], with_even_scaled[1::2]) or _differ(usual[::2], with_odd_scaled[::2])


def _trial(optimizer: Optimizer, models: Models, scaled: int | None) -> list[list[Tensor]]:
    """The values and state of each tiny parameter after some steps. The even or the odd ones get large gradients."""
    device = models.device
    seed_all("coupling")
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(0)
    clone = _tiny_copy(optimizer, models)
    parameters = [parameter for group in clone.param_groups for parameter in group["params"]]
    for group in clone.param_groups:
        if isinstance(group.get("lr"), int | float) and not group["lr"]:  # as at the start of a warm-up
            group["lr"] = 0.01
    if hasattr(type(clone), "train"):  # a schedule-free one steps only in that mode
        type(clone).train(clone)  # type: ignore[attr-defined]
    step = type(clone).step
    arguments: dict[str, Any] = {}
    if "closure" in inspect.signature(step).parameters:
        arguments["closure"] = lambda: torch.ones((), device=device)
    for number in range(_STEPS):
        for index, parameter in enumerate(parameters):
            factor = 1e3 * (number + 1) if index % 2 == scaled else 0.1
            parameter.grad = torch.randn_like(parameter) * factor
        step(clone, **arguments)
    leaves = [tree_leaves([parameter, clone.state.get(parameter)]) for parameter in parameters]
    return [[leaf.detach().cpu() for leaf in own if isinstance(leaf, Tensor)] for own in leaves]


def _tiny_copy(optimizer: Optimizer, models: Models) -> Optimizer:
    # `deepcopy` takes what it finds here in place of a copy. The real module stays out of the clone's reach.
    memo: dict[int, Any] = {}
    for placed in models:
        memo.update({id(each): None for each in (*placed.module.modules(), *placed.module.parameters())})
    state: dict[Any, Any] = defaultdict(dict)
    for group in optimizer.param_groups:
        memo.update({id(parameter): None for parameter in group["params"]})
        memo[id(group["params"])] = miniatures = []
        for parameter in _few_of_each_kind(group["params"]):
            memo[id(parameter)] = miniature = nn.Parameter(_tiny(parameter, models.device))
            miniatures.append(miniature)
            for value in tree_leaves(optimizer.state.get(parameter)):
                if isinstance(value, Tensor) and value.ndim:
                    memo[id(value)] = _tiny(value, models.device)
            state[miniature] = copy.deepcopy(optimizer.state.get(parameter, {}), memo)
    memo[id(optimizer.state)] = state
    memo[id(optimizer)] = clone = object.__new__(type(optimizer))
    for key, value in optimizer.state.items():
        if not isinstance(key, Tensor):
            state[key] = copy.deepcopy(value, memo)
    for name, value in vars(optimizer).items():
        if is_hook_table(name):
            vars(clone)[name] = type(value)()
        elif not hasattr(type(optimizer), name) or not callable(value):  # a wrapped method calls the real optimizer
            vars(clone)[name] = copy.deepcopy(value, memo)
    return clone


def _few_of_each_kind(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Optimizers often treat matrices and vectors differently."""
    by_dimensions = defaultdict(list)
    for parameter in parameters:
        if parameter.is_floating_point() or parameter.is_complex():
            by_dimensions[parameter.ndim].append(parameter)
    return [parameter for alike in by_dimensions.values() for parameter in alike[:_PARAMETERS_OF_A_KIND]]


def _tiny(like: Tensor, device: torch.device) -> Tensor:
    shape = [min(size, _LARGEST_SIZE) for size in like.shape]
    return torch.rand(shape, device=device).to(like.dtype)


def _differ(results: list[list[Tensor]], others: list[list[Tensor]]) -> bool:
    for one, other in zip(tree_leaves(results), tree_leaves(others), strict=False):
        if one.shape != other.shape or not torch.allclose(one, other, rtol=0, atol=0, equal_nan=True):
            return True
    return False


class _WithoutCollectives(TorchDispatchMode):
    """An optimizer that adds up its statistics over the ranks is written for them."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError("The optimizer talks to other ranks.")
        return func(*args, **(kwargs or {}))
