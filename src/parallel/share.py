"""Telling the user how well a model is divided between the ranks."""

import re
from collections import Counter

from torch import nn

from ..distributed.ranks import Ranks
from ..integrations.dtensor import local_part
from ..utils.messages import rank_zero_info
from ..utils.placeholder import is_on_this_rank
from ..utils.shards import count_parts, source_rank
from ..weights.state_dicts import clean_name

_LARGE_SHARE = 0.05
_MOST_NAMED = 4


def report_share(module: nn.Module, ranks: Ranks) -> None:
    """Say what share of the weights the fullest rank holds, and which large parts all hold. Every rank calls this."""
    total = sum(parameter.numel() for parameter in module.parameters())
    if not ranks.is_distributed or not total:
        return
    own = 0
    whole: Counter[str] = Counter()
    for name, parameter in module.named_parameters():
        if is_on_this_rank(parameter):
            own += local_part(parameter).numel()
        if count_parts(parameter) == 1 and source_rank(parameter) is None:
            layer = clean_name(name).removesuffix(".weight").removesuffix(".bias")
            whole[re.sub(r"(?<![^.])\d+(?![^.])", "*", layer)] += parameter.numel()

    message = f"A rank holds {max(ranks.all_gather_object(own)) / total:.0%} of the weights."
    large = [
        f"{name} ({size / total:.0%})" for name, size in whole.most_common(_MOST_NAMED) if size >= _LARGE_SHARE * total
    ]
    if large:
        message += f" Whole on every rank: {', '.join(large)}."
    rank_zero_info(message)
