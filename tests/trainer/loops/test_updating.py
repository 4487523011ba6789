"""Whoever watches an optimizer's step sees it, although the Trainer leaves out torch's wrapper while nobody does."""

import warnings
from contextlib import ExitStack
from unittest import mock

import kit
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook


def patched(owner, seen):
    original = owner.step
    return mock.patch.object(owner, "step", lambda *args, **kwargs: (seen(), original(*args, **kwargs)))


WATCHERS = {
    "pre hook": lambda optimizer, seen: optimizer.register_step_pre_hook(seen),
    "post hook": lambda optimizer, seen: optimizer.register_step_post_hook(seen),
    "global pre hook": lambda optimizer, seen: register_optimizer_step_pre_hook(seen),
    "global post hook": lambda optimizer, seen: register_optimizer_step_post_hook(seen),
    "patched object": patched,
    "patched class": lambda optimizer, seen: patched(type(optimizer), seen),
}


@pytest.mark.parametrize("start", [0, 2], ids=["from the start", "from the third step"])
@pytest.mark.parametrize("name", WATCHERS)
def test_hooks_and_patches_see_each_step(name, start):
    class Watched(kit.OneWeight):
        def configure_optimizers(self):
            return self.watch(super().configure_optimizers(), 0)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.watch(self.trainer.optimizers[0], batch_idx + 1)

        def watch(self, optimizer, step):
            if step == start:
                stack.enter_context(WATCHERS[name](optimizer, lambda *args: steps.append(self.global_step)))
            return optimizer

    steps = []
    with ExitStack() as stack:
        kit.trainer().fit(model := Watched(), kit.numbers(1, 2, 3, 4))
    assert steps == list(range(start, 4)) and model.applied == 10


def test_torchs_profiler_sees_each_step():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        kit.trainer().fit(kit.OneWeight(), kit.numbers(1, 2, 3))
    assert [event.name for event in profile.events()].count("Optimizer.step#SGD.step") == 3


def test_without_them_no_label_is_made_and_a_scheduler_still_hears_of_the_step():
    class Scheduled(kit.OneWeight):
        def configure_optimizers(self):
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer := super().configure_optimizers(), 1, 0.5)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    with warnings.catch_warnings(), mock.patch("torch.autograd.profiler.record_function") as label:
        warnings.filterwarnings("error", "Detected call of")
        kit.trainer().fit(model := Scheduled(), kit.numbers(1, 2, 4))
    assert model.applied == 3 and "Optimizer.step" not in str(label.call_args_list)
