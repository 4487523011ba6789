"""The models of one run. A Trainer has one, and a loop of the user's may have several."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..distributed.ranks import Ranks
from ..utils.shards import gather_whole, is_partial
from .model import ParallelModel
from .transform import Placer
from .wrappers import unwrapped


class Models:
    """Iterating gives all that are part of the run, in the same order on every rank.

    Args:
        strategy: The run's strategy.
        new_model: Makes one for a module.
        module: The one that a Trainer is to run, if that is known.

    Attributes:
        connected: That of the Trainer's module.
    """

    def __init__(
        self, strategy: Placer, new_model: Callable[[nn.Module | None], ParallelModel], module: nn.Module | None
    ) -> None:
        self._strategy = strategy
        self._new_model = new_model
        self._others: list[ParallelModel] = []
        self._wants_full_tensors = False
        self.connected = self._unprepared(module)
        self.connected.is_connected = True

    def __iter__(self) -> Iterator[ParallelModel]:
        return iter([each for each in (self.connected, *self._others) if each.module is not None])

    @property
    def ranks(self) -> Ranks:
        return self._strategy.ranks

    @property
    def device(self) -> torch.device:
        return self.ranks.device

    @property
    def strategy_name(self) -> str:
        """For error messages."""
        return type(self._strategy).__name__

    def _unprepared(self, module: nn.Module | None) -> ParallelModel:
        model = self._new_model(module)
        model.for_saving = self.for_saving
        return model

    def connect(self, module: nn.Module) -> None:
        """Name the module that the next run of a Trainer is about."""
        self.connected.release()
        self.connected.is_connected = False
        self.connected = self._unprepared(module)
        self.connected.is_connected = True

    def place(self, module: nn.Module, training: bool, moves: bool) -> ParallelModel:
        """Prepare a module for a loop of the user's."""
        model = self._unprepared(module)
        model.moves = moves
        self._others.append(model)
        try:
            model.prepare(training)
        except BaseException:
            self.forget(model)
            raise
        return model

    def forget(self, model: ParallelModel) -> None:
        """Let go of one that is no longer in use."""
        self._others = [each for each in self._others if each is not model]

    def forget_others(self) -> None:
        """At the end of a run."""
        self._others = []

    def of(self, module: nn.Module) -> ParallelModel:
        """That of a module or of its wrapper. One that is no part of this run is taken as it is."""
        for model in self:
            if model.wrapper is module:
                return model
        module = unwrapped(module)
        for model in self:
            if model.module is module:
                return model
        return self._unprepared(module)

    def reshard(self) -> None:
        """Free all gathered parameters."""
        for model in self:
            model.reshard()

    @contextmanager
    def saving_full_tensors(self) -> Iterator[None]:
        """The context in which each node's first rank gets full tensors, even if checkpoints are sharded."""
        before = self._wants_full_tensors
        self._wants_full_tensors = True
        try:
            yield
        finally:
            self._wants_full_tensors = before

    def for_saving(self, tensor: Tensor) -> Tensor:
        """A tensor as it goes into this rank's checkpoint. Every rank has to call this."""
        plan = self.connected.plan
        ranks = self._strategy.ranks
        if not plan.is_sharded or (plan.saves_shards and not self._wants_full_tensors):
            return tensor
        if not is_partial(tensor):
            return tensor.cpu()  # with the rest, or `load_from_checkpoint` would put the whole model on one GPU
        full = gather_whole(tensor)
        keeps = ranks.rank == 0 or (self._wants_full_tensors and ranks.local_rank == 0)
        return full.cpu() if keeps else full.to("meta")
