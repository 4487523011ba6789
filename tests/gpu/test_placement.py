"""Which device things are on: against Lightning, in spawned and forked ranks, and after a failure."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import kit
import pretend_cuda
import pytest
import torch
from gpu_kit import allocated, devices_of, in_new_process, opened_gpus
from matrix_axes import IS_FULL
from strategy_kit import QUIET, Net, fit, ranks
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.accelerators import MPSAccelerator
from fulmen.callbacks import EMAWeightAveraging, LambdaCallback, StochasticWeightAveraging
from fulmen.plugins import AsyncCheckpointIO, TorchCheckpointIO
from fulmen.strategies import DDPStrategy


def places_in(package):
    """Where a script on the last GPU finds each thing."""
    library, plugins = importlib.import_module(package), importlib.import_module(f"{package}.plugins")

    class Module(library.LightningModule):
        def __init__(self):
            super().__init__()
            found.setdefault("in __init__", self.device)
            self.layer = nn.Linear(5, 1)

        def forward(self, rows):
            return self.layer(rows)

        def training_step(self, rows, batch_idx):
            self.log("loss", loss := self(rows).square().mean(), on_epoch=True)
            return loss

        def validation_step(self, rows, batch_idx):
            self.log("val", self(rows).mean())

        def on_train_end(self):
            found["at the end of training"] = places(self)

        def on_fit_end(self):
            found["in on_fit_end"] = places(self)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def places(module):
        trainer = module.trainer
        held = [module, trainer.callback_metrics, trainer.logged_metrics, trainer.optimizers[0].state_dict()]
        return module.device, *map(devices_of, held)

    data, everything = DataLoader(kit.rows(4), 2), {}
    for variant in ("plain", "asynchronous", "averaged"):
        found = everything[variant] = {}
        saver = library.callbacks.ModelCheckpoint(f"{package}/{variant}")
        trainer = library.Trainer(
            **QUIET | {"enable_checkpointing": True},
            devices=[torch.cuda.device_count() - 1],
            max_epochs=1,
            callbacks=[saver, *[library.callbacks.EMAWeightAveraging()] * (variant == "averaged")],
            plugins=[plugins.AsyncCheckpointIO()] * (variant == "asynchronous"),
        )
        with trainer.init_module():
            module = Module()
        found["built"] = module.device, module.on_gpu, devices_of(module), module.double().float().device
        trainer.fit(module, data, data)
        found["after fit"] = places(module)
        trainer.validate(module, data, verbose=False)
        found["after validate"] = module.device, devices_of(trainer.callback_metrics)
        found["predictions"] = devices_of(trainer.predict(module, data))
        for location in (None, "cpu"):
            loaded = Module.load_from_checkpoint(saver.best_model_path, map_location=location)
            found[f"loaded to {location}"] = loaded.device, devices_of(loaded)
        with torch.device("meta"):
            found["on meta"] = Module().device, Module().half().device
    return everything


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")
def test_everything_is_where_lightning_puts_it():
    pytest.importorskip("lightning")
    expected = in_new_process(places_in, "lightning.pytorch")
    assert expected["plain"]["built"][0].type == "cuda"
    for variant, found in in_new_process(places_in, "fulmen").items():
        assert found == expected[variant], variant


def test_a_module_from_the_meta_device_follows_the_weights_that_it_is_given():
    with torch.device("meta"):
        module, emptied = kit.Regression(), kit.Regression()
    module.load_state_dict(kit.Regression().state_dict(), assign=True)
    assert module.device == emptied.to_empty(device="cpu").device == torch.device("cpu")


class OnOwnGPU(kit.OneWeight):
    def on_train_end(self):
        assert opened_gpus() == [self.local_rank] and self.device == torch.device("cuda", self.local_rank)


def fit_in_notebook():
    assert torch.cuda.is_available()  # the first cell of many a notebook
    trainer = kit.trainer(accelerator="cuda", devices=2, strategy="ddp_notebook", precision="16-mixed")
    with trainer.init_module():
        module = OnOwnGPU()
    trainer.fit(module, kit.batches(0.25, 0.5))
    return module.applied


def spawn_from_gpu_zero():
    module = OnOwnGPU().cuda()
    strategy = DDPStrategy(start_method="forkserver")
    kit.trainer(accelerator="cuda", devices=2, strategy=strategy).fit(module, kit.batches(0.25, 0.5))
    return module.applied


@pytest.mark.gpu(count=2)
def test_a_notebook_can_look_for_gpus_build_a_module_and_scale_the_loss_before_it_forks():
    assert in_new_process(fit_in_notebook) == 0.75


@pytest.mark.gpu(count=2)
def test_spawned_ranks_get_a_module_from_gpu_zero_on_their_own():
    assert spawn_from_gpu_zero() == 0.75


class NotingIO(TorchCheckpointIO):
    def remove_checkpoint(self, path):
        self.gpu = torch.cuda.current_device()


@pytest.mark.gpu(count=2)
@ranks(2)
def test_objects_and_background_writes_stay_on_the_ranks_gpu():
    trainer = fit(Net(), "fsdp_shards", 2, accelerator="cuda", plugins=[AsyncCheckpointIO(writer := NotingIO())])
    strategy, rank, own = trainer.strategy, trainer.global_rank, trainer.strategy.root_device
    trainer.save_checkpoint("shards")
    strategy.checkpoint_io.remove_checkpoint("shards")
    strategy.checkpoint_io.teardown()
    assert writer.gpu == rank

    sent = {"rank": torch.tensor([rank], device=own)}
    everyones = [{"rank": torch.tensor([each], device=own)} for each in range(2)]
    torch.testing.assert_close(strategy.broadcast(sent), everyones[0])
    torch.testing.assert_close(strategy.ranks.all_gather_object(sent), everyones)
    torch.testing.assert_close(strategy.ranks.gather_object(sent), everyones[rank:])
    assert opened_gpus() == [rank]


@pytest.mark.gpu
@ranks(2)
def test_a_run_on_the_cpu_opens_no_gpu():
    for plugins in ([], [AsyncCheckpointIO()]):
        fit(Net(), "fsdp_shards", 2, plugins=plugins).save_checkpoint("shards")
    assert Path("shards").is_dir() and not torch.cuda.is_initialized()


def fail_in_the_second_epoch(averaging):
    def fail(trainer, *_):
        if trainer.global_step == 6:
            raise ZeroDivisionError

    callbacks = [averaging, LambdaCallback(on_train_batch_end=fail)]
    trainer = kit.trainer(accelerator="cuda", devices=1, max_epochs=2, precision="16-mixed", callbacks=callbacks)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(module := kit.Regression())
    return devices_of([trainer.callback_metrics, trainer.logged_metrics]) | devices_of(module), allocated()


@pytest.mark.gpu
@pytest.mark.parametrize("averaging", [EMAWeightAveraging(), StochasticWeightAveraging(0.1, 1, device=None)])
def test_a_run_that_fails_leaves_the_gpu_too(averaging):
    assert in_new_process(fail_in_the_second_epoch, averaging) == ({"cpu"}, 0)


def first_example():
    return re.search(r"(?ms)^```python\n(.*?)^```", (Path(__file__).parents[2] / "README.md").read_text())[1]


@pytest.mark.long(but_for=["1"])
@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 2, *[8] * IS_FULL])
def test_the_readmes_example_uses_the_gpus_that_there_are(count):
    if pretend_cuda.is_on():
        os.environ["PRETEND_GPUS"] = str(count)
    elif torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or "0,1,2,3,4,5,6,7"
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:count])
    report = "    trainer.print('ran on', trainer.world_size, trainer.strategy.root_device, trainer.global_step)\n"
    Path("example.py").write_text(first_example() + report)
    result = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert f"ran on {count} cuda:0 {3 * 1024 // 32 // count}" in result.stdout


def test_the_readmes_example_asks_for_nothing_that_a_mac_lacks(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(L.Trainer, "fit", lambda *_: None)  # there is no such device here to run on
    exec(first_example(), names := {"__name__": "__main__"})
    assert (names["trainer"].strategy.root_device.type, names["trainer"].precision) == ("mps", "32-true")
