"""Small public functions of Lightning's that libraries import, and that Fulmen's own code has no use for."""

import csv
import inspect
import io
import statistics
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from types import FrameType
from typing import Any

import torch
from lightning_utilities.core.enums import StrEnum
from torch import Tensor, nn

from ..data.source import length_of
from ..errors import MisconfigurationException
from ..strategies import Strategy
from ..trainer.hparams import HyperparametersMixin
from ..trainer.loading import read_hparams_file
from ..trainer.profilers.summary import UNKNOWN_SIZE, shape_of
from ..utils import storage
from ..utils.helpers import is_picklable
from ..utils.messages import rank_zero_warn
from .extras import get_init_args


class Interval(StrEnum):
    """The values of `Timer`'s `interval`."""

    step = "step"
    epoch = "epoch"


def do_nothing_closure() -> None:
    """A closure for an optimizer's step that computes no loss."""


def check_finite_loss(loss: Tensor | None) -> None:
    """Raise `ValueError` for a loss that is NaN or infinite."""
    if loss is not None and not loss.isfinite().all():
        raise ValueError(f"The loss is not finite: {loss}.")


def has_len_all_ranks(
    dataloader: object, strategy: Strategy, allow_zero_length_dataloader_with_multiple_devices: bool = False
) -> bool:
    """Whether the loader has a length on every rank. All ranks have to call this."""
    lengths = strategy.ranks.all_gather_object(length_of(dataloader))
    if None in lengths:
        return False
    if any(lengths) and not all(lengths) and not allow_zero_length_dataloader_with_multiple_devices:
        raise MisconfigurationException(
            f"The ranks' loaders have {lengths} batches. Give each rank some, or pass "
            "allow_zero_length_dataloader_with_multiple_devices=True."
        )
    return True


def is_param_in_hook_signature(
    hook_fx: Callable[..., Any], param: str, explicit: bool = False, min_args: int | None = None
) -> bool:
    """Whether a method names `param`, has `*args` unless `explicit`, or has at least `min_args` arguments."""
    spec = inspect.getfullargspec(inspect.unwrap(hook_fx))
    names = spec.args[1:]
    if param in names:
        return True
    if spec.varargs is not None and not explicit:
        return True
    return min_args is not None and len(names) >= min_args


def merge_dicts(
    dicts: Sequence[Mapping[Any, Any]],
    agg_key_funcs: Mapping[Any, Any] | None = None,
    default_func: Callable[[Sequence[float]], float] = statistics.mean,
) -> dict[Any, Any]:
    """One dict with each key's values reduced, by its function in `agg_key_funcs` if it has one. Dicts may nest."""
    by_key: dict[Any, list[Any]] = {}
    for each in dicts:
        for key, value in each.items():
            if value is not None:
                by_key.setdefault(key, []).append(value)
    merged: dict[Any, Any] = {}
    for key, values in by_key.items():
        function = (agg_key_funcs or {}).get(key)
        if isinstance(values[0], Mapping):
            merged[key] = merge_dicts(values, function, default_func)
        else:
            merged[key] = (function or default_func)(values)
    return merged


# Running out of memory


def _says(exception: BaseException, *phrases: str) -> bool:
    return isinstance(exception, RuntimeError) and all(phrase in str(exception) for phrase in phrases)


def is_cuda_out_of_memory(exception: BaseException) -> bool:
    """Whether the exception says that a GPU ran out of memory."""
    return _says(exception, "CUDA", "out of memory")


def is_cudnn_snafu(exception: BaseException) -> bool:
    """Whether the exception is the one that cuDNN raises when it has no memory for a kernel."""
    return _says(exception, "CUDNN_STATUS_NOT_SUPPORTED")


def is_out_of_cpu_memory(exception: BaseException) -> bool:
    """Whether the exception says that the host ran out of memory."""
    return _says(exception, "DefaultCPUAllocator", "can't allocate memory")


# Tied weights


def find_shared_parameters(module: nn.Module) -> list[list[str]]:
    """The names of each parameter that has several."""
    names: dict[Tensor, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return [of_one for of_one in names.values() if len(of_one) > 1]


def set_shared_parameters(module: nn.Module, shared_params: list[list[str]]) -> nn.Module:
    """Tie the parameters of each list of names to its first."""
    for first, *others in shared_params:
        for name in others:
            path, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(path), attribute, module.get_parameter(first))
    return module


# Hyperparameters


def parse_class_init_keys(cls: type) -> tuple[str, str | None, str | None]:
    """What the class's `__init__` calls its `self`, its `*args` and its `**kwargs`."""
    parameters = list(inspect.signature(cls.__init__).parameters.values())  # type: ignore[misc]
    by_kind = {parameter.kind: parameter.name for parameter in parameters}
    return parameters[0].name, by_kind.get(inspect.Parameter.VAR_POSITIONAL), by_kind.get(inspect.Parameter.VAR_KEYWORD)


def collect_init_args(
    frame: FrameType, path_args: list[dict[str, Any]], inside: bool = False, classes: tuple[type, ...] = ()
) -> list[dict[str, Any]]:
    """Add to `path_args` the arguments of the nearest chain of `__init__` calls on one of `classes`, innermost first.

    With `inside`, the chain has to begin at `frame` itself.
    """
    current: FrameType | None = frame
    while current is not None:
        code = current.f_code
        is_init = code.co_name == "__init__" and code.co_argcount > 0
        if is_init and isinstance(current.f_locals.get(code.co_varnames[0]), classes or object):
            path_args.append(get_init_args(current))
            inside = True
        elif inside:
            break
        current = current.f_back
    return path_args


def save_hyperparameters(
    obj: HyperparametersMixin,
    *args: Any,
    ignore: Sequence[str] | str | None = None,
    frame: FrameType | None = None,
    given_hparams: dict[str, Any] | None = None,
) -> None:
    """As the method of this name. `given_hparams` stands for the arguments of `__init__`."""
    if given_hparams is not None and all(isinstance(name, str) for name in args):
        args = ({name: given_hparams[name] for name in args or given_hparams},)
    HyperparametersMixin.save_hyperparameters(
        obj, *args, ignore=ignore, frame=frame or sys._getframe(1), logger=obj._log_hyperparams
    )


def clean_namespace(hparams: MutableMapping[str, Any]) -> None:
    """Remove the hyperparameters that cannot be pickled."""
    for name in [name for name, value in hparams.items() if not is_picklable(value)]:
        rank_zero_warn(f"The hyperparameter {name!r} cannot be pickled, so it is removed.")
        del hparams[name]


def update_hparams(hparams: dict[str, Any], updates: dict[str, Any]) -> None:
    """Update `hparams` in place, and the dicts inside it key by key."""
    for name, value in updates.items():
        if isinstance(value, dict) and isinstance(hparams.get(name), dict):
            update_hparams(hparams[name], value)
        else:
            hparams[name] = value


def load_hparams_from_tags_csv(tags_csv: storage.Path) -> dict[str, Any]:
    """The hyperparameters in a CSV file of names and values."""
    return read_hparams_file(tags_csv)


def save_hparams_to_tags_csv(tags_csv: storage.Path, hparams: dict[str, Any] | Namespace) -> None:
    """Write hyperparameters as a CSV file of names and values."""
    text = io.StringIO()
    rows = vars(hparams) if isinstance(hparams, Namespace) else hparams
    csv.writer(text).writerows([("key", "value"), *rows.items()])
    storage.get_filesystem(tags_csv).pipe_file(str(tags_csv), text.getvalue().encode())


# The summary


class LayerSummary:
    """One layer's type, size and mode, and its shapes once it has run."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.in_size: Any = UNKNOWN_SIZE
        self.out_size: Any = UNKNOWN_SIZE
        self._hook = None
        if not isinstance(module, torch.jit.ScriptModule):  # those take no hooks
            self._hook = module.register_forward_hook(self._note_shapes, with_kwargs=True)

    def _note_shapes(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        inputs = (*args, *kwargs.values())
        self.in_size = shape_of(inputs[0] if len(inputs) == 1 else inputs)
        self.out_size = shape_of(output)
        self.detach_hook()

    def detach_hook(self) -> None:
        """Stop waiting for the layer to run."""
        if self._hook is not None:
            self._hook.remove()

    @property
    def layer_type(self) -> str:
        """The name of its class."""
        return type(self._module).__name__

    @property
    def num_parameters(self) -> int:
        """How many numbers its parameters hold."""
        return sum(each.numel() for each in self._module.parameters() if not nn.parameter.is_lazy(each))

    @property
    def training(self) -> bool:
        """Whether it is in training mode."""
        return self._module.training

    @property
    def requires_grad(self) -> bool:
        """Whether any of its parameters is trained."""
        return any(each.requires_grad for each in self._module.parameters())


def get_formatted_model_size(total_model_size: float) -> str:
    """Megabytes, as the summary prints them."""
    return f"{total_model_size:,.3f}"
