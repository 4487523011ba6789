"""`LightningModule`: a model together with how it is trained."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer

from ..errors import MisconfigurationException
from ..integrations.compiler import is_jit_trace_under_way
from ..integrations.modules import ConversionAwareModule, submodule_dict
from ..utils.messages import rank_zero_warn, unknown_choice
from ..utils.modes import restoring_modes
from ..utils.placeholder import is_on_this_rank
from ..utils.storage import Path, atomic_write
from .hparams import HyperparametersMixin
from .loading import classmethod_only, load_module
from .module_hooks import CheckpointHooks, DataHooks, ModelHooks
from .optimizers import JointOptimizer, LightningOptimizer, check_clipping

if TYPE_CHECKING:
    from ..loggers.logger import Logger
    from .callbacks.callback import Callback
    from .trainer import Trainer

Self = TypeVar("Self", bound="LightningModule")

_OF_FABRIC = ("_fabric", "_fabric_optimizers")


class LightningModule(HyperparametersMixin, ModelHooks, DataHooks, CheckpointHooks, ConversionAwareModule):
    """An `nn.Module` with `training_step` and `configure_optimizers`, which a `Trainer` can train."""

    __jit_unused_properties__: Sequence[str] = [
        *HyperparametersMixin.__jit_unused_properties__,
        *("trainer", "current_epoch", "global_step", "global_rank", "local_rank", "logger", "loggers"),
        *("device", "dtype", "on_gpu", "device_mesh", "fabric", "_loads_strictly"),
    ]

    # TorchScript cannot read the annotations of these.
    __jit_ignored_attributes__ = (
        "_trainer",
        "_fabric",
        "_fabric_optimizers",
        "_held_logs",
        "_hparams",
        "_hparams_initial",
        "_hparams_name",
        "example_input_array",
        "strict_loading",
    )

    CHECKPOINT_HYPER_PARAMS_KEY = "hyper_parameters"
    CHECKPOINT_HYPER_PARAMS_NAME = "hparams_name"
    CHECKPOINT_HYPER_PARAMS_TYPE = "hparams_type"

    automatic_optimization = True
    """Set it to false to call `manual_backward` and step the optimizers yourself."""

    strict_loading: bool | None = True
    """Set it to false if a checkpoint need not have exactly this module's keys."""

    save_trained_only = False
    """Set it to true to leave frozen weights out of checkpoints. They then load only on the same frozen weights."""

    example_input_array: Any = None
    """An input of `forward`, for the model summary, loggers' graphs and export."""

    _trainer: Any = None
    _fabric: Any = None
    _fabric_optimizers: Any = ()
    _held_logs: Any = None
    """During a compiled step, the list that collects the calls of `log`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._device = torch.get_default_device()
        self._dtype = torch.get_default_dtype()
        self._requires_grad_before_toggle: dict[Tensor, bool] = {}

    # What users define

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Take `(batch, batch_idx)` and return the loss, a dict with `"loss"`, or `None` to skip the batch.

        With `"loss_weight": n` in the dict, the update is the weighted mean over all micro-batches and ranks.
        """

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Take `(batch, batch_idx)`, and `dataloader_idx` if there are several loaders, and log metrics."""

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """Take `(batch, batch_idx)`, and `dataloader_idx` if there are several loaders, and log metrics."""

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        """Take `(batch, batch_idx)` and return its predictions. The default calls the module on the batch."""
        return self(args[0] if args else kwargs["batch"])

    def configure_optimizers(self) -> Any:
        """Return the optimizers and schedulers.

        The forms are: an optimizer; a list of them; two lists (optimizers, schedulers); a dict with `"optimizer"`
        and `"lr_scheduler"`; a list of such dicts; or `None`. A scheduler may itself be a dict with `"scheduler"`,
        `"interval"`, `"frequency"`, `"monitor"`, `"strict"` and `"name"`.
        """

    def configure_callbacks(self) -> Sequence[Callback] | Callback:
        """Return callbacks that this module always needs. They replace the Trainer's of the same class."""
        return []

    # Where the module stands

    @property
    def trainer(self) -> Trainer:
        """The Trainer that runs this module, or last did."""
        if self._trainer is None and "_may_lack_trainer" not in vars(self):
            raise RuntimeError(
                f"This {type(self).__name__} has no Trainer yet. Pass it to fit, validate, test or predict."
            )
        return cast("Trainer", self._trainer)

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        for module in self.modules():
            if isinstance(module, LightningModule):
                vars(module)["_trainer"] = trainer
                if trainer is not None:
                    vars(module).pop("_fabric", None)

    @property
    def fabric(self) -> Any:
        """The Fabric that has set this module up, if one has."""
        return submodule_dict(self).get("fabric", vars(self).get("fabric", self._fabric))

    @fabric.setter
    def fabric(self, fabric: Any) -> None:
        if not hasattr(fabric, "setup_module"):  # a subclass's own attribute of this name
            vars(self)["fabric"] = fabric
            return
        vars(self).pop("fabric", None)
        for module in self.modules():
            if isinstance(module, LightningModule):
                vars(module).update(_fabric=fabric, _trainer=None)

    def __dir__(self) -> list[str]:
        # `torch.jit.trace` reads every listed attribute, and this one would raise.
        hides = self._trainer is None and is_jit_trace_under_way()
        names: list[str] = super().__dir__()  # type: ignore[no-untyped-call]
        return [name for name in names if not (hides and name == "trainer")]

    @contextmanager
    def _open_to_jit(self) -> Iterator[None]:
        """TorchScript reads every attribute, and `trainer` raises while there is none."""
        alone = [each for each in self.modules() if isinstance(each, LightningModule) and each._trainer is None]
        for module in alone:
            vars(module)["_may_lack_trainer"] = True
        try:
            yield
        finally:
            for module in alone:
                del vars(module)["_may_lack_trainer"]

    @property
    def _loads_strictly(self) -> bool:
        return self.strict_loading is None or bool(self.strict_loading)

    def _ask_trainer(self, name: str, default: Any) -> Any:
        if self._trainer is None:
            return getattr(self._fabric, name, default)
        return getattr(self._trainer, name)

    @property
    def current_epoch(self) -> int:
        """The index of the epoch that is running."""
        return int(self._ask_trainer("current_epoch", 0))

    @property
    def global_step(self) -> int:
        """The number of optimizer steps so far."""
        return int(self._ask_trainer("global_step", 0))

    @property
    def global_rank(self) -> int:
        """This process's index among all processes."""
        return int(self._ask_trainer("global_rank", 0))

    @property
    def local_rank(self) -> int:
        """This process's index on its node."""
        return int(self._ask_trainer("local_rank", 0))

    @property
    def loggers(self) -> list[Logger]:
        """The Trainer's loggers."""
        return list(self._ask_trainer("loggers", []))

    @property
    def logger(self) -> Any:
        """The Trainer's first logger, if it has one."""
        if self._fabric:
            return next(iter(self.loggers), None)
        return self._ask_trainer("logger", None)

    @property
    def device_mesh(self) -> Any:
        """The strategy's device mesh, if it has one."""
        return getattr(self._ask_trainer("strategy", None), "device_mesh", None)

    @property
    def device(self) -> torch.device:
        """The device that the module was built on, or last moved to."""
        if self._device.type == "meta":  # weights get their memory from there without a move
            return next((parameter.device for parameter in self.parameters()), torch.device("cpu"))
        return self._device

    @property
    def dtype(self) -> torch.dtype:
        """The floating-point type that the module was last cast to."""
        return self._dtype

    @property
    def on_gpu(self) -> bool:
        """Whether the module is on a CUDA device."""
        return self.device.type == "cuda"

    def _before_conversion(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Learn the new device and dtype from what becomes of an empty tensor."""
        is_meta = self.device.type == "meta"
        probe_device = "cpu" if is_meta else self.device  # nothing can be moved off the meta device
        probe = convert(torch.empty(0, device=probe_device, dtype=self._dtype))
        if not (is_meta and probe.is_cpu):
            self._device = probe.device
        self._dtype = probe.dtype

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name not in _OF_FABRIC} | {"_trainer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if self._device.type == "cuda":  # loading may have mapped the weights to another device
            self._device = next((parameter.device for parameter in self.parameters()), self._device)

    # Logging

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str | Callable[..., Any] = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """Record a number, a one-element tensor or a torchmetrics `Metric`.

        Args:
            name: The metric's name. With both `on_step` and `on_epoch`, loggers see `name_step` and `name_epoch`.
            value: The value.
            prog_bar: Whether the progress bar shows it.
            logger: Whether loggers get it. The default is yes.
            on_step: Whether each value is reported. The default is yes in training steps and no elsewhere.
            on_epoch: Whether the epoch's values are reduced to one. The default is the opposite of `on_step`'s.
            reduce_fx: `"mean"` (weighted by batch size), `"sum"`, `"max"` or `"min"`.
            enable_graph: Whether the value keeps its autograd graph.
            sync_dist: Whether a step's value is reduced over ranks. An epoch's always is.
            sync_dist_group: The process group to reduce over, if not all ranks.
            add_dataloader_idx: Whether, with several loaders, the name gets `/dataloader_idx_N`.
            batch_size: The value's weight in a mean. The default is the length of the batch's first tensor.
            metric_attribute: The name under which this module holds the `Metric`. By default it is looked up.
            rank_zero_only: Whether the value stays unreduced over ranks.
        """
        if not is_on_this_rank(value) and self._trainer is not None:
            pipeline = self._trainer.strategy.placed.pipeline
            if pipeline is not None and pipeline.will_leave_step:  # the last stage has the value, and logs it for all
                return
        arguments = (
            prog_bar,
            logger,
            on_step,
            on_epoch,
            reduce_fx,
            enable_graph,
            sync_dist,
            sync_dist_group,
            add_dataloader_idx,
            metric_attribute,
            rank_zero_only,
        )
        if self._held_logs is not None:
            value = value.detach().clone() if isinstance(value, Tensor) and not enable_graph else value
            self._held_logs.append((name, value, batch_size, arguments))
        elif self._fabric is not None:
            if logger is not False:
                self._fabric.log(name, value)
        elif self._trainer is None:
            rank_zero_warn(f"self.log({name!r}) records nothing, because no Trainer is running this module.")
        else:
            self._trainer._current_run.metrics.log(name, value, batch_size, arguments)

    def log_dict(
        self,
        dictionary: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str | Callable[..., Any] = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """`log` each item of a dict, or each metric of a torchmetrics `MetricCollection`."""
        # A collection would otherwise hand out metrics that have stopped sharing their state.
        if hasattr(dictionary, "compute_groups"):
            items = dictionary.items(copy_state=False)
        else:
            items = dictionary.items()
        if self._fabric is not None and logger is not False:
            self._fabric.log_dict(dict(items))  # as one row
            return
        for name, value in items:
            self.log(
                name,
                value,
                prog_bar=prog_bar,
                logger=logger,
                on_step=on_step,
                on_epoch=on_epoch,
                reduce_fx=reduce_fx,
                enable_graph=enable_graph,
                sync_dist=sync_dist,
                sync_dist_group=sync_dist_group,
                add_dataloader_idx=add_dataloader_idx,
                batch_size=batch_size,
                rank_zero_only=rank_zero_only,
            )

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print from rank zero only, without breaking the progress bar."""
        if self.global_rank == 0:
            bar = self._ask_trainer("progress_bar_callback", None)
            (bar.print if bar is not None and bar.is_enabled else print)(*args, **kwargs)

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Gather the tensors and numbers in `data` from all ranks, along a new first dimension.

        Where ranks have different numbers of rows, the result has the shape `(1, all rows, ...)`. With one
        process, no dimension is added.
        """
        data = apply_to_collection(data, (numbers.Number, np.ndarray), torch.tensor, device=self.device)
        return (self._fabric or self.trainer).strategy.all_gather(data, group=group, sync_grads=sync_grads)

    # The parts of an optimizer step

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Run the backward pass on the scaled loss."""
        loss.backward(*args, **kwargs)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        """Clear the gradients."""
        optimizer.zero_grad()

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Callable[[], Any] | None = None
    ) -> None:
        """Update the weights. An override has to run `optimizer_closure`, which does forward and backward."""
        optimizer.step(closure=optimizer_closure)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        """Step a scheduler. `metric` is the monitored value for a plateau scheduler, and otherwise `None`."""
        scheduler.step(*(() if metric is None else (metric,)))

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip the gradients, given the Trainer's flags."""
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def clip_gradients(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip in the way that the precision and strategy need. The defaults are the Trainer's flags."""
        check_clipping(gradient_clip_val, gradient_clip_algorithm)
        if self._fabric is not None:
            if gradient_clip_val:
                how = "clip_val" if gradient_clip_algorithm == "value" else "max_norm"
                self._fabric.clip_gradients(self, optimizer, **{how: gradient_clip_val})
            return
        trainer = self.trainer
        settings: list[Any] = []
        for flag, given in (
            ("gradient_clip_val", gradient_clip_val),
            ("gradient_clip_algorithm", gradient_clip_algorithm),
        ):
            fixed = getattr(trainer, flag)
            if given is not None and fixed is not None and given != fixed:
                raise MisconfigurationException(
                    f"clip_gradients got {flag}={given!r}, but the Trainer has {flag}={fixed!r}. Set it in one place."
                )
            settings.append(fixed if given is None else given)
        if settings[0]:
            optimizer = optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
            stepped = getattr(getattr(trainer.fit_loop, "step", None), "optimizer", None)  # it may stand for several
            trainer.precision_plugin.unscale_gradients(stepped if isinstance(stepped, JointOptimizer) else optimizer)
            trainer.strategy.clip_gradients(optimizer, settings[0], settings[1] or "norm")

    # Manual optimization

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """The optimizer, or a list of several. With `use_pl_optimizer`, their `step` follows the precision."""
        if self._fabric is not None:
            found = [each if use_pl_optimizer else each.optimizer for each in self._fabric_optimizers]
        else:
            if use_pl_optimizer:
                found = self.trainer.fit_loop.wrapped_optimizers
            else:
                found = self.trainer.optimizers
        return found[0] if len(found) == 1 else found

    def lr_schedulers(self) -> Any:
        """The scheduler, a list if there are several, or `None`."""
        found = [config.scheduler for config in self.trainer.lr_scheduler_configs]
        return found[0] if len(found) == 1 else found or None

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Use this in place of `loss.backward()`, so that the loss is scaled and gradients are synced."""
        if self._fabric is not None:
            self._fabric.backward(loss, *args, **kwargs)
            return
        if self.automatic_optimization:
            raise MisconfigurationException(
                "manual_backward needs `self.automatic_optimization = False` in __init__. Set that, or return the loss."
            )
        loop = self.trainer.fit_loop
        if loop.loss_factor != 1:
            loss = loss * loop.loss_factor
        loop.step.backward(loss, *args, **kwargs)

    def toggle_optimizer(self, optimizer: Optimizer) -> None:
        """Freeze the parameters that only other optimizers update, until `untoggle_optimizer`."""
        self.untoggle_optimizer(optimizer)
        parameters_of = (self._fabric or self.trainer).strategy.precision_plugin.main_params
        optimizers = self._fabric_optimizers if self._fabric else self.trainer.optimizers
        own = set(parameters_of(optimizer))
        others = {p for other in optimizers for p in parameters_of(other) if p not in own}
        self._requires_grad_before_toggle = {parameter: parameter.requires_grad for parameter in others}
        for parameter in others:
            parameter.requires_grad = False

    def untoggle_optimizer(self, optimizer: Optimizer) -> None:
        """Undo `toggle_optimizer`."""
        while self._requires_grad_before_toggle:
            parameter, required = self._requires_grad_before_toggle.popitem()
            parameter.requires_grad = required

    @contextmanager
    def toggled_optimizer(self, optimizer: Optimizer) -> Iterator[None]:
        """`toggle_optimizer` for the length of a block."""
        self.toggle_optimizer(optimizer)
        try:
            yield
        finally:
            self.untoggle_optimizer(optimizer)

    # Outside a run

    def freeze(self: Self) -> Self:
        """Stop gradients for all parameters, and switch to evaluation mode."""
        self.requires_grad_(False).eval()
        return self

    def unfreeze(self: Self) -> Self:
        """Ask for gradients of all parameters, and switch to training mode."""
        self.requires_grad_(True).train()
        return self

    @classmethod_only
    def load_from_checkpoint(
        cls: type[Self],
        checkpoint_path: Path | IO[bytes],
        map_location: Any = None,
        hparams_file: Path | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Build the module from a checkpoint's hyperparameters, and load its weights.

        Args:
            checkpoint_path: A path, an fsspec URL or an open file.
            map_location: As for `torch.load`. By default, the device it was saved from if there is one, else the CPU.
            hparams_file: A YAML or CSV file of hyperparameters to use in place of the checkpoint's.
            strict: Whether the keys must match exactly. The default is `strict_loading`.
            weights_only: Pass false to load a trusted file that holds objects of other classes.
            kwargs: Arguments of `__init__`, which win over the saved ones.
        """
        return load_module(cls, checkpoint_path, map_location, hparams_file, strict, weights_only, kwargs)

    def _example_inputs(self, given: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments of `forward` that an example stands for, on the module's device."""
        example = self.example_input_array if given is None else given
        if example is None:
            raise MisconfigurationException("An example input is needed. Pass one, or set self.example_input_array.")
        if self._trainer is not None:
            example = self._trainer.precision_plugin.convert_input(example)
        example = self.transfer_batch_to_device(self.on_before_batch_transfer(example, 0), self.device, 0)
        example = self.on_after_batch_transfer(example, 0)
        if isinstance(example, Mapping):
            return (), dict(example)
        return (tuple(example) if isinstance(example, list | tuple) else (example,)), {}

    def to_torchscript(
        self, file_path: Path | None = None, method: str = "script", example_inputs: Any = None, **kwargs: Any
    ) -> Any:
        """Return the module in evaluation mode as TorchScript, by `"script"` or `"trace"`, and save it if asked."""
        if method not in ("script", "trace"):
            raise unknown_choice("method", method, ("script", "trace"))
        if not hasattr(torch.jit, method):
            raise MisconfigurationException(f"torch {torch.__version__} has no TorchScript. Use torch.export.export.")
        with restoring_modes(self), torch.no_grad(), self._open_to_jit():
            self.eval()
            if method == "script":
                scripted = torch.jit.script(self, **kwargs)
            else:
                args, keywords = self._example_inputs(example_inputs)
                scripted = torch.jit.trace(self, args or None, example_kwarg_inputs=keywords or None, **kwargs)
        if file_path is not None:
            with atomic_write(file_path) as file:
                torch.jit.save(scripted, file)
        return scripted

    def to_onnx(self, file_path: Any = None, input_sample: Any = None, **kwargs: Any) -> Any:
        """Export the module with `torch.onnx.export`, which gets `kwargs`."""
        args, keywords = self._example_inputs(input_sample)
        target = os.fspath(file_path) if isinstance(file_path, os.PathLike) else file_path
        return torch.onnx.export(self, args, target, kwargs=keywords or None, **kwargs)
