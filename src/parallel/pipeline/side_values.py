"""Values that leave a block other than as its output, such as a router's auxiliary loss.

A block may keep one in an attribute, add it to a list or dict that it was given, or have a hook collect it.
"""

from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from ...integrations.modules import BUFFERS_ATTRIBUTE
from ...integrations.torchmetrics.metric import is_metric
from ...integrations.transformers import collected_outputs
from ...utils.nesting import map_nested, tensors_by_place
from ...utils.placeholder import Placeholder
from ...utils.undo import is_users_record
from .mirror import Change, Mirror, apply_changes, is_plain


class SideValues:
    """Finds them on the stage that runs a layer, and puts them in their places on the others.

    Args:
        on_all_stages: The modules outside of the blocks.
    """

    def __init__(self, on_all_stages: list[nn.Module]) -> None:
        self._on_all_stages = _users_own(on_all_stages)
        self._inside: dict[nn.Module, list[nn.Module]] = {}
        self._kept: dict[nn.Module, dict[Any, Change]] = {}
        self._mirror: Mirror | None = None

    def _holders(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """First the containers of this call, then the layer's modules, and then the others."""
        if layer not in self._inside:
            self._inside[layer] = _users_own(list(layer.modules()))
        arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        containers = {
            key: each for key, each in arguments.items() if type(each) in (list, dict) or is_users_record(each)
        }
        of_call = SimpleNamespace(arguments=containers, collected=collected_outputs())
        return [of_call, *self._inside[layer], *self._on_all_stages]

    def watch(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Before a layer of this stage."""
        self._mirror = Mirror(self._holders(layer, args, kwargs))

    def found(self) -> list[Change]:
        """After that layer: the tensors that it has put somewhere."""
        assert self._mirror is not None
        changes = []
        for change in self._mirror.changed():
            tensors = [tensor for _, tensor in tensors_by_place(change.new)]
            is_weight = change.keys[0] == BUFFERS_ATTRIBUTE or any(isinstance(each, nn.Parameter) for each in tensors)
            if tensors and not is_weight and is_plain(change.new):
                changes.append(change)
        self._mirror = None
        return changes

    def put(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], changes: list[Change]) -> None:
        """For a layer of another stage."""
        if not changes:
            return
        apply_changes(self._holders(layer, args, kwargs), changes)
        for change in changes:
            if 0 < change.module_index <= len(self._inside[layer]) and change.kept is None:
                absent = map_nested(change.new, Tensor, _placeholder)
                self._kept.setdefault(layer, {})[change.module_index, change.keys] = change._replace(new=absent)

    def forget(self, layer: nn.Module) -> None:
        """Leave placeholders in the attributes of another stage's layer, where a step would find an old value."""
        changes = list(self._kept.pop(layer, {}).values())
        if changes:
            apply_changes(self._holders(layer, (), {}), changes)


def is_handed_out(change: Change) -> bool:
    """Whether the caller has asked for the value, by giving the block a container for it."""
    return change.module_index == 0


def _users_own(modules: list[nn.Module]) -> list[nn.Module]:
    """torch's own layers keep no results, and metrics are brought to all stages after a batch."""
    return [each for each in modules if not type(each).__module__.startswith("torch.nn.") and not is_metric(each)]


def _placeholder(tensor: Tensor) -> Tensor:
    return Placeholder(tensor.shape, tensor.dtype, tensor.device, "a value from inside a block")
