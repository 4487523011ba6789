"""The transforms that every module goes through, and those for one that stays whole."""

from torch import nn

from .recompute.recomputing import start_recomputing, stop_recomputing
from .transform import Placement, Transform


class Convert(Transform):
    """Gives the module its dtype and its kinds of layers."""

    stage = "convert"

    def apply(self, training: bool) -> None:
        model = self.model
        model.module = model.wrapper = model.strategy.precision_plugin.convert_module(model.module)
        if training and model.plan.sync_batchnorm and model.ranks.is_distributed and not model.is_left_sharded:
            nn.SyncBatchNorm.convert_sync_batchnorm(model.module)


class Recompute(Transform):
    """Makes layers run again in the backward pass rather than keep their activations."""

    stage = "recompute"

    def __init__(self, model: Placement) -> None:
        super().__init__(model)
        self._layers: list[nn.Module] = []

    def apply(self, training: bool) -> None:
        model = self.model
        if model.sharded is None and training:
            self._layers = start_recomputing(model.module, model.plan.recompute)
        elif model.sharded is not None and not model.is_left_sharded:  # it lasts as long as the sharding does
            start_recomputing(model.module, model.plan.recompute)

    def release(self) -> None:
        stop_recomputing(self._layers)


class PlaceWhole(Transform):
    """Brings the module to the device, and lets the strategy wrap it."""

    stage = "shard"

    def apply(self, training: bool) -> None:
        self.model.to_device()
        self.model.wrapper = self.model.strategy.setup_module(self.model.module)
