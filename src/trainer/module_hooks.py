"""The hooks of `LightningModule` and `LightningDataModule`. Overriding any of them is optional."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..errors import MisconfigurationException
from ..plugins.transfer import move_data_to_device
from ..utils import slicing


class DataHooks:
    """The hooks that provide data and bring it to the device."""

    prepare_data_per_node = True
    """Whether `prepare_data` runs once on each node, rather than once in all."""

    allow_zero_length_dataloader_with_multiple_devices = False
    """Kept for code that sets it: an evaluation loader may always be empty on some ranks."""

    allow_inexact_resume = False
    """Whether a run may resume although samples will then be lost, repeated, or moved into the validation data."""

    def prepare_data(self) -> None:
        """Download or convert data. It runs in one process, so it should write files and not set attributes."""

    def setup(self, stage: str) -> None:
        """Called in every process at the start of `"fit"`, `"validate"`, `"test"` or `"predict"`."""

    def teardown(self, stage: str) -> None:
        """Called in every process at the end of `"fit"`, `"validate"`, `"test"` or `"predict"`."""

    def train_dataloader(self) -> Any:
        """Return the training data: an iterable of batches, or a list or dict of such iterables."""
        raise self._missing("train_dataloader")

    def val_dataloader(self) -> Any:
        """Return the validation data: an iterable of batches, or a list or dict of such iterables."""
        raise self._missing("val_dataloader")

    def test_dataloader(self) -> Any:
        """Return the test data: an iterable of batches, or a list or dict of such iterables."""
        raise self._missing("test_dataloader")

    def predict_dataloader(self) -> Any:
        """Return the prediction data: an iterable of batches, or a list or dict of such iterables."""
        raise self._missing("predict_dataloader")

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Return the batch, changed as needed before it goes to the device."""
        return batch

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Return the batch on `device`. Override it for batches of a class that has no `to` method."""
        return move_data_to_device(batch, device)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Return the batch, changed as needed on the device."""
        return batch

    def count_samples(self, batch: Any) -> int:
        """Under `micro_batch_size`, return the number of samples in a training batch."""
        return slicing.count_samples(batch)

    def slice_batch(self, batch: Any, start: int, stop: int) -> Any:
        """Under `micro_batch_size`, return a batch of the samples from `start` up to, but not including, `stop`."""
        return slicing.slice_batch(batch, start, stop)

    def _missing(self, hook: str) -> MisconfigurationException:
        return MisconfigurationException(
            f"{type(self).__name__} has no {hook}(). Define it, or pass the data to the Trainer's method."
        )


class CheckpointHooks:
    """The hooks that add to a checkpoint and read from one."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Called with a checkpoint before it is written. It may be changed."""

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Called with a checkpoint before its weights are loaded. It may be changed."""


class ModelHooks:
    """The hooks that the loops call on a module."""

    if TYPE_CHECKING:
        eval: Any
        train: Any
        zero_grad: Any

    def configure_model(self) -> None:
        """Build large layers here, on the strategy's device and in its dtype. It may be called more than once."""

    def on_fit_start(self) -> None:
        """Called when `fit` has set everything up, before the sanity check."""

    def on_fit_end(self) -> None:
        """Called when `fit` is over, before `teardown`."""

    def on_train_start(self) -> None:
        """Called before the first training epoch, after the sanity check."""

    def on_train_end(self) -> None:
        """Called after the last training epoch."""

    def on_train_epoch_start(self) -> None:
        """Called before each training epoch, and again when a run resumes inside one."""

    def on_train_epoch_end(self) -> None:
        """Called after each training epoch, when its metrics are in `trainer.callback_metrics`."""

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        """Called before each training batch. Returning -1 ends the epoch."""
        return None

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        """Called after each training batch, with what `training_step` returned."""

    def on_before_zero_grad(self, optimizer: Optimizer) -> None:
        """Called before the gradients are cleared."""

    def on_before_backward(self, loss: Tensor) -> None:
        """Called before each backward pass, with the scaled loss."""

    def on_after_backward(self) -> None:
        """Called after each backward pass, while the gradients are still scaled."""

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Called before each update, with the gradients unscaled and not yet clipped."""

    def on_validation_start(self) -> None:
        """Called when a validation pass begins."""

    def on_validation_end(self) -> None:
        """Called when a validation pass is over."""

    def on_validation_epoch_start(self) -> None:
        """Called before the first validation batch."""

    def on_validation_epoch_end(self) -> None:
        """Called after the last validation batch."""

    def on_validation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Called before each validation batch."""

    def on_validation_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Called after each validation batch, with what `validation_step` returned."""

    def on_test_start(self) -> None:
        """Called when a test pass begins."""

    def on_test_end(self) -> None:
        """Called when a test pass is over."""

    def on_test_epoch_start(self) -> None:
        """Called before the first test batch."""

    def on_test_epoch_end(self) -> None:
        """Called after the last test batch."""

    def on_test_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Called before each test batch."""

    def on_test_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Called after each test batch, with what `test_step` returned."""

    def on_predict_start(self) -> None:
        """Called when a prediction pass begins."""

    def on_predict_end(self) -> None:
        """Called when a prediction pass is over."""

    def on_predict_epoch_start(self) -> None:
        """Called before the first prediction batch."""

    def on_predict_epoch_end(self) -> None:
        """Called after the last prediction batch."""

    def on_predict_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Called before each prediction batch."""

    def on_predict_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Called after each prediction batch, with what `predict_step` returned."""

    def on_validation_model_zero_grad(self) -> None:
        """Free the gradients before validation, unless they are still being accumulated."""
        self.zero_grad()

    def on_validation_model_eval(self) -> None:
        """Switch to evaluation mode for validation."""
        self.eval()

    def on_validation_model_train(self) -> None:
        """Called after validation. Unless this is overridden, each submodule gets back the mode it had."""
        self.train()

    def on_test_model_eval(self) -> None:
        """Switch to evaluation mode for testing."""
        self.eval()

    def on_test_model_train(self) -> None:
        """Called after testing. Unless this is overridden, each submodule gets back the mode it had."""
        self.train()

    def on_predict_model_eval(self) -> None:
        """Switch to evaluation mode for prediction."""
        self.eval()
