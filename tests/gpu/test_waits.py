"""The waits that docs/gpus.md lists, each counted, and the flags and callbacks that cause none."""

import copy
import datetime

import kit
import pytest
import torch
from gpu_kit import Waits, noting_waits
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

from fulmen.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint, SpikeDetection, WeightAveraging
from fulmen.utilities import grad_norm

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::UserWarning")]


class Module(kit.Regression):
    def __init__(self, fused=False, scheduler=None):
        super().__init__()
        self.fused, self.scheduler = fused, scheduler
        self.net.insert(1, nn.BatchNorm1d(8))

    def on_before_optimizer_step(self, optimizer):
        self.log_dict(grad_norm(self, 2))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, fused=self.fused)
        if self.scheduler is None:
            return optimizer
        return [optimizer], [{"scheduler": self.scheduler(optimizer), "interval": "step", "monitor": "loss"}]

    def train_dataloader(self):
        return DataLoader(kit.rows(24), 4)


def decay(optimizer):
    return ExponentialLR(optimizer, 0.9)


def waits_of_steps(module, callbacks=(), **flags):
    """The counts of waits that occur in the steps after the first."""
    kit.trainer(accelerator="cuda", devices=1, callbacks=[waits := Waits(), *callbacks], **flags).fit(module)
    return {len(places) for (stage, _, index), places in waits.of_batches.items() if stage == "train" and index}


def test_the_meter_sees_each_kind_of_wait():
    value = torch.ones(2, device="cuda")
    with noting_waits() as take:
        for wait in (value.tolist, value.cpu, value.nonzero, torch.ones(2).cuda, torch.cuda.synchronize):
            wait()
            assert take(), wait
        value.sum(), torch.ones(2).cuda(non_blocking=True)
        assert not take()


@pytest.mark.parametrize(
    "flags",
    [
        {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"},
        {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2},
        {"max_time": "00:01:00:00", "max_epochs": 1, "val_check_interval": "00:01:00:00"},
        {"barebones": True},
        {"deterministic": True, "benchmark": False},
        {"overfit_batches": 4},
        {"profiler": "advanced"},
        {"logger": True, "enable_progress_bar": True, "enable_model_summary": True, "enable_checkpointing": True},
        {"callbacks": [ModelCheckpoint(train_time_interval=datetime.timedelta(hours=1))]},
        {"callbacks": [EMAWeightAveraging(use_buffers=False)]},
    ],
    ids=lambda flags: next(iter(flags)),
)
def test_no_wait(flags):
    assert waits_of_steps(Module(scheduler=decay), **flags) == {0}


@pytest.mark.parametrize(
    ("count", "module", "flags"),
    [
        (0, {"fused": True}, {"precision": "16-mixed"}),
        (1, {}, {"precision": "16-mixed"}),
        (1, {"fused": True, "scheduler": decay}, {"precision": "16-mixed"}),
        (1, {"scheduler": ReduceLROnPlateau}, {}),
        (1, {}, {"callbacks": [SpikeDetection(rtol=1e3)]}),
        (9, {}, {"callbacks": [EMAWeightAveraging("cpu")]}),  # one for each parameter and buffer
    ],
)
def test_waits_that_stay(count, module, flags):
    assert waits_of_steps(Module(**module), **flags) == {count}


@pytest.mark.parametrize("flags", [{"profiler": "simple"}, {"detect_anomaly": True}], ids=str)
def test_tools_for_debugging_wait_in_every_step(flags):
    assert min(waits_of_steps(Module(), **flags)) > 0


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("options", [{}, {"avg_fn": get_ema_avg_fn(0.7)}, {"multi_avg_fn": get_ema_multi_avg_fn(0.7)}])
def test_an_average_equals_torchs_on_the_cpu_and_takes_no_wait(options, use_buffers):
    states = []  # noted without a wait
    note = LambdaCallback(on_train_batch_end=lambda _, module, *__: states.append(copy.deepcopy(module.state_dict())))
    module = Module()
    assert waits_of_steps(module, [note, WeightAveraging(use_buffers=use_buffers, **options)]) == {0}
    expected = AveragedModel(trained := Module(), use_buffers=use_buffers, **options)
    for state in states:
        trained.load_state_dict(state)
        expected.update_parameters(trained)
    kit.assert_same_weights(module, expected.module, 1e-6)
