"""`Fabric`: devices, precision and sharding for a loop that the user writes."""

import functools
import inspect
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from ..errors import MisconfigurationException
from ..loggers.values import number
from ..parallel.wrappers import unwrapped
from ..plugins.precision import Precision
from ..strategies import build_strategy
from ..strategies.from_flags import set_language_model_flags
from ..strategies.strategy import Strategy
from ..strategies.watching import DEFAULT_SECONDS, checked_seconds
from ..utils.messages import rank_zero_warn
from ..utils.nesting import map_nested
from ..utils.random_state import seed_everything
from ..utils.secrets import hiding_passwords
from ..utils.storage import Path
from .loader import FabricDataLoader, share_of_rank
from .module import FabricModule, found_in, slots_of
from .optimizer import FabricOptimizer, follow_parameters, plain_optimizer
from .rank_values import take_rank_values
from .ranks import Ranks
from .state import Filter, RandomGenerators, checkpoint_of, load_into, read_whole, restore


class Fabric(Ranks):
    """Runs a training loop of your own on any devices, under any strategy and in any precision.

    Args:
        accelerator: `"auto"`, `"cpu"`, `"cuda"`, `"gpu"`, `"mps"`, or an `Accelerator`.
        strategy: A name such as `"ddp"` or `"fsdp"`, or a `Strategy`. They are the Trainer's.
        devices: How many devices of each node to use, or a list of which.
        num_nodes: The number of nodes.
        precision: A name such as `"bf16-mixed"`. The default is `"32-true"`.
        plugins: A `Precision`, a `CheckpointIO` and a `ClusterEnvironment`, or any of them.
        callbacks: Objects whose methods `call` calls.
        loggers: Where `log` and `log_dict` write.
        fused_loss: Whether a language model's output layer and loss run together in chunks, so that the logits
            never exist whole.
        skip_padding: Whether the blocks of a Hugging Face model that is given a padding mask run on real tokens alone.
        report_stall_after: When several ranks make no progress for this many seconds, a report says where each is.
            `None` turns that off.
    """

    def __init__(
        self,
        *,
        accelerator: Any = "auto",
        strategy: str | Strategy = "auto",
        devices: Any = "auto",
        num_nodes: int = 1,
        precision: str | int | Precision | None = None,
        plugins: Any = None,
        callbacks: Any = None,
        loggers: Any = None,
        fused_loss: bool = False,
        skip_padding: bool = False,
        report_stall_after: float | None = DEFAULT_SECONDS,
    ) -> None:
        built = build_strategy(accelerator, strategy, devices, num_nodes, precision, plugins)
        set_language_model_flags(built, fused_loss, skip_padding)
        super().__init__(built, _listed(loggers), checked_seconds(report_stall_after))
        self._callbacks = _listed(callbacks)
        self._start_empty()

    def _start_empty(self) -> None:
        self._models: weakref.WeakSet[FabricModule] = weakref.WeakSet()
        self._successors: Any = WeakTensorKeyDictionary()
        self._optimizer_count = 0
        self._has_run_backward = False
        self._stepped: set[int] = set()  # the optimizers, by `id`, that have stepped since the latest backward pass

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_models": None, "_successors": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_empty()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if (own := vars(cls).get("run")) is not None:

            @functools.wraps(own)
            def run(self: Fabric, *args: Any, **named: Any) -> Any:
                if self._is_launched:
                    return own(self, *args, **named)
                return self._launch(functools.partial(self.run, *args, **named))

            cls.run = run  # type: ignore[method-assign]

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """A subclass may put its loop here. Calling it then launches the processes, and runs it in each."""

    @property
    def _precision(self) -> Precision:
        return self._strategy.precision_plugin

    # Setting up

    def setup(
        self,
        module: nn.Module,
        *optimizers: Optimizer,
        scheduler: Any = None,
        move_to_device: bool = True,
        _reapply_compile: bool = True,
    ) -> Any:
        """`setup_module` and `setup_optimizers` in one. Returns what it was given, in the same order."""
        _check_new_optimizers(optimizers)
        model = self._set_up(module, move_to_device, _reapply_compile)
        wrapped = [self._set_up_optimizer(each) for each in optimizers]
        self.call("on_after_setup", fabric=self, module=model)
        rest = [*wrapped, *([] if scheduler is None else [scheduler])]
        return (model, *rest) if rest else model

    def setup_module(self, module: nn.Module, move_to_device: bool = True, _reapply_compile: bool = True) -> Any:
        """Convert, move and wrap or shard a module. Use what this returns in its place."""
        return self.setup(module, move_to_device=move_to_device, _reapply_compile=_reapply_compile)

    def setup_optimizers(self, *optimizers: Optimizer) -> Any:
        """Adapt optimizers to the strategy and the precision. Use what this returns in their place."""
        _check_new_optimizers(optimizers)
        if not optimizers:
            raise MisconfigurationException("setup_optimizers got nothing. Pass it one optimizer or more.")
        self._need_ranks("setup_optimizers")
        wrapped = tuple(map(self._set_up_optimizer, optimizers))
        return wrapped[0] if len(wrapped) == 1 else wrapped

    def setup_dataloaders(
        self, *dataloaders: Iterable[Any], use_distributed_sampler: bool = True, move_to_device: bool = True
    ) -> Any:
        """Give each rank its share of the samples, on its device. Use what this returns in place of the loaders."""
        if not dataloaders or any(isinstance(each, FabricDataLoader) for each in dataloaders):
            raise MisconfigurationException("Pass setup_dataloaders one loader or more, and each only once.")
        if strays := [each for each in dataloaders if not isinstance(each, Iterable)]:
            raise TypeError(f"setup_dataloaders got a {type(strays[0]).__name__}. Put a data set into a DataLoader.")
        self._need_ranks("setup_dataloaders")
        shares = [share_of_rank(each, self._strategy) if use_distributed_sampler else each for each in dataloaders]
        wrapped = [FabricDataLoader(each, self._strategy, move_to_device) for each in shares]
        return wrapped[0] if len(wrapped) == 1 else wrapped

    def _set_up(self, module: nn.Module, moves: bool, unwraps_compiled: bool) -> FabricModule:
        if not isinstance(module, nn.Module):
            raise TypeError(f"setup got a {type(module).__name__}. Pass the model first, and then its optimizers.")
        self._need_ranks("setup")
        strategy = self._strategy
        known = found_in(module)
        if known is not None and known._placed in strategy.models:
            raise MisconfigurationException("This model has been set up already. Pass each to setup only once.")
        module = module if known is None else known.module
        if unwraps_compiled or not strategy.plan.allows_compiling:
            original = getattr(module, "_orig_mod", module)
        else:
            original = module
        slots = slots_of(original)
        placed = strategy.models.of(original)
        if placed not in strategy.models:  # else it was set up before, as in a notebook's cell that runs again
            placed = strategy.place(original, moves=moves)
        self._successors.update({old: holder[name] for holder, name, old in slots if holder.get(name, old) is not old})
        is_compiled = module is not original and strategy.plan.allows_compiling and placed.module is original
        earlier = next((each for each in self._models if each._placed is placed), None)
        model = earlier or FabricModule(module if is_compiled else placed.module, strategy, placed.module)
        self._models.add(model)
        if _is_lightning_module(original):
            original.fabric = self
            original._fabric_optimizers = []
            self._callbacks += [] if any(each is original for each in self._callbacks) else [original]
        return model

    def _set_up_optimizer(self, optimizer: Optimizer) -> Any:
        follow_parameters(optimizer, self._successors, self._strategy)
        self._precision.check_optimizer(optimizer)
        self._strategy.setup_optimizer(optimizer)
        self._optimizer_count += 1
        if self._optimizer_count > 1:
            self._precision.share_scale_between_steps()
        trained = set(self._precision.main_params(optimizer))
        models = [each for each in self._models if not trained.isdisjoint(each.parameters())]
        models.sort(key=lambda each: list(self._strategy.models).index(each._placed))  # the same on all ranks
        wrapped = FabricOptimizer(optimizer, self._strategy, self._after_step, models)
        for module in (each.module for each in models if _is_lightning_module(each.module)):
            module._fabric_optimizers = [*module._fabric_optimizers, wrapped]
        return wrapped

    def _awaits_step(self, optimizer: Optimizer) -> bool:
        """Whether its gradients may be new. A loop that calls `loss.backward()` itself does not tell."""
        return not self._has_run_backward or id(optimizer) not in self._stepped

    def _after_step(self, optimizer: Optimizer) -> None:
        self._stepped.add(id(optimizer))
        for callback in self._callbacks:
            if callable(hook := getattr(callback, "on_after_optimizer_step", None)):
                hook(strategy=self._strategy, optimizer=optimizer)

    def init_module(self, empty_init: bool | None = None) -> AbstractContextManager[Any]:
        """The context in which a model is built in the precision's dtype, and where the strategy wants it.

        With `empty_init` its weights get no values, and under a sharding strategy no memory, before `setup`.
        """
        return self._strategy.module_init_context(empty_init)

    @contextmanager
    def init_tensor(self) -> Iterator[None]:
        """The context in which new tensors are made on the device, in the precision's dtype."""
        with self.device, self._precision.tensor_init_context():
            yield

    def sharded_model(self) -> AbstractContextManager[Any]:
        """An older name for `init_module()`."""
        return self.init_module()

    def to_device(self, obj: Any) -> Any:
        """Move a module, or the tensors in any nesting, to this process's device."""
        if not isinstance(obj, nn.Module):
            return self._strategy.batch_to_device(obj)
        self._strategy.module_to_device(obj)
        return obj

    @staticmethod
    def seed_everything(seed: int | None = None, workers: bool | None = None, verbose: bool = True) -> int:
        """As `fulmen.seed_everything`, but `workers` is true by default."""
        return seed_everything(seed, workers is not False, verbose)

    # A step

    def backward(self, tensor: Tensor, *args: Any, model: Any = None, **kwargs: Any) -> None:
        """Use this in place of `tensor.backward(...)`, so that the loss is scaled and gradients are synced."""
        kwargs.update(zip(("gradient", "retain_graph", "create_graph", "inputs"), args, strict=False))
        self._has_run_backward = True
        self._stepped.clear()
        self._strategy.run_backward(tensor, None if model is None else unwrapped(model), **kwargs)

    def forward_backward(
        self,
        module: nn.Module,
        loss_fn: Callable[[Any], Tensor],
        batch: Any,
        micro_batch_size: int | None = None,
        weigh: Callable[[Any], Any] | None = None,
    ) -> Tensor:
        """Add the gradients of `loss_fn(batch)`, under any strategy. A pipeline trains only through this.

        Args:
            module: What `setup` has returned.
            loss_fn: Takes a batch or a micro-batch, calls the model once, and returns the mean loss.
            batch: Tensors in any nesting, with a row for each sample.
            micro_batch_size: The most samples to run at once. By default a pipeline chooses, and others run all.
            weigh: Takes a micro-batch, and returns what its loss is a mean over, such as its number of tokens. By
                default that is its number of samples.

        Returns:
            The loss of the whole batch, detached, on every stage.
        """
        if (model := found_in(module)) is None:
            raise TypeError("forward_backward needs the model that fabric.setup returned. Pass that one.")
        if micro_batch_size is not None and (type(micro_batch_size) is not int or micro_batch_size < 1):
            raise MisconfigurationException(
                f"micro_batch_size={micro_batch_size!r} is not valid. Give a whole number from 1."
            )
        self._has_run_backward = True
        self._stepped.clear()
        return model._in_micro_batches()(loss_fn, batch, micro_batch_size, weigh)

    def clip_gradients(
        self,
        module: nn.Module | None,
        optimizer: Optimizer,
        clip_val: float | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor | None:
        """Clip the optimizer's gradients: each element to `clip_val`, or their joint norm to `max_norm`.

        Returns the norm from before, if it clips by norm. Checking that it is finite makes the host wait for the
        device; under a gradient scaler it is not checked, as the step is then skipped.
        """
        if (clip_val is None) == (max_norm is None):
            raise MisconfigurationException("clip_gradients needs either clip_val or max_norm. Give one of them.")
        if isinstance(optimizer, FabricOptimizer):
            optimizer.complete_gradients()
        module = found_in(module) or module
        optimizer = plain_optimizer(optimizer)
        if clip_val is not None:
            self._strategy.clip_gradients_value(module, optimizer, clip_val)
            return None
        return self._strategy.clip_gradients_norm(module, optimizer, max_norm, norm_type, error_if_nonfinite)  # type: ignore[arg-type]

    def no_backward_sync(self, module: nn.Module, enabled: bool = True) -> AbstractContextManager[Any]:
        """The context of the forward and backward passes that only add to this rank's gradients."""
        if (model := found_in(module)) is None:
            raise TypeError("no_backward_sync needs the model that fabric.setup returned. Pass that one.")
        return model._placed.no_sync() if enabled else nullcontext()

    def autocast(self) -> AbstractContextManager[Any]:
        """The precision's context, for code outside the model's `forward`, such as a loss."""
        return self._precision.forward_context()

    # Checkpoints

    @property
    def random_state(self) -> RandomGenerators:
        """Put this into a state, and each rank's random generators are saved and loaded with it."""
        return RandomGenerators(self._strategy)

    @hiding_passwords()
    def save(self, path: Path, state: Mapping[str, Any], filter: Mapping[str, Filter] | None = None) -> None:
        """Write a checkpoint, atomically. Every rank has to call this.

        Args:
            path: A path or an fsspec URL.
            state: Models, optimizers, loaders, other objects with `state_dict`, and plain values, in any nesting.
            filter: For keys of `state`, a function of a name and a value that says which entries to keep.
        """
        _check_state(state, "save")
        filters = {} if filter is None else filter
        if not isinstance(filters, Mapping) or not all(map(callable, filters.values())):
            raise TypeError(f"filter={filter!r} is not valid. Give a dict from keys of the state to functions.")
        if strays := filters.keys() - state.keys():
            raise MisconfigurationException(f"filter has {sorted(strays)}, which the state has not: {list(state)}.")
        self._need_all_ranks("save")
        path = self._strategy.broadcast(path)  # one with a time in it differs between ranks
        self._strategy.save_checkpoint(checkpoint_of(state, self._strategy, filters, self._awaits_step), path)

    @hiding_passwords()
    def load(
        self,
        path: Path,
        state: MutableMapping[str, Any] | None = None,
        strict: bool = True,
        *,
        weights_only: bool | None = None,
    ) -> dict[str, Any]:
        """Read a checkpoint that was saved under any strategy. Every rank has to call this.

        Args:
            path: A path or an fsspec URL.
            state: As for `save`. Its objects are filled, and its plain values are replaced.
            strict: Whether the checkpoint must have every key of the state, and exactly the keys of each model.
            weights_only: Pass false to load a trusted file that holds objects of other classes.

        Returns:
            The entries that the state has no key for.
        """
        _check_state({} if state is None else state, "load")
        checkpoint = self._read(path, weights_only)
        take_rank_values(checkpoint, state or (), self._strategy, os.fspath(path))
        self._stepped.clear()
        if state is None:
            return read_whole(checkpoint)  # type: ignore[no-any-return]
        return restore(state, checkpoint, self._strategy, strict, os.fspath(path))

    def load_raw(
        self, path: Path, obj: nn.Module | Optimizer, strict: bool = True, *, weights_only: bool | None = None
    ) -> None:
        """Load a file that is just one state dict, as from `torch.save(model.state_dict(), path)`."""
        load_into(obj, self._read(path, weights_only), self._strategy, strict)

    def _read(self, path: Path, weights_only: bool | None) -> dict[str, Any]:
        if self._is_launched and self._strategy.plan.is_sharded:
            self._need_all_ranks("load")
        return self._strategy.load_checkpoint(path, weights_only)

    # Callbacks and loggers

    def call(self, hook_name: str, *args: Any, **kwargs: Any) -> None:
        """Call this method of each callback that has it, with those of `kwargs` that it takes."""
        for callback in self._callbacks:
            if callable(hook := getattr(callback, hook_name, None)):
                hook(*args, **(_taken_by(hook, kwargs) if kwargs else kwargs))
            elif hook is not None:
                rank_zero_warn(f"{type(callback).__name__}.{hook_name} is not a method, so it is not called.")

    @property
    def loggers(self) -> list[Any]:
        """All loggers."""
        return self._loggers

    @property
    def logger(self) -> Any:
        """The first logger."""
        if not self._loggers:
            raise IndexError("This Fabric has no logger. Pass one, as in Fabric(loggers=CSVLogger('logs')).")
        return self._loggers[0]

    def log(self, name: str, value: Any, step: int | None = None) -> None:
        """Give all loggers a number or a one-element tensor. Rank zero's value is the one that is written."""
        self.log_dict({name: value}, step)

    def log_dict(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """`log` several values as one row."""
        for logger in self._loggers:
            row = {name: map_nested(each, Tensor, functools.partial(number, name)) for name, each in metrics.items()}
            logger.log_metrics(metrics=row, step=step)


def _is_lightning_module(module: nn.Module) -> bool:
    return hasattr(type(module), "_fabric_optimizers")


def _listed(given: Any) -> list[Any]:
    if isinstance(given, list | tuple):
        return list(given)
    if given is None or given is False:
        return []
    return [given]


def _check_new_optimizers(optimizers: tuple[Any, ...]) -> None:
    for each in optimizers:
        if isinstance(each, FabricOptimizer):
            raise MisconfigurationException("This optimizer has been set up already. Pass each only once.")
        if not hasattr(each, "param_groups"):
            raise TypeError(
                f"A {type(each).__name__} was given where an optimizer belongs. Set up each model with a call of its "
                "own, loaders with setup_dataloaders, and pass a scheduler as scheduler=."
            )


def _check_state(state: Any, method: str) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"fabric.{method} got a {type(state).__name__} as its state. Pass the path first, and then a dict such as "
            "{'model': model}."
        )


def _taken_by(hook: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(hook).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in kwargs.items() if takes_all or name in parameters}
