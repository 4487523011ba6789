"""Keeping the ranks of a sharded model in step, whichever parameters each one uses and whether it has a loss.

FSDP pairs its collectives by their order alone. Left to itself it hangs, or mixes up parameters without a word,
as soon as the ranks do different things.
"""

import functools
from collections.abc import Callable, Container
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...errors import MisconfigurationException
from ...integrations.autograd import after_backward
from ...integrations.dtensor import is_sharded
from ...integrations.fsdp.units import forget_repeated_forward, is_unit, own_modules
from ...integrations.fsdp.unused import reduce_unused
from ...integrations.modules import parameter_dict
from ...integrations.pytree import tree_leaves
from ...utils.nesting import tensors_by_place
from ...utils.placeholder import is_on_this_rank
from ...utils.shards import lay_out_gradients
from ..sparse import sparse_parameters
from ..summing import add_up

_MODULUS = 2**61 - 1


def is_spread_over(parameter: Any, group: Any) -> bool:
    """Whether a parameter's mesh takes in all ranks of `group`, so that FSDP averages its gradient over them."""
    if not is_sharded(parameter):
        return False
    ranks = set(parameter.device_mesh.mesh.flatten().tolist())
    return ranks >= set(dist.get_process_group_ranks(group))


class Lockstep:
    """Watches one run's steps, and completes each backward pass.

    Args:
        model: The sharded model.
        data_group: This rank and those that hold the same part of the model but read other data.
        flag_group: All ranks, over gloo. Nothing else may use it, as its messages are not waited for.
        device: Where collectives of `data_group` run.
        entry: The unit through which every step is entered, if there is one.
        excluded: The parameters whose gradients are completed in another way.
    """

    joins_any_pass = False
    """Whether a backward pass that `join` was not asked for is completed too, as in a user's own loop."""

    def __init__(
        self,
        model: nn.Module,
        data_group: Any,
        flag_group: Any,
        device: torch.device,
        entry: nn.Module | None,
        excluded: Container[Tensor] = (),
    ) -> None:
        self._data_group = data_group
        self._flag_group = flag_group
        self._device = device
        self._entry = entry
        self._parameters: list[Any] = [p for p in model.parameters() if is_on_this_rank(p) and p not in excluded]
        self._units: list[Any] = [module for module in model.modules() if is_unit(module)]
        in_units = {parameter for unit in self._units for parameter in unit.parameters()}
        is_whole = [p not in in_units or not is_spread_over(p, data_group) for p in self._parameters]
        self._replicated = [index for index, whole in enumerate(is_whole) if whole]
        self._sparse = dict.fromkeys(parameter for parameter in sparse_parameters(model) if not is_sharded(parameter))
        self._tensor_parallel = [p for p in self._parameters if is_sharded(p) and "tensor_parallel" in _mesh_names(p)]
        self._patches = ExitStack()
        self._hooks: list[Any] = []
        self._unwatched: dict[nn.Module, list[tuple[nn.Module, str, int]]] = {}
        self._used: set[int] = set()
        self._outputs: list[Tensor] = []
        self._trace = 0
        self._is_muted = self._is_training_step = self._is_joined = False
        self._message: tuple[Tensor, Any] | None = None

        positions = {parameter: index for index, parameter in enumerate(self._parameters)}
        for index in self._replicated:
            self._watch(self._parameters[index], index)
        for number, unit in enumerate(self._units):
            slots = [(owner, name, p) for owner in own_modules(unit) for name, p in parameter_dict(owner).items()]
            self._unwatched[unit] = [
                (owner, name, positions[p]) for owner, name, p in slots if p in positions and not is_whole[positions[p]]
            ]
            self._hooks += [
                unit.register_forward_pre_hook(functools.partial(self._before_gather, number), prepend=True),
                unit.register_forward_pre_hook(self.watch_gathered),
                unit.register_forward_hook(self._after_forward),
            ]
            reduce_unused(unit, self._patches)

    def release(self) -> None:
        """Stop watching."""
        for hook in self._hooks:
            hook.remove()
        self._patches.close()

    # Forward

    def begin_training_step(self) -> None:
        """Call before `training_step`."""
        self._is_training_step = True
        self._outputs = []

    def end_training_step(self) -> None:
        """Call after `training_step`."""
        self._is_training_step = False

    def _send(self, numbers: list[Any]) -> tuple[Tensor, Any]:
        message = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        return message, dist.all_reduce(message, dist.ReduceOp.MAX, self._flag_group, async_op=True)

    def _before_gather(self, number: int, unit: nn.Module, args: Any) -> None:
        self._note(number)

    def _note(self, number: int) -> None:
        self._trace = (self._trace * 1_000_003 + number + 1) % _MODULUS

    def watch_gathered(self, unit: nn.Module, args: Any = ()) -> None:
        """After a unit is gathered. Those parameters, which take the gradients, are the same objects in every pass."""
        for owner, name, index in self._unwatched.pop(unit, ()):
            self._watch(getattr(owner, name), index)

    def _after_forward(self, unit: nn.Module, args: Any, output: Any) -> None:
        self.note_output(output)

    def note_output(self, output: Any) -> None:
        """The backward pass of a rank without a loss starts from these."""
        if self._is_training_step:
            self._outputs += [leaf for _, leaf in tensors_by_place(tree_leaves(output)) if leaf.requires_grad]

    def _watch(self, parameter: Tensor, index: int) -> None:
        def on_gradient(gradient: Tensor | None) -> Tensor | None:
            if gradient is None:
                return None
            if self.joins_any_pass and not self._is_joined:
                self._finish_later(self._which_have_gradients(), lambda: None)
            if self._is_muted:
                return torch.zeros_like(gradient)  # zero times a NaN activation is not zero
            self._used.add(index)
            return None

        if parameter.is_floating_point() or parameter.is_complex():
            is_trainable = parameter.requires_grad
            self._hooks.append(parameter.requires_grad_().register_hook(on_gradient))
            parameter.requires_grad_(is_trainable)

    # Backward

    def is_muted(self) -> bool:
        """Whether the backward pass that is under way is to add nothing."""
        return self._is_muted

    def join(
        self, loss: Tensor | None, is_for_others: bool, then: Callable[[], None], is_muted: bool = False
    ) -> Tensor:
        """What to call backward on. Without a loss, that pass reaches the same units and adds nothing.

        Args:
            is_for_others: Whether `loss` only brings the gradients that other ranks' losses have for this rank.
            then: Called once FSDP's part of the pass is over.
            is_muted: Whether the pass is to add nothing, although it starts from `loss`.
        """
        outputs = self._outputs
        self._outputs = []
        self._is_muted = is_muted or loss is None
        if loss is None or is_for_others:
            nothing = [(each.to_local() if is_sharded(each) else each).reshape(-1)[:0] for each in outputs]  # type: ignore[attr-defined]
            zero = torch.zeros((), device=self._device, requires_grad=True)
            loss = sum((part.sum().real.float() for part in nothing), zero if loss is None else loss)
            if self._entry is not None:
                loss = self._join_entry(self._entry, loss)
        had_gradient = self._which_have_gradients()
        joined = loss.clone()
        joined.register_hook(lambda _: self._finish_later(had_gradient, then))
        return joined

    def _which_have_gradients(self) -> list[bool]:
        return [parameter.grad is not None for parameter in self._parameters]

    def _finish_later(self, had_gradient: list[bool], then: Callable[[], None]) -> None:
        self._is_joined = True
        # FSDP registers a final callback, which waits for its reductions, later in this pass. Callbacks run in the
        # order of registration, so ours is registered by a first callback, when FSDP's is already in the list.
        finish = functools.partial(self._finish, had_gradient, then)
        after_backward(lambda: after_backward(finish))

    def _join_entry(self, entry: nn.Module, zero: Tensor) -> Tensor:
        """Make `zero` an output of the root unit, which is still gathered, so that this takes no collective."""
        trace = self._trace
        joined: Tensor = entry(zero.clone)
        self._trace = trace
        forget_repeated_forward(entry)  # or this rank would prefetch in another order than the others
        return joined

    def _finish(self, had_gradient: list[bool], then: Callable[[], None]) -> None:
        then()
        used = self._used
        self._used = set()
        self._is_muted = self._is_joined = False
        self.check_last_step()
        flags = [index in used for index in range(len(self._parameters))]
        message, work = self._send([*flags, self._trace, -self._trace])
        self._message = (message, work)
        if any(p.requires_grad and not flag for p, flag in zip(self._parameters, flags, strict=True)):
            self.check_last_step()  # only a rank that left a parameter unused has to wait for the others' flags
            flags = message.tolist()
        for parameter, is_used, had in zip(self._parameters, flags, had_gradient, strict=False):
            if not (is_used or had):
                parameter.grad = None  # rather than zeros, on which momentum and weight decay would act
        lay_out_gradients(self._tensor_parallel)
        if self._data_group.size() > 1:
            # FSDP does not average these. What earlier passes left in them is the same on all ranks.
            whole = [self._parameters[index] for index in self._replicated if flags[index]]
            add_up(whole, self._sparse, self._data_group, self._device, averages=True)

    def check_last_step(self) -> None:
        """Raise if the ranks ran different units before the last backward pass."""
        if self._message is not None:
            message, work = self._message
            self._message = None
            work.wait()
            self._check_traces(*message[-2:].tolist())

    def check_now(self) -> None:
        """Raise if the ranks have run different units so far. Every rank has to call this."""
        self.check_last_step()
        message, work = self._send([self._trace, -self._trace])
        work.wait()
        self._check_traces(*message.tolist())

    def _check_traces(self, highest: int, negated_lowest: int) -> None:
        if highest != -negated_lowest:
            raise MisconfigurationException(
                "The ranks ran different sharded units, so FSDP has mixed up their shards. Keep a branch that "
                "depends on the batch inside one unit, by giving auto_wrap_policy the class that holds all its arms."
            )


def _mesh_names(parameter: Any) -> tuple[str, ...]:
    return parameter.device_mesh.mesh_dim_names or ()
