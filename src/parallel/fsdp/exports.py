"""Hugging Face's `save_pretrained` on a module whose parameters are sharded."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from torch import nn

from ...distributed.ranks import Ranks
from ...errors import MisconfigurationException
from ...integrations.modules import parameter_dict
from ...integrations.replacing import replacing
from ...integrations.transformers import has_save_pretrained, wrapping_save_pretrained
from ...utils.shards import gather_whole, is_partial

_names = itertools.count()


def gather_for_exports(module: nn.Module, ranks: Ranks, reshard: Callable[[], None], stack: ExitStack) -> None:
    """Make that method of each submodule see full parameters, until the stack is closed."""
    for owner in module.modules():
        if has_save_pretrained(owner):
            export = functools.partial(_export, owner, ranks, reshard, _barrier_names(next(_names)))
            stack.enter_context(wrapping_save_pretrained(owner, export))


def _barrier_names(owner_number: int) -> Iterator[str]:
    """One for each call, which is the same on all ranks as long as all make each call."""
    return map(f"export/{owner_number}/{{}}".format, itertools.count())


def _export(
    owner: nn.Module,
    ranks: Ranks,
    reshard: Callable[[], None],
    barrier_names: Iterator[str],
    save: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if kwargs.get("state_dict") is not None or kwargs.get("distributed_checkpoint"):
        return save(*args, **kwargs)  # the caller has seen to it
    reshard()
    shards = list(filter(is_partial, owner.parameters()))
    if not shards:
        return save(*args, **kwargs)
    if not ranks.all_call(next(barrier_names)):
        raise MisconfigurationException(
            f"Not all ranks called {type(owner).__name__}.save_pretrained, but each holds only a part of the weights. "
            "Call it on all ranks, or in on_fit_end, where a module that came whole is whole again."
        )
    full = {shard: nn.Parameter(gather_whole(shard).cpu(), shard.requires_grad) for shard in shards}
    with ExitStack() as stack:
        for layer in owner.modules():
            parameters = parameter_dict(layer)
            gathered = {name: full[shard] for name, shard in parameters.items() if shard in full}
            stack.enter_context(replacing(parameters, **gathered))
        result = save(*args, **kwargs)
    ranks.barrier("after save_pretrained")  # one rank may write for all
    return result
