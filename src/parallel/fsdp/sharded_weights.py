"""Sharding a module with `fully_shard`, and making it whole again."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ...distributed.ranks import Ranks
from ...errors import MisconfigurationException
from ...integrations.autograd import in_backward
from ...integrations.bitsandbytes import prepare_for_sharding, quantized_layers
from ...integrations.dtensor import is_sharded
from ...integrations.fsdp.gather_streams import are_neighbours
from ...integrations.fsdp.undo import BeforeSharding
from ...integrations.fsdp.units import can_shard, end_failed_forward, is_unit, own_modules, reshard_unit, settle_root
from ...integrations.modules import buffer_dict, parameter_dict
from ...integrations.pytree import tree_map_only
from ...integrations.tensors import is_view
from ...plugins.precision import cast_floats
from ...utils.shards import broadcast_part, gather_whole
from ...weights.meta_init import Materialiser, children_first, direct_tensors
from ...weights.plan import planned_for
from ..plan import FSDPPlan, ParallelPlan
from ..sparse import sparse_parameters
from ..wrappers import call_or_forward, runs_own_backward
from .units import repeated_blocks, select, shared_between

_ATTRIBUTE = "_sharded_model"


class Entry(nn.Module):
    """FSDP's root unit, so that the user's module keeps its class. Its `forward` calls any function."""

    stands_for_module = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.depth = 0

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        self.depth += 1
        try:
            return call_or_forward(self.module, args, kwargs)
        except Exception:
            if self.depth == 1 and is_unit(self):
                end_failed_forward(self)
            raise
        finally:
            self.depth -= 1

    def gather_for_call(self, *_: Any) -> None:
        """Before a submodule is called from outside a step, as in a hook or after training."""
        if self._is_idle():
            self(lambda: None)
        self.depth += 1

    def free_after_call(self, *_: Any) -> None:
        """After such a call."""
        self.depth -= 1
        self.free_if_idle()

    def free_if_idle(self, *_: Any) -> None:
        """Leave no gathered copy in the place of a parameter, where an optimizer or a callback would find it."""
        if self._is_idle():
            for unit in filter(is_unit, self.modules()):
                reshard_unit(unit)

    def _is_idle(self) -> bool:
        return not self.depth and not in_backward()  # backward may run layers again


class WeightCuts(Protocol):
    """Tensor, pipeline and expert parallelism leave a rank with only a part of the weights, before FSDP shards that."""

    units: set[nn.Module]

    def cut_layer(self, path: str, layer: nn.Module) -> None: ...
    def parameters_outside_fsdp(self) -> list[tuple[nn.Module, str]]: ...
    def attach(self) -> None: ...
    def mark_holders(self) -> None: ...
    def detach(self) -> None: ...


class ShardedWeights:
    """A module's weights while they are sharded or split. It stays with the module for as long as they are.

    Attributes:
        root: What steps are entered through.
        successors: The sharded parameter that took the place of each whole one.
        was_whole: Whether the module came with all its values, and so is given back with them.
        after_run: What is done to a module that stays sharded, until the next run.
    """

    def __init__(self, module: nn.Module, plan: ParallelPlan, ranks: Ranks, mesh: Any, cuts: WeightCuts | None) -> None:
        self.module = module
        self.plan = plan
        self.mesh = mesh
        self.cuts = cuts
        self.successors: dict[Tensor, Tensor] = {}
        self.after_run = ExitStack()
        self._options = plan.fsdp or FSDPPlan()
        self._device = ranks.device
        self._check(module)
        tensors = [*module.parameters(), *module.buffers()]
        self.was_whole = ranks.all(not any(tensor.is_meta or is_sharded(tensor) for tensor in tensors))
        self._materialise = Materialiser.agreed(module, ranks, self._options.initialise, self._options.synchronises)
        self._before = {each: BeforeSharding(each) for each in module.modules()}
        self._buffer_dtypes: list[tuple[dict[str, Any], str, torch.dtype]] = []
        self.root: Any = module if plan.fsdp is None or is_unit(module) else Entry(module)

    def shard(self) -> None:
        """Apply `fully_shard` to the units. Those on the meta device get their values one by one on the way."""
        module = self.module
        slots = [
            slot for owner in module.modules() for slot in direct_tensors(owner) if slot[0] is parameter_dict(owner)
        ]
        self._shard_units()
        for holder, name, old in slots:
            if holder[name] is not old and not old.is_meta and not is_sharded(old):
                self.successors[old] = holder[name]
                old.data = old.new_empty(0)  # others may still refer to it
                old.grad = None
        self._cast_buffers()
        self._cast_layer_inputs()
        self._start()
        vars(module)[_ATTRIBUTE] = self
        if self.cuts is not None:
            self.cuts.attach()

    @staticmethod
    def of(module: nn.Module) -> "ShardedWeights | None":
        """Those that a run has put on the module."""
        return vars(module).get(_ATTRIBUTE)

    @staticmethod
    def _check(module: nn.Module) -> None:
        from torch.distributed.fsdp import FullyShardedDataParallel

        if any(isinstance(each, FullyShardedDataParallel) for each in module.modules()):
            raise MisconfigurationException(
                "The module holds FSDP1's FullyShardedDataParallel wrappers. Remove them, and name their classes in "
                "auto_wrap_policy or call fully_shard on them."
            )
        for name, parameter in module.named_parameters():
            if nn.parameter.is_lazy(parameter):
                raise MisconfigurationException(
                    f"{name} has no shape yet, so it cannot be sharded. Run one batch through the module first."
                )

    def _ignored_slots(self) -> list[tuple[nn.Module, str]]:
        """The owner and name of each parameter that stays whole on every rank."""
        options = self._options
        modules = list(self.module.modules())
        known = {*modules, *self.module.parameters()}
        if not known.issuperset(options.ignored):
            raise MisconfigurationException(
                "ignored_modules and ignored_states must be parts of the module that is trained, but one is not."
            )
        # Batch statistics need their precision, and a layer's parameters the dtype of its statistics.
        whole = [
            *options.ignored,
            *(each for each in modules if self._is_exempt(each)),
            *sparse_parameters(self.module),
        ]
        for _, layer in quantized_layers(self.module):
            if not prepare_for_sharding(layer, self.plan.dtypes.parameters):
                whole.append(layer)
        ignored = {p for item in whole for p in (item.parameters() if isinstance(item, nn.Module) else [item])}
        return [
            (owner, name)
            for owner in modules
            for name, parameter in owner.named_parameters(recurse=False)
            if parameter in ignored or not can_shard(parameter)
        ]

    def _is_exempt(self, module: nn.Module) -> bool:
        dtypes = self.plan.dtypes
        if not (dtypes.parameters or dtypes.buffers):
            return False
        return isinstance(module, dtypes.exempt_classes) or (not dtypes.buffers and _mixes_weights_and_buffers(module))

    def _choose_units(self) -> set[nn.Module]:
        if self.cuts is not None:
            return self.cuts.units
        policy = self._options.units
        existing = set(filter(is_unit, self.module.modules()))
        if policy is None:
            return set() if existing else repeated_blocks(self.module)
        units = select(self.module, policy)
        if policy and isinstance(policy, set | list) and not units:
            raise MisconfigurationException(f"auto_wrap_policy={policy!r} matches no submodule.")
        return units - {inner for outer in existing for inner in outer.modules()}

    def _shard_units(self) -> None:
        module = self.module
        options = self._options
        units = self._choose_units()
        ignored = self._ignored_slots() + ([] if self.cuts is None else self.cuts.parameters_outside_fsdp())
        shared = shared_between(module, units)
        for path, each in children_first(module):
            self._materialise(path, each)
            if self.cuts is not None:
                self.cuts.cut_layer(path, each)
            if each in units:
                self._shard_unit(each, _parameters_at(ignored + shared))
        del self._materialise  # it holds full tensors
        if self.root is module:
            self._bring_in(module)
        else:
            for index, parameter in enumerate(_parameters_at(shared)):  # so that the root finds them
                self.root.register_parameter(f"shared_{index}", parameter)
            # A manual step goes on after backward and after updates, by when the root's parameters would be freed.
            if runs_own_backward(module):
                whole = dict.fromkeys(module.parameters())
            else:
                whole = _parameters_at(ignored)
            self._shard_unit(self.root, whole)
        if not options.synchronises or self.was_whole:
            return
        # Under hybrid sharding, each replica has initialised its shards on its own.
        for parameter in filter(is_sharded, module.parameters()):
            mesh = parameter.device_mesh  # type: ignore[attr-defined]
            if mesh.ndim == 2 and parameter.placements[0].is_replicate():  # type: ignore[attr-defined]
                broadcast_part(parameter, self._device, mesh.get_group(0))

    def place(self) -> None:
        """Bring all but offloaded shards to the device, from where the end of a run takes them."""
        if not self._options.offloads:
            self.root.to(self._device)
            if self.cuts is not None:
                self.cuts.mark_holders()
            return
        for each in self.module.modules():
            if not any(map(is_sharded, each.parameters())):
                each.to(self._device)
                continue
            for _, _, tensor in direct_tensors(each):
                if not is_sharded(tensor):
                    tensor.data = tensor.data.to(self._device)
            if "_device" in vars(each):
                vars(each)["_device"] = self._device

    def _bring_in(self, unit: nn.Module) -> list[Tensor]:
        """Bring a unit's whole tensors to the device, with rank zero's values. Returns its parameters."""
        for owner in own_modules(unit):
            for _, name, tensor in direct_tensors(owner):
                if not is_sharded(tensor) and self.cuts is None:  # cutting has done so
                    tensor.data = tensor.data.to(self._device).contiguous()
                    if self._options.synchronises and name not in planned_for(owner):
                        broadcast_part(tensor, self._device)
        return [parameter for owner in own_modules(unit) for parameter in owner.parameters(recurse=False)]

    def _shard_unit(self, unit: nn.Module, ignored: Any) -> None:
        from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

        options = self._options
        dtypes = self.plan.dtypes
        is_root = unit is self.root
        if all(parameter in ignored for parameter in self._bring_in(unit)) and not is_root:
            return
        pins = options.pins_memory and self._device.type == "cuda"
        unit.register_forward_hook(_without_views)
        fully_shard(
            unit,
            mesh=self.mesh,
            reshard_after_forward=options.reshards_after_forward and not is_root,
            mp_policy=MixedPrecisionPolicy(
                dtypes.parameters, dtypes.reduction, dtypes.outputs, dtypes.casts_unit_inputs and not is_root
            ),
            offload_policy=CPUOffloadPolicy(pin_memory=pins) if options.offloads else OffloadPolicy(),
            ignored_params=set(ignored),
        )

    def _cast_buffers(self) -> None:
        dtype = self.plan.dtypes.buffers
        if dtype is None:
            return
        ignored = {each for item in self._options.ignored if isinstance(item, nn.Module) for each in item.modules()}
        for owner in self.module.modules():
            if owner in ignored or self._is_exempt(owner):
                continue
            buffers = buffer_dict(owner)
            for name, buffer in list(buffers.items()):
                if buffer is not None and buffer.is_floating_point():
                    self._buffer_dtypes.append((buffers, name, buffer.dtype))
                    buffers[name] = buffer.to(dtype)

    def _cast_layer_inputs(self) -> None:
        """A float32 batch or buffer can reach a layer that autocast leaves alone, and that takes only one dtype."""
        dtype = self.plan.dtypes.parameters
        if dtype is None or self.plan.dtypes.casts_batch:
            return
        for layer in self.module.modules():
            is_strict = "Norm" in type(layer).__name__ or isinstance(layer, nn.RNNBase | nn.RNNCellBase | nn.Bilinear)
            if is_strict and any(map(is_sharded, layer.parameters(recurse=False))):
                layer.register_forward_pre_hook(_CastInputs(dtype))

    def _start(self) -> None:
        units: list[Any] = [each for each in self.root.modules() if is_unit(each)]
        if self._options.prefetches:
            names = {each: name for name, each in self.root.named_modules()}
            for unit, following in itertools.pairwise(units):
                # A step may change a teacher's weights just before it runs them.
                is_trained = any(each.requires_grad for each in following.parameters())
                if is_trained and are_neighbours(names[unit], names[following]):
                    unit.set_modules_to_forward_prefetch([following])
        if self.root is self.module:
            return
        # FSDP would settle its root and its dtypes in the first pass, and get the latter wrong for frozen units.
        with torch.no_grad(), torch.inference_mode(False), _unfrozen(self.module):
            settle_root(self.root)  # a pass to that end would gather the embeddings
        for unit in units[1:]:
            unit.register_forward_hook(self.root.free_if_idle)
        for each in own_modules(self.module):
            if any(is_sharded(p) for owner in own_modules(each) for p in owner.parameters(recurse=False)):
                each.register_forward_pre_hook(self.root.gather_for_call, prepend=True)
                each.register_forward_hook(self.root.free_after_call, always_call=True)

    def make_whole(self) -> None:
        """Give the module back as it came, on the host and with its present values. Every rank has to call this."""
        if self.cuts is not None:
            self.cuts.detach()
        for unit in filter(is_unit, self.root.modules()):
            reshard_unit(unit)
        originals: dict[Any, Any] = {new: old for old, new in self.successors.items()}
        for new, old in originals.items():
            old.data = gather_whole(new).cpu()
            old.requires_grad_(new.requires_grad)
        if self._device.type != "cpu":
            self.root.cpu()  # the optimizers keep the shards
        for module, before in self._before.items():
            before.restore(hooks_of=__name__)
            parameters = parameter_dict(module)
            parameters.update({name: originals[shard] for name, shard in parameters.items() if shard in originals})
        vars(self.module).pop(_ATTRIBUTE, None)
        for buffers, name, dtype in self._buffer_dtypes:
            if buffers.get(name) is not None:
                buffers[name] = buffers[name].to(dtype)


def _parameters_at(slots: list[tuple[nn.Module, str]]) -> dict[Any, None]:
    return dict.fromkeys(getattr(owner, name) for owner, name in slots)


def _mixes_weights_and_buffers(layer: nn.Module) -> bool:
    """As instance norm with statistics and spectral norm do, in operations that need one dtype."""
    holders = layer.modules() if parametrize.is_parametrized(layer) else [layer]
    return any(
        name in ("running_mean", "weight_u", "_u") for each in holders for name, _ in each.named_buffers(recurse=False)
    )


class _CastInputs:
    def __init__(self, dtype: Any) -> None:
        self._dtype = dtype

    def __call__(self, layer: nn.Module, args: Any) -> Any:
        return cast_floats(args, self._dtype)


def _without_views(unit: nn.Module, args: Any, output: Any) -> Any:
    """An in-place operation on a view would drop the hook that gathers the unit for the backward pass."""

    def is_trained_view(value: object) -> bool:
        return isinstance(value, Tensor) and value.requires_grad and is_view(value)

    if isinstance(output, Tensor):
        return output.clone() if is_trained_view(output) else None
    if type(output) in (tuple, list, dict):
        return tree_map_only(is_trained_view, Tensor.clone, output)
    return None


@contextmanager
def _unfrozen(module: nn.Module) -> Iterator[None]:
    floats = [parameter for parameter in module.parameters() if is_sharded(parameter) and parameter.is_floating_point()]
    # A unit's trainable parameters must have one dtype.
    if len({p.dtype for p in floats}) == 1:
        frozen = [p for p in floats if not p.requires_grad]
    else:
        frozen = []
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
