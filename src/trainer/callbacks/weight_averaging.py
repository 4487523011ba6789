"""Keeping a running average of the weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_swa_avg_fn

from ...errors import MisconfigurationException
from ...integrations.dtensor import local_part
from ...integrations.tensors import foreach_lerp_
from ...plugins.transfer import move_data_to_device
from ...utils.keywords import takes_keywords
from ...utils.messages import rank_zero_warn
from ...weights.state_dicts import clean_state_dict, load_clean_state_dict
from .callback import Callback
from .run_queries import copy_of, for_saving, is_sharded, require_known_sharding

if TYPE_CHECKING:
    from ..module import LightningModule
    from ..trainer import Trainer


def _copy_of_state(module: nn.Module, device: Any) -> dict[str, Any]:
    return {
        name: copy_of(value, device) if isinstance(value, torch.Tensor) else value
        for name, value in clean_state_dict(module).items()
    }


class _Shards(nn.Module):
    """This rank's parts of a module's parameters and buffers, in order. A sharded module cannot itself be copied."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        for index, parameter in enumerate(module.parameters()):
            self.register_parameter(f"parameter_{index}", nn.Parameter(local_part(parameter).detach(), False))
        for index, buffer in enumerate(module.buffers()):
            self.register_buffer(f"buffer_{index}", local_part(buffer).detach())


@torch.no_grad()
def _copy_parts(source: nn.Module, target: nn.Module) -> None:
    sources, targets = ((*each.parameters(), *each.buffers()) for each in (source, target))
    for values, tensor in zip(sources, targets, strict=True):
        local_part(tensor).copy_(local_part(values))


class _Average(AveragedModel):
    """torch's, with an update that does not read `n_averaged` from the device."""

    count = 0
    """`n_averaged`, on the host."""

    @torch.no_grad()
    def update_parameters(self, model: nn.Module) -> None:
        alike: dict[Any, list[Any]] = defaultdict(list)
        for kind in ("parameters", "buffers"):
            parts = map(local_part, getattr(model, kind)())
            for average, current in zip(getattr(self.module, kind)(), parts, strict=False):
                if self.count and (self.use_buffers or kind == "parameters"):
                    alike[average.device, average.dtype].append((average, current.to(average.device)))
                else:
                    average.copy_(current)
        for (device, dtype), pairs in alike.items():
            averages, currents = map(list, zip(*pairs, strict=True))
            count = self.n_averaged.to(device)
            if self.multi_avg_fn is not None:
                self.multi_avg_fn(averages, currents, count)
            elif self.avg_fn is None and device.type == "cuda" and dtype.is_floating_point:
                foreach_lerp_(averages, currents, 1 / (self.count + 1))
            else:
                combine = self.avg_fn or get_swa_avg_fn()
                for average, current in pairs:
                    average.copy_(combine(average, current, count))
        self.n_averaged += 1
        self.count += 1


class WeightAveraging(Callback):
    """Averages the weights during training, validates the average, and leaves it in the module at the end.

    A checkpoint's `state_dict` is the average, and its `current_model_state` the weights that training goes on with.
    Where weights are sharded, each rank averages its own parts, and those are what `avg_fn` is given.

    Args:
        device: Where the average is kept. By default with the module.
        use_buffers: Whether buffers are averaged too, rather than copied.
        kwargs: For `torch.optim.swa_utils.AveragedModel`, such as `avg_fn`. By default all updates weigh the same.
    """

    @takes_keywords(dict.fromkeys(["avg_fn", "multi_avg_fn"], Callable[..., Any] | None))
    def __init__(self, device: torch.device | str | int | None = None, use_buffers: bool = True, **kwargs: Any) -> None:
        self._device = device
        self._use_buffers = use_buffers
        self._kwargs = kwargs
        self._average_model: _Average | None = None
        self._latest_update_step = 0
        self._set_aside: dict[str, Any] | None = None  # the trained weights, while the module holds the average
        self._saved: dict[str, Any] | None = None

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        """Whether to update after this optimizer step, or this epoch. One of the two is given, counted from 0."""
        return step_idx is not None

    def state_dict(self) -> dict[str, Any]:
        return {"latest_update_step": self._latest_update_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._latest_update_step = state_dict["latest_update_step"]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        require_known_sharding(self, pl_module)
        averaged = _Shards(pl_module) if is_sharded(pl_module) else pl_module
        device: Any = self._device
        if device is None:  # offloaded shards are on the host
            is_offloaded = averaged is not pl_module and any(part.is_cpu for part in averaged.parameters())
            device = "cpu" if is_offloaded else pl_module.device
        average = self._average_model = _Average(averaged, device, use_buffers=self._use_buffers, **self._kwargs)
        average.requires_grad_(False)
        if self._saved is not None:
            if averaged is pl_module:  # shards were copied from the module, which has loaded the average
                load_clean_state_dict(average.module, self._saved["state_dict"], pl_module._loads_strictly)
            average.count = int(self._saved["averaging_state"]["n_averaged"])
            average.n_averaged.fill_(average.count)
            trainer.strategy.placed.load_state_dict(self._saved["current_model_state"], pl_module._loads_strictly)
        self._latest_update_step = trainer.global_step
        self._saved = None
        self._set_aside = None

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step > self._latest_update_step:
            self._latest_update_step = trainer.global_step
            if self._average_model is not None and self.should_update(step_idx=trainer.global_step - 1):
                self._average_model.update_parameters(pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_whole = not trainer.fit_loop.progress.was_cut_short  # or else a resumed run would count the epoch again
        if self._average_model is not None and is_whole and self.should_update(epoch_idx=trainer.current_epoch):
            self._average_model.update_parameters(pl_module)

    def _put_average_in(self, module: LightningModule) -> None:
        average = self._average_model
        if average is not None and average.count and self._set_aside is None:
            strategy = module.trainer.strategy
            if (
                strategy.ranks.is_distributed
                and strategy.plan.syncs_buffers
                and (buffers := list(average.module.buffers()))
            ):
                # Each rank has statistics of its own. Rank zero's are the ones that are saved, so they are judged.
                of_rank_zero = strategy.broadcast([buffer.cpu() for buffer in buffers])
                for buffer, values in zip(buffers, of_rank_zero, strict=True):
                    buffer.copy_(values)
            self._set_aside = _copy_of_state(module, next(average.module.parameters()).device)
            if isinstance(average.module, _Shards):
                _copy_parts(average.module, module)
            else:
                load_clean_state_dict(module, clean_state_dict(average.module), True)

    def _take_average_out(self, module: LightningModule) -> None:
        if self._set_aside is not None:
            module.trainer.strategy.placed.load_state_dict(self._set_aside, True)
            self._set_aside = None

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._put_average_in(pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._take_average_out(pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._put_average_in(pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._leave_device()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._leave_device()

    def _leave_device(self) -> None:
        if self._average_model is not None:
            self._average_model.cpu()
        self._set_aside = move_data_to_device(self._set_aside, "cpu")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if (average := self._average_model) is None:
            return
        checkpoint["current_model_state"] = for_saving(trainer, self._set_aside) or checkpoint["state_dict"]
        checkpoint["averaging_state"] = {"n_averaged": average.n_averaged.clone()}
        self.save_average(trainer, pl_module, checkpoint)

    def save_average(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Make the average the checkpoint's `state_dict`. All ranks have to call this."""
        average = self._average_model
        if average is None or not average.count or self._set_aside is not None:
            return
        if not isinstance(average.module, _Shards):
            checkpoint["state_dict"] = clean_state_dict(average.module)
            return
        self._put_average_in(pl_module)  # only the module knows the names and the layout of its state
        state = _copy_of_state(pl_module, "cpu")
        self._take_average_out(pl_module)
        checkpoint["state_dict"] = for_saving(trainer, state)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and "current_model_state" in checkpoint:
            self._saved = {key: checkpoint[key] for key in ("state_dict", "current_model_state", "averaging_state")}
        elif trainer.state.fn == "fit":
            rank_zero_warn(f"The checkpoint was saved without {type(self).__name__}, so the average starts anew.")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_average_model": None, "_set_aside": None}


class _ExponentialAverage:
    """torch's `avg_fn` for a decay, in a form that spawned ranks can be sent."""

    def __init__(self, decay: float) -> None:
        self.decay = decay

    def __call__(self, average: torch.Tensor, current: torch.Tensor, count: Any) -> Any:
        return get_ema_avg_fn(self.decay)(average, current, count)


class EMAWeightAveraging(WeightAveraging):
    """An exponential moving average of the weights.

    Args:
        device: Where the average is kept. By default with the module.
        use_buffers: Whether buffers are averaged too, rather than copied.
        decay: How much of the average each update keeps.
        update_every_n_steps: The optimizer steps between updates, or 0 for no updates by step.
        update_starting_at_step: The first step that may update.
        update_starting_at_epoch: From this epoch on, each epoch's end updates too.
        kwargs: For `torch.optim.swa_utils.AveragedModel`.
    """

    def __init__(
        self,
        device: torch.device | str | int | None = None,
        use_buffers: bool = True,
        decay: float = 0.999,
        update_every_n_steps: int = 1,
        update_starting_at_step: int | None = None,
        update_starting_at_epoch: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not 0 <= decay <= 1:
            raise MisconfigurationException(f"decay={decay!r} must be between 0 and 1, such as 0.999.")
        super().__init__(device, use_buffers, avg_fn=_ExponentialAverage(decay), **kwargs)
        self.update_every_n_steps = update_every_n_steps
        self.update_starting_at_step = update_starting_at_step
        self.update_starting_at_epoch = update_starting_at_epoch

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        if step_idx is not None:
            every = self.update_every_n_steps
            return every > 0 and step_idx >= (self.update_starting_at_step or 0) and step_idx % every == 0
        first = self.update_starting_at_epoch
        return epoch_idx is not None and first is not None and epoch_idx >= first
