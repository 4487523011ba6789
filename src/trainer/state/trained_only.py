"""`save_trained_only`: checkpoints that hold checksums in the place of the frozen weights.

A weight is left out if it was frozen when training began, and still has the values that it had then.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from typing import Any

from torch import Tensor, nn

from ...errors import CheckpointError
from ...weights.checksums import Checksum, checksums, dtype_name
from ...weights.layout import named_tensors
from ...weights.state_dicts import clean_name
from .format import OWN_KEY

BASE_KEY = "base"
"""Below `OWN_KEY`, the checksums of the weights that are left out."""

_ATTRIBUTE = "_base_checksums"

AllGather = Callable[[Any], list[Any]]


def _parameters(module: nn.Module) -> dict[str, Tensor]:
    named = named_tensors(module).items()
    return {name: each for name, each in named if isinstance(each, nn.Parameter) and not nn.parameter.is_lazy(each)}


def note_base(module: Any, all_gather: AllGather) -> None:
    """Before training. A module that has trained or resumed before keeps the base that it had."""
    if not module.save_trained_only:
        return
    parameters = _parameters(module)
    base = vars(module).get(_ATTRIBUTE)
    if base is None:
        names = [name for name, parameter in parameters.items() if not parameter.requires_grad]
    elif all(name in parameters and dtype_name(parameters[name]) == base[name][0] for name in base):
        return
    else:  # the precision has changed
        names = list(_unchanged(parameters, base, all_gather))
    vars(module)[_ATTRIBUTE] = checksums({name: parameters[name] for name in names}, all_gather)


def _unchanged(tensors: Mapping[str, Tensor], base: Mapping[str, Checksum], all_gather: AllGather) -> dict[str, Any]:
    now = checksums({name: tensors[name] for name in base if name in tensors}, all_gather, like=base)
    return {name: checksum for name, checksum in now.items() if checksum == base[name]}


@contextmanager
def leaving_out_base(module: Any, all_gather: AllGather) -> Iterator[dict[str, Checksum]]:
    """Inside the block the module's state dict lacks its base, so no rank gathers that. It gives the checksums."""
    base = vars(module).get(_ATTRIBUTE) if module.save_trained_only else None
    if not base:
        yield {}
        return
    alike = {name: each for name, each in _parameters(module).items() if dtype_name(each) in base.get(name, ())}
    left_out = _unchanged(alike, base, all_gather)

    def leave_out(owner: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        for key in [key for key in state if clean_name(key.removeprefix(prefix)) in left_out]:
            del state[key]

    with module.register_state_dict_post_hook(leave_out):
        yield left_out


def complete(module: nn.Module, checkpoint: dict[str, Any], path: object, all_gather: AllGather) -> None:
    """Fill the checkpoint's gaps with the module's own weights, or raise if those are not its base."""
    base = checkpoint.get(OWN_KEY, {}).get(BASE_KEY)
    if not base:
        return
    own = {name: each for name, each in _parameters(module).items() if name in base and not each.is_meta}
    refuse_other_base(path, base, _unchanged(own, base, all_gather), f"this {type(module).__name__}")
    state = checkpoint["state_dict"] = copy(checkpoint["state_dict"])
    state.update({name: each.detach() for name, each in own.items() if name not in state})
    vars(module)[_ATTRIBUTE] = dict(base)


def refuse_other_base(path: object, base: Mapping[str, Checksum], found: Mapping[str, Checksum], where: str) -> None:
    """Raise unless all of the base's checksums were found."""
    if others := [name for name in base if found.get(name) != base[name]]:
        raise CheckpointError(
            f"{path} holds only what was trained, and was saved on another base: {others[0]}"
            f"{f' and {len(others) - 1} more weights are' if others[1:] else ' is'} different or missing in {where}. "
            "Load the pretrained weights that the run began with, in the same precision."
        )
