"""Running a program without its arithmetic.

Large tensors are fake: ordinary CPU tensors whose pages are never touched, so that they take no memory. An operation
on one is skipped, and torch's meta kernel tells what it would return. Small tensors are computed as usual. So unlike
with fake tensors, DDP, `.item()`, masks, counters and the messages between ranks all work unchanged.
"""

import tempfile
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ..integrations.dispatch import WrapperTensor
from ..utils.placeholder import Placeholder
from .memory_tracker import MemoryTracker
from .traffic import NAMESPACES, Sent, named_arguments, sent_by

SMALL = 1 << 16
"""The bytes up to which the result of a skipped operation is filled with zeros, as the program may read it."""

_LARGEST_FLOATS, _LARGEST_INTEGERS = 1 << 18, 1 << 25  # that are computed, where all inputs have values
_FAKE = "_is_fake"
_MADE_UP = "_is_made_up"
_aten = torch.ops.aten
_UNFILLED = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty)
_MEANS_OVER_TOKENS = (_aten.nll_loss_forward, _aten.nll_loss2d_forward)  # a pipeline skips a micro-batch that has none
_CHOICES = (_aten.topk.default, _aten.argmax.default, _aten.max.dim)  # with which a router picks experts
_OVERFLOW_CHECK = _aten._amp_foreach_non_finite_check_and_unscale_  # made-up gradients must not cost a step


class _New(NamedTuple):
    """A tensor that an operation allocates."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int

    @property
    def is_large(self) -> bool:
        return self.nbytes > (_LARGEST_FLOATS if self.dtype.is_floating_point else _LARGEST_INTEGERS)

    def allocate(self) -> Tensor:
        try:
            return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")
        except RuntimeError:  # the system promises no more than it has, but a sparse file may be of any size
            with tempfile.NamedTemporaryFile() as file:
                storage: Any = UntypedStorage.from_file(file.name, True, self.nbytes)
            return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, 0, self.shape, self.strides)


class _Given(NamedTuple):
    """A result that is one of the operation's inputs."""

    position: int


_VIEW = object()
_UNKNOWN = object()


def is_fake(tensor: Tensor) -> bool:
    """Whether the tensor's memory must be neither read nor written."""
    return _FAKE in vars(tensor.untyped_storage())


def leave_unknown(tensor: Tensor) -> None:
    """For a tensor whose values nothing has computed."""
    marks = vars(storage := tensor.untyped_storage())
    marks[_MADE_UP] = True
    if storage.nbytes() > SMALL:
        marks[_FAKE] = True
    elif _FAKE not in marks:
        tensor.zero_()


class FakeTensors(TorchDispatchMode):
    """Inside it, operations on large tensors only allocate their results.

    Args:
        collective: Stands in for the operations of process groups.

    Attributes:
        tracker: Once it is set, it is told of each allocation.
        guessed: The operations whose results have shapes that depend on values which were not computed.
        before_backward: Called as each backward pass begins.
        sent: What this rank has sent so far.
    """

    supports_higher_order_operators = True

    def __init__(self, collective: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tracker: MemoryTracker | None = None
        self.guessed: set[str] = set()
        self.sent: Sent = Counter()
        self.before_backward: Callable[[], None] = lambda: None
        self._collective = collective
        self._last_backward = -1
        self._plans: dict[Any, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (backward := torch._C._current_graph_task_id()) > self._last_backward:
            self._last_backward = backward
            self.before_backward()  # no hook would tell of a pipeline's stage that has no loss
        is_wrapped = any(issubclass(kind, Placeholder | WrapperTensor) for kind in types)
        if is_wrapped or any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented  # a DTensor comes back as operations on its part
        if (types and torch._guards.detect_fake_mode((args, kwargs))) or not hasattr(func, "_schema"):
            return func(*args, **kwargs)
        if func.is_view or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return func(*args, **kwargs)
        if func is _aten._local_scalar_dense.default and not isinstance(args[0], Tensor):
            return args[0]  # a Python number that autograd has saved, and that a mode is given as such
        if func.namespace in NAMESPACES:
            self.sent += sent_by(func, args, kwargs)
        if func.namespace == "c10d":
            return self._collective(func, args, kwargs)
        inputs: list[Tensor] = []
        key = (func, _described(args, inputs), _described(tuple(kwargs.items()), inputs))
        if not all(map(_is_dense, inputs)) or str(kwargs.get("device")) == "meta" or "wait_tensor" in func.__name__:
            return func(*args, **kwargs)
        result = self._run(func, args, kwargs, inputs, key)
        if self.tracker is not None:
            given = {id(each.untyped_storage()) for each in inputs}
            for storage in (each.untyped_storage() for each in tree_leaves(result) if _is_dense(each)):
                (self.tracker.update if id(storage) in given else self.tracker.enter)(storage)
        return result

    def _run(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor], key: Any) -> Any:
        if torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if func.overloadpacket is _OVERFLOW_CHECK:
            return None
        if key not in self._plans:
            is_grouped = func.overloadpacket.__name__ == "_grouped_mm"
            self._plans[key] = _plan_of_grouped_mm(func, args, kwargs) if is_grouped else _plan(func, args, kwargs)
        plan = self._plans[key]
        lacks_values = any(map(is_fake, inputs))
        is_made_up = any(_MADE_UP in vars(each.untyped_storage()) for each in inputs)
        if plan is _VIEW:
            return func(*args, **kwargs)
        if is_made_up and plan is not _UNKNOWN and func in _CHOICES:
            return _spread_evenly(func, args, kwargs, _carried_out(plan, inputs))
        if plan is _UNKNOWN:
            if is_made_up and torch.Tag.dynamic_output_shape in func.tags:
                self.guessed.add(func.overloadpacket.__name__)
            if not (lacks_values and func._schema.is_mutable):
                args, kwargs = tree_map_only(Tensor, _readable, (args, kwargs))
                return _marked(func(*args, **kwargs), is_made_up)
            plan = _Given(0) if func._schema.returns else None
        if not lacks_values and not any(type(each) is _New and each.is_large for each in _leaves(plan)):
            return _marked(func(*args, **kwargs), is_made_up and func.overloadpacket not in _UNFILLED)
        for written in _written(func, args, kwargs):
            leave_unknown(written)
        result = _carried_out(plan, inputs)
        if func.overloadpacket in _MEANS_OVER_TOKENS:
            result[1].fill_(args[1].numel())
        return result


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided and not value.is_nested


def _described(value: Any, tensors: list[Tensor]) -> Any:
    """All that a meta kernel's answer can depend on. It collects the tensors on the way."""
    if isinstance(value, Tensor):
        tensors.append(value)
        if _is_dense(value):
            return (value.shape, value.stride(), value.dtype)
        return None
    if isinstance(value, list | tuple):
        return tuple(_described(each, tensors) for each in value)
    if isinstance(value, int | float | str | torch.dtype | torch.memory_format):
        return (type(value), value)
    return None


def _plan(func: Any, args: Any, kwargs: Any) -> Any:
    """The operation's result, with a `_New` or a `_Given` for each tensor."""
    if not func._schema.returns:
        return None
    metas: list[Tensor] = []

    def on_meta(value: Any) -> Any:
        if isinstance(value, Tensor):
            metas.append(torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta"))
            return metas[-1]
        if isinstance(value, torch.device):
            return torch.device("meta")
        return value

    args, kwargs = tree_map(on_meta, (args, kwargs))
    if any(each.name == "device" and each.kwarg_only for each in func._schema.arguments):
        kwargs["device"] = torch.device("meta")
    shapes = [each.shape for each in metas]
    try:
        result = func(*args, **kwargs)
    except Exception:  # it needs values, or is wrong. The real kernel tells which.
        return _UNKNOWN
    if shapes != [each.shape for each in metas]:
        return _UNKNOWN
    positions = {id(each): position for position, each in enumerate(metas)}
    memory = {id(each.untyped_storage()) for each in metas}
    new = [each for each in tree_leaves(result) if isinstance(each, Tensor) and id(each) not in positions]
    if any(id(each.untyped_storage()) in memory for each in new):
        return _VIEW
    if any(each.layout != torch.strided for each in new):
        return _UNKNOWN

    def planned(tensor: Tensor) -> Any:
        if id(tensor) in positions:
            return _Given(positions[id(tensor)])
        return _New(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes())

    return tree_map_only(Tensor, planned, result)


def _plan_of_grouped_mm(func: Any, args: Any, kwargs: Any) -> _New:
    """Its meta kernel takes only bfloat16. A side with two dimensions is divided between the groups by `offs`."""
    given = named_arguments(func, args, kwargs)
    left, right = args[:2]
    shape = (left.size(-2), right.size(-1))
    if left.ndim == right.ndim:
        shape = (len(left) if left.ndim == 3 else len(given["offs"]), *shape)  # type: ignore[assignment]
    like = torch.empty(shape, dtype=given.get("out_dtype") or left.dtype, device="meta")
    return _New(shape, like.stride(), like.dtype, like.nbytes)


def _spread_evenly(func: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """Real indices for scores that are made up: the rows take the choices in turn."""
    scores = args[0]
    dimension = named_arguments(func, args, kwargs)["dim"]
    shape = (result if isinstance(result, Tensor) else result[1]).shape
    if dimension is None or not scores.ndim or dimension % scores.ndim != scores.ndim - 1:
        return result
    indices = torch.arange(shape.numel(), device="cpu").remainder_(scores.size(-1)).view(shape)
    return indices if isinstance(result, Tensor) else (result[0], indices)


def _leaves(plan: Any) -> list[Any]:
    if type(plan) in (list, tuple):
        return [leaf for each in plan for leaf in _leaves(each)]
    return [plan]


def _carried_out(plan: Any, inputs: list[Tensor]) -> Any:
    if type(plan) is _New:
        leave_unknown(tensor := plan.allocate())
        return tensor
    if type(plan) is _Given:
        return inputs[plan.position]
    if type(plan) in (list, tuple):
        return type(plan)(_carried_out(each, inputs) for each in plan)
    return plan


def _written(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    given = named_arguments(func, args, kwargs)
    changed = [given.get(each.name) for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]
    return [each for each in tree_leaves(changed) if isinstance(each, Tensor)]


def _readable(tensor: Tensor) -> Tensor:
    if is_fake(tensor):
        return tensor.new_zeros(()).expand(tensor.shape)
    return tensor


def _marked(result: Any, is_made_up: bool) -> Any:
    if is_made_up:
        for each in filter(_is_dense, tree_leaves(result)):
            vars(each.untyped_storage())[_MADE_UP] = True
    return result
