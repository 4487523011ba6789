"""A sharded module that is called outside of a step, as by `generate` in a hook, needs all ranks that hold a part."""

import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from ..distributed.ranks import Ranks
from ..errors import MisconfigurationException
from ..integrations.autograd import in_backward
from ..integrations.compiler import never_compiled
from ..integrations.fsdp.units import is_unit
from ..utils.placeholder import is_on_this_rank
from ..utils.shards import count_parts, is_partial
from .blocks import submodules_by_name
from .fsdp.units import repeated_blocks


class CallGuard:
    """Has the ranks meet before such a call, so that one which makes it alone gets an error rather than hangs.

    Args:
        name: The same on all ranks, and another for each guard.
        members: The ranks that have to come.

    Attributes:
        depth: Above 0 inside a step, or inside a call that the ranks have met for.
    """

    def __init__(self, name: str, ranks: Ranks, members: list[int]) -> None:
        self._name = f"{name}/{members[0]}"
        self._ranks = ranks
        self._count = len(members)
        self._calls: Counter[str] = Counter()
        self._entered: nn.Module | None = None
        self.depth = 0

    def attach(self, root: nn.Module, also: set[nn.Module], stack: ExitStack) -> None:
        """Until the stack is closed. `also` are modules that work together with other ranks, whatever their weights."""
        # Hooks on all layers of the blocks would cost each step time, and those are hardly called by themselves.
        inside_blocks = {inner for block in repeated_blocks(root) for inner in block.modules() if inner is not block}
        for name, module in {type(root).__name__: root, **submodules_by_name(root)}.items():
            is_shared = any(map(_is_shared, module.parameters())) or not also.isdisjoint(module.modules())
            if is_shared and (is_unit(module) or module not in inside_blocks):
                stack.enter_context(module.register_forward_pre_hook(partial(self._before, name), prepend=True))
                stack.enter_context(module.register_forward_hook(self._after, always_call=True))

    def _before(self, name: str, module: nn.Module, _: Any) -> None:
        if not self.depth:
            self._enter(name, module)

    @never_compiled
    def _enter(self, name: str, module: nn.Module) -> None:
        if not in_backward():
            self.meet(name)
            self._entered = module
            self.depth += 1

    def _after(self, module: nn.Module, *_: Any) -> None:
        if self._entered is module:
            self._entered = None
            self.depth -= 1

    def meet(self, name: str) -> None:
        """Raise if the others do not come to call the module of this name."""
        self._calls[name] += 1
        others = self._ranks.where_else(f"call/{self._name}/{name}/{self._calls[name]}", self._count)
        if others is not None:
            raise MisconfigurationException(
                f"Rank {self._ranks.rank} has called {name}{_through()}, but not all ranks do, and each holds only a "
                "part of its weights. Call it on all ranks, and use the result on one. For generate, pass "
                f"synced_gpus=True, so that all take equally many steps.\n{others}".rstrip()
            )

    def __getstate__(self) -> dict[str, Any]:
        return {"depth": 1, "_entered": None}  # in a copy of the module, it does nothing


def _is_shared(parameter: nn.Parameter) -> bool:
    if not is_on_this_rank(parameter):
        return True
    return count_parts(parameter) > 1 if hasattr(parameter, "placements") else is_partial(parameter)


def _through() -> str:
    """The library's method that has made the call."""
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "generate":
            return " through generate"
        frame = frame.f_back
    return ""
