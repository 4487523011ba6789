"""What `Fabric.setup` returns in place of a module."""

import copy
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import MisconfigurationException
from ..integrations.modules import parameter_dict
from ..parallel.language_costs import advise_flags
from ..strategies import PlacedModel, Strategy
from ..utils.nesting import tensors_by_place
from ..utils.shards import gather_whole, is_partial
from .micro_batches import MicroBatchStep

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_SHARED = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
_sharded_models = itertools.count()


class _Claim:
    """Keeps a module a part of the run for as long as something holds this."""

    def __init__(self, placed: PlacedModel, strategy: Strategy) -> None:
        self._placed = placed
        self._models = strategy.models

    def __del__(self) -> None:
        self._models.forget(self._placed)


def _chained(name: str) -> Any:
    def method(self: "FabricModule", *args: Any, **kwargs: Any) -> "FabricModule":
        getattr(self.module, name)(*args, **kwargs)
        return self

    return method


def _delegated(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self.module, name)(*args, **kwargs)


class FabricModule(nn.Module):
    """Stands for a module: calls go through the strategy and the precision, and all else reaches the module itself.

    Args:
        forward_module: What a call runs: the module, or a compiled version of it.
        strategy: The strategy that has placed the module.
        original_module: The module, if `forward_module` is not.
    """

    stands_for_module = True
    _placed: PlacedModel
    _micro_batch_step: MicroBatchStep | None
    _marked: set[str]
    _has_advised: bool
    _strategy: Strategy
    _own_forward: Callable[..., Any] | None
    _barrier_numbers: Iterator[int]

    def __init__(self, forward_module: nn.Module, strategy: Strategy, original_module: nn.Module | None = None) -> None:
        super().__init__()
        placed = strategy.models.of(forward_module if original_module is None else original_module)
        if forward_module not in (placed.module, placed.wrapper):
            placed.replaced_steps = {"__call__": forward_module}
        name = f"model/{next(_sharded_models)}" if placed.plan.is_sharded else ""
        marked = {step for step in _STEPS if hasattr(placed.module, step)}
        vars(self).update({each: vars(placed.module)[each] for each in _SHARED}, _original_module=placed.module)
        vars(self).update(
            _placed=placed, _claim=_Claim(placed, strategy), _strategy=strategy, _marked=marked, _own_forward=None
        )
        vars(self).update(_name=name, _barrier_numbers=itertools.count(), _micro_batch_step=None, _has_advised=False)
        del vars(self)["training"]

    @property
    def module(self) -> Any:
        """The module itself."""
        return self._placed.module

    @property
    def _forward_module(self) -> Any:
        if self._own_forward is None:
            return self._placed.wrapper
        return self._own_forward

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the module."""
        precision = self._strategy.precision_plugin
        args, kwargs = precision.convert_input((args, kwargs))
        if not self._has_advised and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            vars(self)["_has_advised"] = True
            advise_flags(self.module, self._placed.plan, {**dict(enumerate(args)), **kwargs})
        if self._own_forward is None:
            return self._placed.run("__call__", torch.is_grad_enabled(), *args, **kwargs)
        with precision.forward_context():
            output = self._own_forward(*args, **kwargs)
        return precision.convert_output(output)

    def _in_micro_batches(self) -> MicroBatchStep:
        """It is made at the first `forward_backward`, since all ranks call that, and it needs groups of them."""
        step = self._micro_batch_step or MicroBatchStep(self._placed, self._strategy)
        vars(self)["_micro_batch_step"] = step
        return step

    def mark_forward_method(self, method: Callable[..., Any] | str) -> None:
        """Have a method run as `forward` does: in the precision's context, and under `dp` on parts of the batch."""
        name = method if isinstance(method, str) else getattr(method, "__name__", method)
        if not isinstance(name, str):
            raise TypeError(f"mark_forward_method got {method!r}. Give it a method of the module, or its name.")
        if name == "forward":
            raise MisconfigurationException("forward needs no mark. Mark only the other methods that run the model.")
        if not callable(getattr(self.module, name, None)):
            raise AttributeError(f"{type(self.module).__name__} has no method {name!r} to mark.")
        self._marked.add(name)

    def _run(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._strategy.precision_plugin.convert_input((args, kwargs))
        return self._placed.run(name, torch.is_grad_enabled(), *args, **kwargs)

    def _run_if_given_tensors(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """A method such as `generate` needs a sharded model's weights, and one that only sets something does not."""
        if next(tensors_by_place((args, kwargs)), None) is None:
            return getattr(self.module, name)(*args, **kwargs)
        self._check_all_call(name)
        return self._run(name, *args, **kwargs)

    def _check_all_call(self, method: str) -> None:
        if not self._strategy.ranks.all_call(f"{self._name}/{next(self._barrier_numbers)}"):
            raise MisconfigurationException(
                f"Not all ranks called {type(self.module).__name__}.{method}, but each holds only a part of the "
                "weights. Call it on all ranks."
            )

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The module's state dict. Under FSDP it is whole and on the host, so every rank has to call this."""
        if not self._placed.hides_shards:
            return self.module.state_dict(*args, **kwargs)
        self._check_all_call("state_dict")
        self._strategy.models.reshard()
        state = self.module.state_dict(*args, **kwargs)
        state.update({key: gather_whole(value).cpu() for key, value in state.items() if is_partial(value)})
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load a state dict that was made under any strategy, or under none."""
        if not assign:
            return self._placed.load_state_dict(state_dict, strict)
        if self._placed.wrapper is not self.module or self._placed.plan.is_sharded:
            raise MisconfigurationException(
                f"assign=True would replace the parameters that {type(self._strategy).__name__} keeps in step. Load "
                "before setup, or without assign."
            )
        return self.module.load_state_dict(state_dict, strict, assign=True)

    # A subclass of `nn.Module` may have its own version of each of these.
    train = _chained("train")
    to = _chained("to")
    apply = _chained("apply")
    _apply = _chained("_apply")
    eval = _chained("eval")
    requires_grad_ = _chained("requires_grad_")
    named_modules = _delegated("named_modules")
    zero_grad = _delegated("zero_grad")
    parameters = _delegated("parameters")
    named_parameters = _delegated("named_parameters")

    def __getattr__(self, name: str) -> Any:
        if "_placed" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self.module, name)
        if name in self._marked:
            return functools.wraps(value)(functools.partial(self._run, name))
        if self._placed.plan.is_sharded and inspect.ismethod(value) and self._strategy.ranks.is_distributed:
            return functools.wraps(value)(functools.partial(self._run_if_given_tensors, name))
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_forward_module":
            vars(self)["_own_forward"] = value
        elif (
            name in vars(self) or name in ("__class__", "forward", "_compiled_call_impl") or "_placed" not in vars(self)
        ):
            object.__setattr__(self, name, value)
        else:
            setattr(self.module, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name) if name in vars(self) else delattr(self.module, name)

    def __dir__(self) -> list[str]:
        return sorted({*object.__dir__(self), *dir(self.module)})

    def __repr__(self) -> str:
        return f"FabricModule({self.module!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "FabricModule":
        """A copy, such as an average of the weights, in the same precision. To train it, set it up."""
        if self._placed.plan.is_sharded:
            raise MisconfigurationException("A sharded model cannot be copied. Copy it before setup, and set both up.")
        twin = FabricModule(copy.deepcopy(self.module, memo), self._strategy)
        twin._marked.update(self._marked)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ((self.module,), 0)  # a file has no use for the run


def found_in(module: Any) -> FabricModule | None:
    """The set-up model that `module` is, or is a compiled version of."""
    inner = module if isinstance(module, FabricModule) else getattr(module, "_orig_mod", None)
    return inner if isinstance(inner, FabricModule) else None


def slots_of(module: nn.Module) -> list[tuple[dict[str, Any], str, Tensor]]:
    """Where each parameter is held, so that the one which takes its place can be found."""
    holders = [parameter_dict(each) for each in module.modules()]
    return [(holder, name, each) for holder in holders for name, each in holder.items() if each is not None]
