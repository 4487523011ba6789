"""Whether a training step does the same on the host each time. Nothing here needs CUDA."""

import pickle
import random
from typing import Any

import numpy as np
import torch
from torch import nn

from ...utils.random_state import generator_state
from ..run.hooks import is_ours, positional_range
from ..run.run import Run
from .arguments import ArgumentSearch
from .obstacle import Authors, Obstacle, Place
from .reach import Reach

_HOOKS_INSIDE = (
    *("on_before_zero_grad", "optimizer_zero_grad", "on_before_backward", "backward", "on_after_backward"),
    *("on_before_optimizer_step", "configure_gradient_clipping", "optimizer_step"),
)
_HOOKS_BETWEEN = (
    *("on_train_batch_start", "on_train_batch_end", "on_train_epoch_start", "on_train_epoch_end"),
    *("save_after_batch", "lr_scheduler_step"),
)
_GLOBAL_HOOKS = ("_global_forward_hooks", "_global_forward_pre_hooks", "_global_backward_hooks")
_OF_STRATEGY = (
    "training_step",
    "run_step",
    "enter_wrapper",
    "block_backward_sync",
    "join_backward",
    "clip_gradients",
    "forward_backward",
    "sync_gradients",
    "backward",
    "optimizer_step",
)
_OF_PRECISION = (
    *("forward_context", "autocast_context_manager", "convert_output", "pre_backward", "backward", "post_backward"),
    *("unscale_gradients", "main_params", "clip_gradients", "clip_grad_by_norm", "clip_grad_by_value"),
    "optimizer_step",
)
_FLAGS = ("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm")
_IN_A_BUFFER = "Keep the value in a buffer, and set it in place in on_train_batch_start, as with buffer.fill_(value)."
_IN_PLACE = "Update the tensor in place, as with copy_ or lerp_."
_AT_BATCH_END = "Move that to on_train_batch_end, which gets what training_step returns."
_MOVING = {
    "global_step": _IN_A_BUFFER,
    "fit_loop": _IN_A_BUFFER,
    **dict.fromkeys(("callback_metrics", "logged_metrics", "progress_bar_metrics"), _AT_BATCH_END),
}
_HOST_ONLY = ("synchronize", "empty_cache", "manual_seed", "seed_everything", "log_metrics")


class Analysis:
    """The host state that the step depends on, as it is now.

    Args:
        run: One that is training under automatic optimization.
        fed: The parameter groups whose learning rate reaches a graph as a tensor.

    Raises:
        Obstacle: The step's code alone shows that it cannot be replayed.
    """

    def __init__(self, run: Run, fed: list[dict[str, Any]]) -> None:
        self._run = run
        trainer = run.hooks.trainer
        module = run.module
        self.authors = Authors(module)
        _ = module.hparams  # made on first use, or else by the first checkpoint, which would then cost all graphs
        roots = [("self", module), ("training_step", module.training_step), *self._listeners(_HOOKS_INSIDE)]
        roots += [("optimizer", trainer.optimizers[0]), ("scaler", trainer.scaler), ("trainer.model", trainer.model)]
        roots += [(name, getattr(nn.modules.module, name)) for name in _GLOBAL_HOOKS]
        self.reach = Reach(trainer, [*roots, *self._plugin_methods()], self._check_arguments(), fed)
        self.change = self.reach.guards.change
        for flag in _FLAGS:
            self.reach.guards.attribute(f"trainer.{flag}", trainer, flag)
        self._check_names()
        self._between = Reach(trainer, self._listeners(_HOOKS_BETWEEN), set(), []).mentions

    @property
    def may_keep_gradients(self) -> bool:
        """Whether a hook between two steps looks at gradients."""
        return "grad" in self._between

    def _listeners(self, hooks: tuple[str, ...]) -> list[tuple[str, Any]]:
        return [(name, listener) for name in hooks for listener in self._run.hooks.everyone(name)]

    def _plugin_methods(self) -> list[tuple[str, Any]]:
        """Those of the user's own strategy and precision that run inside a step."""
        owners = {"strategy": _OF_STRATEGY, "precision_plugin": _OF_PRECISION}
        methods = [
            (f"trainer.{owner}", getattr(getattr(self._run.hooks.trainer, owner), name, None))
            for owner, names in owners.items()
            for name in names
        ]
        return [(path, method) for path, method in methods if method is not None and not is_ours(method)]

    def _check_arguments(self) -> set[str]:
        """Refuse a use of `batch_idx`. Returns the Trainer's attributes that come in as arguments and are used."""
        module = self._run.module
        search = ArgumentSearch(self.authors)
        take_both = [module.optimizer_step, module.optimizer_zero_grad]
        for method in [module.training_step] * (positional_range(module.training_step)[1] > 1) + take_both:
            if place := search.first_use(method, 1):
                raise Obstacle("it uses batch_idx", _IN_A_BUFFER, place)
        return {"current_epoch" for method in take_both if search.first_use(method, 0)}

    def _check_names(self) -> None:
        mentions = self.reach.mentions
        for name, advice in _MOVING.items():
            if name in mentions.in_code:
                raise Obstacle(f"it uses {name}", advice, self._place(name))
        uses_logger = "logger" in mentions.in_code or "loggers" in mentions.in_code
        for name in (*_HOST_ONLY, *["experiment"] * uses_logger):
            if name in mentions.in_code and (place := mentions.place(name)):
                raise Obstacle(f"it uses {name}, which only acts on the host", _AT_BATCH_END, place)
        for path in self.reach.unguardable:
            advice = "Move that to on_train_batch_start or on_train_batch_end, and take all data from the batch."
            raise Obstacle(f"it uses {path}, which is a clock, a file or an iterator", advice, self._place(path))
        for path in self.reach.too_large:
            cause = f"it uses {path}, which is more data on the host than can be checked before each replay"
            advice = "Keep it on the device with register_buffer, or copy what the step needs of it to an attribute."
            raise Obstacle(cause, advice, self._place(path))

    def _place(self, path: str) -> Place | None:
        return self.reach.mentions.place(path) or Place.of(self._run.module.training_step)

    def random_states(self) -> dict[str, bytes]:
        """The states of Python's and NumPy's generators. Draws from torch's show in a trace."""
        generators = {**self.reach.generators, "random": random, "np.random": np.random}
        return {
            path: pickle.dumps(generator_state(generator))
            for path, generator in generators.items()
            if not isinstance(generator, torch.Generator)
        }

    def draw_since(self, before: dict[str, bytes]) -> Obstacle | None:
        """An obstacle if random numbers were drawn on the host since `random_states` returned `before`."""
        for path, state in self.random_states().items():
            if state != before[path]:
                advice = "Draw them with torch on the device, or in the data set or on_train_batch_start."
                return Obstacle(f"it draws random numbers on the host, from {path}", advice, self._place(path))
        return None

    def changed_inside(self, path: str) -> Obstacle:
        """The obstacle for state that the step itself changes."""
        advice = f"{_AT_BATCH_END} A tensor on the device can also be updated in place."
        if path.startswith("optimizer"):
            advice = "Use Adam, AdamW or SGD, or build the optimizer with capturable=True."
        elif path.endswith(".data"):
            advice = _IN_PLACE
        elif path.endswith(".weight"):
            advice = "For weight_norm and spectral_norm, use those of torch.nn.utils.parametrizations."
        return Obstacle(f"it changes {path} on the host", advice, self._place(path))

    def changed_between(self, path: str) -> Obstacle:
        """The obstacle for state that something else changes too often."""
        advice = _IN_PLACE if path.endswith(".data") else _IN_A_BUFFER
        place = self._between.place(path) or self.reach.mentions.place(path)
        if path.startswith(("optimizer", "trainer.lr_scheduler_configs")):
            advice = (
                "Only the learning rate of Adam, AdamW and SGD can change freely, and only if the step does not read "
                "it. Give OneCycleLR or CyclicLR cycle_momentum=False, and log the rate with LearningRateMonitor."
            )
            place = place or Place.of(self._run.module.configure_optimizers)
        cause = f"it depends on {path}, which changes too often to capture again each time"
        return Obstacle(cause, advice, place or self._place(path))
