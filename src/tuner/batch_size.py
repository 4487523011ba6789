"""Finding the largest batch that fits into memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..data.source import length_of
from ..errors import MisconfigurationException
from ..trainer.callbacks.callback import Callback
from ..trainer.loops.evaluation import EvaluationPass
from ..trainer.loops.prediction import PredictionPass
from ..trainer.state.states import RunningStage
from ..utils.helpers import garbage_collection_cuda, is_oom_error
from ..utils.messages import rank_zero_info, rank_zero_warn, unknown_choice
from .trial import holders_of, new_optimizers, set_setting, trial

if TYPE_CHECKING:
    from ..trainer.module import LightningModule
    from ..trainer.trainer import Trainer

_DATA = {"fit": ["train", "val"], "validate": ["val"], "test": ["test"], "predict": ["predict"]}


class BatchSizeFinder(Callback):
    """Before a run, sets the batch size to the largest that fits into memory. A resumed run keeps that size.

    The loaders have to come from the module or the data module, and read the size from an attribute or hyperparameter.

    Args:
        mode: `"power"` doubles the size until it fails. `"binsearch"` then narrows it down.
        steps_per_trial: How many steps each size has to last.
        init_val: The first size.
        max_trials: How many sizes are tried at most.
        batch_arg_name: The attribute or hyperparameter that holds the size.
        margin: The fraction that `"binsearch"` stays below the size at which memory runs out.
        max_val: The largest size to try. The data set's length is a limit too.

    Attributes:
        optimal_batch_size: What the latest search found.
    """

    SUPPORTED_MODES = ("power", "binsearch")

    def __init__(
        self,
        mode: str = "power",
        steps_per_trial: int = 3,
        init_val: int = 2,
        max_trials: int = 25,
        batch_arg_name: str = "batch_size",
        margin: float = 0.05,
        max_val: int = 8192,
    ) -> None:
        if mode.lower() not in self.SUPPORTED_MODES:
            raise unknown_choice("mode", mode, self.SUPPORTED_MODES)
        if min(steps_per_trial, init_val, max_trials, max_val) < 1 or not 0 <= margin < 1:
            raise MisconfigurationException(
                "steps_per_trial, init_val, max_trials and max_val must be 1 or more, and margin from 0 to below 1."
            )
        self._mode = mode.lower()
        self._steps_per_trial = steps_per_trial
        self._init_val = init_val
        self._max_trials = max_trials
        self._batch_arg_name = batch_arg_name
        self._margin = margin
        self._max_val = max_val
        self.optimal_batch_size: int | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"batch_size": self.optimal_batch_size}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimal_batch_size = state_dict["batch_size"]

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if size := checkpoint.get("callbacks", {}).get(self.state_key, {}).get("batch_size"):
            set_setting(pl_module, self._batch_arg_name, size)  # before configure_optimizers can ask for the data

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.world_size > 1:
            raise MisconfigurationException(
                "The search for a batch size runs in one process: a rank that ran out of memory would leave the others "
                "waiting. Search with devices=1, and train with the result."
            )
        if not holders_of(pl_module, self._batch_arg_name):
            raise MisconfigurationException(
                f"Neither the module nor the data module has an attribute or hyperparameter {self._batch_arg_name!r}. "
                "Add one and build the loaders with it, or name it with batch_arg_name."
            )
        if trainer._current_run.data[_DATA[stage][0]].given is not None:
            raise MisconfigurationException(
                "The batch size of loaders that are passed to the Trainer cannot change. Return them from the module "
                "or a data module."
            )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path is None:
            self.scale_batch_size(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "validate":
            self.scale_batch_size(trainer, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.scale_batch_size(trainer, pl_module)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.scale_batch_size(trainer, pl_module)

    def scale_batch_size(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Search now. A subclass may call this from `on_train_epoch_start` too."""
        if trainer.fast_dev_run:
            rank_zero_warn("There is no search for a batch size under fast_dev_run.")
            return
        size = self.optimal_batch_size = self._search(trainer)
        set_setting(pl_module, self._batch_arg_name, size)
        rank_zero_info(f"The batch size is set to {size}.")
        _load_again(trainer)

    def _search(self, trainer: Trainer) -> int:
        fits = 0
        fails = None
        most = self._max_val
        size = min(self._init_val, most)
        for _ in range(self._max_trials):
            try:
                most = min(most, self._try(trainer, size) or most)
                fits = size
            except RuntimeError as error:
                if not is_oom_error(error) or size == 1:
                    raise
                fails = size
            if fails == size:  # only now is the exception gone, whose frames hold the batch
                garbage_collection_cuda()
            if fits >= most or (fits and fails and (self._mode == "power" or fails == fits + 1)):
                break
            size = min(2 * size, most) if fails is None else (fits + fails) // 2
        if not fits:
            raise MisconfigurationException(f"No batch size down to {fails} fits into memory. Lower init_val.")
        if fails and self._mode == "binsearch":
            return max(int(fits * (1 - self._margin)), 1)
        return min(fits, most)

    def _try(self, trainer: Trainer, size: int) -> int | None:
        """Run a few steps. Returns the length of the longest data set, if all have one."""
        fn = str(trainer.state.fn)
        kinds = _DATA[fn]
        set_setting(trainer.lightning_module, self._batch_arg_name, size)
        with trial(trainer, [], self._steps_per_trial, kinds) as run:
            feeds = run.data[kinds[0]].feeds or []
            if fn != "fit":
                for feed in feeds:
                    feed.set_limit(self._steps_per_trial)
            if fn == "fit":
                trainer.fit_loop.run()
            if fn == "predict":
                PredictionPass(run, keeps=False).run()
            elif fn != "fit" or trainer.enable_validation:
                EvaluationPass(run, RunningStage.TESTING if fn == "test" else RunningStage.VALIDATING).run(0)
        lengths = [length_of(getattr(source.loader, "dataset", None)) for feed in feeds for source in feed.sources]
        if lengths and all(lengths):
            return max(filter(None, lengths))
        return None


def _load_again(trainer: Trainer) -> None:
    """Have the run use loaders of the new size."""
    for kind in _DATA[str(trainer.state.fn)]:
        split = trainer._current_run.data[kind]
        running = split.feeds
        split.close()
        split.attach(split.given)
        if running and kind == "train" and trainer.fit_loop.progress.due:
            trainer.fit_loop.setup_data()
        elif running and trainer.state.fn != "fit":
            running[:] = split.load()  # the pass holds this list
            running[0].open()
    if trainer.state.fn == "fit" and not trainer.global_step:
        new_optimizers(trainer)  # a schedule may depend on the number of batches
