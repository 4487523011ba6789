"""Hugging Face's `save_pretrained` on a module whose parameters are sharded."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from torch import nn

from ...distributed.ranks import Ranks
from ...errors import MisconfigurationException
from ...utils.replacing import replacing
from ...utils.shards import gather_whole, is_partial

_names = itertools.count()


def gather_for_exports(module: nn.Module, ranks: Ranks, reshard: Callable[[], None], stack: ExitStack) -> None:
    """Make that method of each submodule see whole parameters, until the stack is closed."""
    for owner in module.modules():
        if callable(getattr(type(owner), "save_pretrained", None)):
            places = map(f"export/{next(_names)}/{{}}".format, itertools.count())
            export = functools.partial(_export, owner, owner.save_pretrained, ranks, reshard, places)  # type: ignore[arg-type]
            stack.enter_context(replacing(vars(owner), save_pretrained=export))


def _export(
    owner: nn.Module,
    save: Callable[..., Any],
    ranks: Ranks,
    reshard: Callable[[], None],
    places: Iterator[str],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if kwargs.get("state_dict") is not None or kwargs.get("distributed_checkpoint"):
        return save(*args, **kwargs)  # the caller has seen to it
    reshard()
    if not (shards := list(filter(is_partial, owner.parameters()))):
        return save(*args, **kwargs)
    if not ranks.all_call(next(places)):
        raise MisconfigurationException(
            f"Not all ranks called {type(owner).__name__}.save_pretrained, but each holds only a part of the weights. "
            "Call it on all ranks, or in on_fit_end, where a module that came whole is whole again."
        )
    whole = {shard: nn.Parameter(gather_whole(shard).cpu(), shard.requires_grad) for shard in shards}
    with ExitStack() as stack:
        for holder in (each._parameters for each in owner.modules()):
            stack.enter_context(replacing(holder, **{name: whole[p] for name, p in holder.items() if p in whole}))
        result = save(*args, **kwargs)
    ranks.barrier("after save_pretrained")  # one rank may write for all
    return result
