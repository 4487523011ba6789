"""What a block saw in its first pass. The step may have changed it by the time that the block runs again."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ...errors import MisconfigurationException
from ...integrations.dtensor import is_sharded, local_part
from ...integrations.modules import FORWARD_ATTRIBUTES, buffer_dict, parameter_dict
from ...integrations.replacing import replacing
from ...integrations.tensors import write_count
from ...utils.random_state import RandomState, is_generator

_CONTAINERS = {list, dict, set, OrderedDict, defaultdict, deque}
_PLAIN = {bool, int, float, str, tuple, type(None)}
_OF_ANY_MODULE = set(vars(nn.Module())) - FORWARD_ATTRIBUTES


class FirstPass:
    """Make one just before that pass, and call `end` after it."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        self._has_set_a_flag = False
        self._layers = [_Layer(layer) for layer in block.modules()]
        values = [value for layer in self._layers for value in layer.attributes.values()]
        objects = {id(value): value for value in values if type(value) not in _PLAIN and type(value) not in _CONTAINERS}
        self._generators = [each for each in objects.values() if is_generator(each)]
        self._random_state = RandomState(self._generators)
        self._settings = [(each, _plain_fields(each)) for each in objects.values() if _may_hold_settings(each)]
        self._versions = {weight: write_count(weight) for layer in self._layers for weight in layer.trainable}

    def end(self) -> None:
        """Note what the block has done to itself."""
        self._has_set_a_flag = any(layer.has_other_flags() for layer in self._layers)
        # A lazy layer has become another class, and cannot be built a second time.
        self._layers = [layer.as_built() for layer in self._layers]
        # A weight that the block itself changes, as by clamping it, is no longer watched.
        self._versions = {weight: count for weight, count in self._versions.items() if write_count(weight) == count}

    @contextmanager
    def again(self) -> Iterator[None]:
        """The context in which all is as it was then. What the block does to itself in there is dropped."""
        self._check_weights()
        with ExitStack() as stack:
            for layer in self._layers:
                layer.restore(stack)
            for holder, fields in self._settings:
                changed = {name: value for name, value in fields.items() if vars(holder).get(name) is not value}
                stack.enter_context(replacing(vars(holder), **changed))
            stack.callback(RandomState(self._generators).restore, self._generators)
            self._random_state.restore(self._generators)
            if self._has_set_a_flag:
                stack.enter_context(self._keeping_weights())
            yield

    @contextmanager
    def _keeping_weights(self) -> Iterator[None]:
        """The flag may guard an initialisation, which now runs a second time. That has to change nothing."""
        weights = [local_part(weight).data for weight in self._block.parameters()]
        copies = [weight.clone() for weight in weights]
        try:
            yield
        finally:  # torch leaves with an exception as soon as it has what it needs
            is_same = all(torch.allclose(*pair, rtol=1e-3, atol=1e-5) for pair in zip(weights, copies, strict=True))
            for weight, before in zip(weights, copies, strict=True):
                weight.copy_(before)
            if not is_same:
                raise MisconfigurationException(
                    f"{type(self._block).__name__} changes its weights in its first call, and would do so again in "
                    "the backward pass. Call it once under torch.no_grad() before training."
                )

    def _check_weights(self) -> None:
        if any(write_count(weight) != version for weight, version in self._versions.items()):
            raise MisconfigurationException(
                f"A weight of {type(self._block).__name__} was changed in place after its forward pass, so it would "
                "compute something else when it runs again in the backward pass. Make the change after backward, or "
                "leave that module out of activation_checkpointing."
            )


class _Layer:
    """One module's own attributes, buffers and parameters."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._class = type(module)
        self.attributes = {name: copied(value) for name, value in vars(module).items() if name not in _OF_ANY_MODULE}
        # All are copied, as batch norm and `.data` change them without a trace.
        self._buffers = _cloned(buffer_dict(module))
        self._parameters = {name: weight for name, weight in parameter_dict(module).items() if weight is not None}
        self.trainable = {weight: weight.requires_grad for weight in self._parameters.values()}

    def has_other_flags(self) -> bool:
        present = vars(self._module)
        return any(type(value) is bool and present.get(name) is not value for name, value in self.attributes.items())

    def as_built(self) -> "_Layer":
        if type(self._module) is self._class:
            return self
        return _Layer(self._module)

    def restore(self, stack: ExitStack) -> None:
        module = self._module
        attributes = vars(self._module)
        stack.callback(_set_attributes, module, dict(attributes))
        of_any_module = {name: value for name, value in attributes.items() if name in _OF_ANY_MODULE}
        _set_attributes(module, of_any_module | {name: copied(value) for name, value in self.attributes.items()})
        if self._buffers:
            stack.enter_context(replacing(buffer_dict(module), **_cloned(self._buffers)))
        for name, weight in self._parameters.items():
            present = parameter_dict(module).get(name)
            if present is not weight and not is_sharded(present) and not is_sharded(weight):  # FSDP's to swap
                stack.enter_context(replacing(parameter_dict(module), **{name: weight}))
        for weight, is_trainable in self.trainable.items():
            if weight.requires_grad != is_trainable:
                stack.callback(weight.requires_grad_, weight.requires_grad)
                weight.requires_grad_(is_trainable)


def copied(value: Any) -> Any:
    """A container with the same items, or any other value itself."""
    return value.copy() if type(value) in _CONTAINERS else value


def _set_attributes(module: nn.Module, values: dict[str, Any]) -> None:
    attributes = vars(module)
    for name in attributes.keys() - values.keys():
        del attributes[name]
    attributes.update(values)


def _cloned(buffers: dict[str, Any]) -> dict[str, Tensor | None]:
    return {
        name: None if each is None else each.detach().clone() for name, each in buffers.items() if not is_lazy(each)
    }


def _may_hold_settings(value: Any) -> bool:
    """As a config does."""
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, Tensor)


def _plain_fields(holder: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(holder).items() if type(value) in _PLAIN}
