"""An optimizer whose state is sharded over the ranks (ZeRO stage 1)."""

import functools
import itertools
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ..distributed.ranks import Ranks
from ..errors import MisconfigurationException
from ..integrations.optimizers import InnermostStepHooks
from ..integrations.tensors import write_count
from ..plugins.transfer import move_data_to_device
from ..utils.shards import broadcast_part
from .offload import on_host
from .optimizer_rules import GroupAgreement, own_methods

_names = itertools.count()


def full_state(optimizer: Optimizer, ranks: Ranks) -> dict[str, Any]:
    """The optimizer's state dict, on rank zero with the states of all ranks. Every rank has to call this."""
    saved = optimizer.state_dict()
    if ranks.is_distributed:
        shares = ranks.gather_object(move_data_to_device(saved["state"], "cpu"))
        # Looking at a parameter's state leaves an empty one on ranks that do not own it.
        state = {key: value for share in reversed(shares) for key, value in share.items() if not _is_empty(value)}
        saved["state"] = dict(sorted(state.items(), key=lambda item: item[0] if type(item[0]) is int else -1))
    return saved


class OptimizerShard:
    """Makes an optimizer step only this rank's parameters, by hiding the other gradients from it.

    torch's `ZeroRedundancyOptimizer` deals the parameters out and sends them round. The user's optimizer stays the
    one that steps, so its groups, hooks and schedulers work as written.
    """

    def __init__(self, optimizer: Optimizer, ranks: Ranks, strategy_name: str, offloads: bool) -> None:
        self._ranks = ranks
        self._offloads = offloads
        self._offloaded = ExitStack()
        self._agreement = GroupAgreement(optimizer, ranks, strategy_name)
        self._calls: Counter[str] = Counter()
        self._unshared: set[str] = set()
        self._is_in_method = False
        self.foreign: set[Tensor] = set()
        self._dealt: set[Tensor] = set()
        self._senders: list[Optimizer] = []
        self._hidden: dict[Tensor, Tensor] = {}
        self._depth = 0
        self._name = f"optimizer/{next(_names)}"
        self._deal(optimizer)
        self._optimizer = optimizer
        # The user's hooks come before the gradients are hidden, and after the weights have been sent round.
        self._hooks = InnermostStepHooks(optimizer, self._before, self._after)
        for name in own_methods(optimizer):  # these stay after the run, as the state stays divided
            vars(optimizer)[name] = functools.partial(self._call, optimizer, name)

    def release(self) -> None:
        self._offloaded.close()  # after a step that has failed
        self._hooks.remove()
        self._senders = []

    def _where_state_is(self) -> AbstractContextManager[None]:
        """The context in which this rank's parameters are on the same device as their state."""
        if not self._offloads:
            return nullcontext()
        own = [each for each in _parameters(self._optimizer) if each not in self.foreign and each.requires_grad]
        return on_host(self._optimizer, own)

    def load_state(self, saved: dict[str, Any]) -> None:
        """Load a state dict, but not the states of other ranks' parameters."""
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        parameters = zip(indices, _parameters(self._optimizer), strict=False)
        dropped = {index for index, parameter in parameters if parameter in self.foreign}
        own = {key: value for key, value in saved["state"].items() if key not in dropped}
        with self._where_state_is():
            self._optimizer.load_state_dict({**saved, "state": own})

    def _deal(self, optimizer: Optimizer) -> None:
        """Give the parameters that are new to the optimizer an owner."""
        kinds = defaultdict(list)
        for parameter in _parameters(optimizer):
            if parameter not in self._dealt:
                kinds[parameter.dtype, parameter.requires_grad].append(parameter)
        for parameters in kinds.values():
            sender = _zero_redundancy_optimizer()(parameters, _Idle, dist.group.WORLD)
            self._senders.append(sender)
            self._dealt.update(parameters)
            for parameter in set(parameters) - set(_parameters(sender.optim)):
                self.foreign.add(parameter)
                optimizer.state.pop(parameter, None)

    def _call(self, optimizer: Optimizer, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method such as `eval`, which can move only the weights whose state is here, and send those round."""
        ranks = self._ranks
        parameters = _parameters(optimizer)
        versions = _versions(parameters)
        is_inner = self._depth or self._is_in_method
        was_in_method = self._is_in_method
        self._is_in_method = True
        try:
            with nullcontext() if is_inner else self._where_state_is():
                result = getattr(type(optimizer), name)(optimizer, *args, **kwargs)
        finally:
            self._is_in_method = was_in_method
        has_moved = name in ("train", "eval") or versions != _versions(parameters)
        is_query = result is not None and result is not optimizer and name not in ("train", "eval")
        if is_inner or is_query or not ranks.is_distributed or (name in self._unshared and not has_moved):
            return result
        self._calls[name] += 1
        if ranks.all_call(f"{self._name}/{name}/{self._calls[name]}"):
            own = [index for index, parameter in enumerate(parameters) if parameter not in self.foreign]
            for rank, indices in enumerate(ranks.all_gather_object(own)):
                for index in indices:
                    broadcast_part(parameters[index], ranks.device, source=rank)
        elif has_moved:
            raise MisconfigurationException(
                f"Not all ranks called {type(optimizer).__name__}.{name}, but each holds the state of only some "
                "weights. Call it on all ranks, or use strategy='ddp'."
            )
        else:
            self._unshared.add(name)
        return result

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        if self._depth > 1:  # a subclass's step calls its parent's
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        loss = closure() if callable(closure) else None  # now, while all gradients are in view
        self._deal(optimizer)
        self._hidden = {parameter: parameter.grad for parameter in self.foreign if parameter.grad is not None}
        for parameter in self._hidden:
            parameter.grad = None
            # A state that was prepared for a fused kernel would be saved in the place of the owner's.
            optimizer.state.pop(parameter, None)
        self._offloaded.enter_context(self._where_state_is())
        if not callable(closure):
            return args, kwargs
        if "closure" in kwargs:
            return args, {**kwargs, "closure": _repeating(loss, optimizer)}
        return (args[0], _repeating(loss, optimizer), *args[2:]), kwargs

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth -= 1
        if self._depth:
            return
        self._offloaded.close()
        self._agreement.check()
        while self._hidden:
            parameter, gradient = self._hidden.popitem()
            parameter.grad = gradient
        for sender in self._senders:
            if any(parameter.requires_grad or parameter.grad is not None for parameter in _parameters(sender)):
                sender.step()


class _Idle(Optimizer):
    """The local optimizer of a `ZeroRedundancyOptimizer` that only sends."""

    def __init__(self, groups: Any) -> None:
        super().__init__(groups, {})

    def step(self, closure: Any = None) -> Any:
        pass


def _zero_redundancy_optimizer() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of TorchScript, which that package uses
        from torch.distributed.optim import ZeroRedundancyOptimizer
    return ZeroRedundancyOptimizer


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _versions(parameters: list[Tensor]) -> list[int]:
    return [write_count(parameter) for parameter in parameters]


def _is_empty(state: Any) -> bool:
    return isinstance(state, dict) and not state


def _repeating(loss: Any, optimizer: Optimizer) -> Callable[[], Any]:
    """A closure that gives the loss that was computed already: once, and only for the weights as they are now."""
    results = [loss]
    versions = _versions(_parameters(optimizer))

    def repeat() -> Any:
        if not results or versions != _versions(_parameters(optimizer)):
            raise needs_all_parameters(optimizer)
        return results.pop()

    return repeat


def needs_all_parameters(optimizer: Optimizer) -> MisconfigurationException:
    """The error for an optimizer such as LBFGS."""
    return MisconfigurationException(
        f"{type(optimizer).__name__} evaluates the loss several times a step, moving all parameters in between, so "
        "it cannot be sharded. Use strategy='ddp'."
    )
