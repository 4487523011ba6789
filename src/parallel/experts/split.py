"""Finding a model's experts, and which rank holds each."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...distributed.ranks import Ranks
from ...distributed.topology import EXPERT, EXPERT_COPIES, TENSOR
from ...errors import MisconfigurationException
from ...integrations.peft import innermost_layer
from ...integrations.transformers import is_packed_experts
from ..blocks import matching, submodules_by_name
from ..collectives import shard, shard_sizes
from ..plan import ParallelPlan
from .dispatch import Dispatch
from .listed import ListedExperts
from .packed import PackedExperts, stacked_parameters


class ExpertSplit:
    """Under tensor parallelism alone it has only the packed experts, as those of a list are split like any MLP.

    Attributes:
        dispatch: Under expert parallelism, the ranks that hold one copy of the experts together.
        copies: The ranks that hold the same experts as this one.
        outside_fsdp: The modules whose weights FSDP neither gathers nor reduces.
        owners: For each layer of a listed expert, its rank in the group of `dispatch`.
    """

    def __init__(self, root: nn.Module, plan: ParallelPlan, ranks: Ranks) -> None:
        split = plan.model_parallel
        assert split is not None
        self.dispatch: Dispatch | None = None
        self.copies: Any = None
        self.outside_fsdp: set[nn.Module] = set()
        self.owners: dict[nn.Module, int] = {}
        self._packed: list[PackedExperts] = []
        self._listed: list[ListedExperts] = []

        mesh = ranks.weight_mesh
        dimensions = [TENSOR] if split.size(TENSOR) > 1 else []
        dtype: torch.dtype | None = None
        if split.expert_size > 1:
            mesh, host_group = ranks.expert_mesh(split.expert_size)
            self.dispatch = Dispatch(mesh.get_group(EXPERT), host_group)
            self.copies = mesh.get_group(EXPERT_COPIES)
            dimensions.insert(0, EXPERT)
            dtype = plan.dtypes.parameters
        if not dimensions:
            return
        self._mesh = mesh[tuple(dimensions)]
        tensor_group = mesh.get_group(TENSOR) if TENSOR in dimensions else None

        for name, module in _find_experts(root, split.experts):
            layer: Any = innermost_layer(module)
            if stacked_parameters(layer):
                # FSDP could not shard the share of a tensor-parallel rank that has no expert.
                if self.dispatch is None and not all(shard_sizes(layer.num_experts, split.size(TENSOR))):
                    continue
                self._packed.append(PackedExperts(module, name, self.dispatch, tensor_group, dtype))
            elif self.dispatch is not None:
                caller = _caller_of(root, name)
                listed = ListedExperts(list(module.children()), caller, name, self.dispatch, ranks.device, dtype)
                self._listed.append(listed)
                for expert, owner in zip(listed.experts, listed.owners, strict=True):
                    self.owners |= dict.fromkeys(expert.modules(), owner)
        self._stacked = {slot for each in self._packed for slot in each.stacked}
        if self.dispatch is not None:
            self.outside_fsdp = {layer for each in self.packed_modules for layer in each.modules()} | set(self.owners)
            _check_found(root, self.outside_fsdp)

    @property
    def exchanging_modules(self) -> frozenset[nn.Module]:
        """Those whose call is a collective of ranks that read different batches."""
        if self.dispatch is None:
            return frozenset()
        return frozenset([*self.packed_modules, *(expert for each in self._listed for expert in each.experts)])

    @property
    def packed_modules(self) -> list[nn.Module]:
        return [each.module for each in self._packed]

    def wrap(self, is_here: Callable[[nn.Module], bool]) -> None:
        """Give the experts of this stage their `forward`."""
        layers: list[PackedExperts | ListedExperts] = [*self._packed, *self._listed]
        for each in layers:
            if is_here(each.module):
                each.wrap()

    def is_on_other_rank(self, layer: nn.Module) -> bool:
        """Whether the layer is part of a listed expert that this rank does not hold."""
        return self.dispatch is not None and self.owners.get(layer) not in (None, self.dispatch.group.rank())

    def part_of(self, tensor: Tensor, layer: nn.Module, name: str) -> Tensor | None:
        """This rank's experts, if the tensor has a slice for each."""
        if self._packed and (layer, name) in self._stacked:
            return shard(tensor, 0, self._mesh)
        return None


def _find_experts(root: nn.Module, patterns: Sequence[str] | None) -> Iterator[tuple[str, nn.Module]]:
    """Those that the user has named; or else the packed ones of transformers, and the lists that are called experts."""
    named = {module for pattern in patterns or () for module in matching(root, pattern, must_match_for="experts")}
    inside: set[nn.Module] = set()
    for name, module in submodules_by_name(root).items():
        if module in inside:
            continue
        is_list = isinstance(module, nn.ModuleList | nn.ModuleDict) and len(module) > 0
        is_stacked = bool(stacked_parameters(innermost_layer(module)))
        if patterns is None:
            is_chosen = (is_list and name.rpartition(".")[2] == "experts") or is_packed_experts(innermost_layer(module))
        else:
            is_chosen = module in named
        if is_chosen and (is_list or is_stacked):
            inside.update(module.modules())
            yield name, module
        elif module in named:
            raise MisconfigurationException(
                f"experts names {name}, which is a {type(module).__name__}. Name an nn.ModuleList of experts, or a "
                "module that has num_experts, and weights of the shape (num_experts, rows, columns)."
            )


def _caller_of(root: nn.Module, name: str) -> nn.Module:
    """The innermost module around a list that has a `forward`."""
    modules = submodules_by_name(root)
    path = name
    while path:
        if type(modules[path]).forward is not nn.Module.forward:
            return modules[path]
        path = path.rpartition(".")[0]
    raise MisconfigurationException(
        f"{name} is in no submodule that has a forward. Put the experts and their router into a module of their own."
    )


def _check_found(root: nn.Module, layers: set[nn.Module]) -> None:
    if not layers:
        raise MisconfigurationException(
            f"{type(root).__name__} has no experts that Fulmen can find. Name their nn.ModuleList, as in "
            "ModelParallelStrategy(expert_parallel_size='auto', experts='blocks.*.moe.mlps'), or use strategy='fsdp'."
        )
    first_users: dict[Tensor, tuple[str, nn.Module]] = {}
    for path, layer in root.named_modules(remove_duplicate=False):
        for name, parameter in layer.named_parameters(prefix=path, recurse=False):
            first_name, first_layer = first_users.setdefault(parameter, (name, layer))
            if first_name != name and first_layer is not layer and (layer in layers or first_layer in layers):
                raise MisconfigurationException(
                    f"{first_name} and {name} are one tensor, but an expert's weights lie on its rank alone. Untie "
                    "them, or use strategy='fsdp'."
                )
