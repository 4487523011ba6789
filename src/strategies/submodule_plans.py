"""Reading `ModelParallelStrategy`'s argument `submodule_plans`."""

import itertools
from collections.abc import Mapping, Sequence

from ..errors import MisconfigurationException
from ..parallel.blocks import is_within
from ..parallel.plan import SubmodulePlan
from ..utils.messages import unknown_choice

_OPTIONS = ("blocks", "pipeline_cuts")


def read_submodule_plans(given: object, main_blocks: Sequence[str]) -> dict[str, SubmodulePlan]:
    """Check all that can be checked without the module. `main_blocks` is the strategy's own argument `blocks`."""
    if given is None:
        return {}
    if isinstance(given, str):
        given = [given]
    if not isinstance(given, Mapping | Sequence) or not all(isinstance(name, str) and name for name in given):
        raise MisconfigurationException(
            f"submodule_plans={given!r} is not valid. Give the names of submodules, such as ['teacher'], or a dict "
            "from those to their options."
        )
    if isinstance(given, Mapping):
        plans = {name: _read_plan(name, options) for name, options in given.items()}
    else:
        plans = {name: SubmodulePlan() for name in given}

    for inner, outer in itertools.permutations(plans, 2):
        if is_within(inner, outer):
            raise MisconfigurationException(f"submodule_plans names both {outer!r} and {inner!r} inside it. Keep one.")
    for name, blocks in itertools.product(plans, main_blocks):
        if is_within(blocks, name) or is_within(name, blocks):
            raise MisconfigurationException(
                f"blocks={blocks!r} overlaps with {name!r}, which has a plan of its own. Name the blocks of the "
                "model that is trained with blocks=, and those of a submodule in its plan."
            )
    return plans


def _read_plan(name: str, options: object) -> SubmodulePlan:
    where = f"submodule_plans[{name!r}]"
    if not isinstance(options, Mapping):
        raise MisconfigurationException(
            f"{where}={options!r} is not valid. Give a dict, which may have 'blocks' and 'pipeline_cuts'."
        )
    for option in options:
        if option not in _OPTIONS:
            raise unknown_choice(f"{where}: option", option, _OPTIONS)

    blocks = options.get("blocks")
    if blocks is not None and not (isinstance(blocks, str) and is_within(blocks, name)):
        raise MisconfigurationException(
            f"{where} has blocks={blocks!r}. Give the full name of a list inside it, which begins with {name!r}."
        )
    cuts = options.get("pipeline_cuts")
    if isinstance(cuts, str):
        cuts = [cuts]
    if cuts is not None and not (isinstance(cuts, Sequence) and all(isinstance(cut, str) for cut in cuts)):
        raise MisconfigurationException(f"{where} has pipeline_cuts={cuts!r}. Give a list of the full names of blocks.")
    return SubmodulePlan(blocks, cuts)
