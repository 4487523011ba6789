"""Strategies and plugins that were written for Lightning: their overrides are called, and its shards load."""

import os
import pickle
import warnings

import pytest
import torch
from strategy_kit import QUIET, ROWS, Net, assert_same_weights, batches_for, fit, make_trainer, plain_loop, ranks

from fulmen.errors import DamagedCheckpointError
from fulmen.plugins import AsyncCheckpointIO, TorchCheckpointIO
from fulmen.strategies import DDPStrategy, FSDPStrategy, SingleDeviceStrategy

pytestmark = pytest.mark.filterwarnings("ignore:There is a validation_step")


def overriding(base):
    """Its overrides cancel out, so training is right only if all are called."""

    class Own(base):
        def __init__(self):
            super().__init__()
            self.calls = set()

        def model_to_device(self):
            self.calls.add("moved")
            super().model_to_device()

        def process_dataloader(self, dataloader):
            return [-rows for rows in dataloader]

        def backward(self, closure_loss, optimizer, *args, **kwargs):
            assert optimizer is (self.optimizers[0] if self.lightning_module.automatic_optimization else None)
            return super().backward(closure_loss * 4, optimizer, *args, **kwargs)

        def optimizer_step(self, optimizer, closure, model=None, **kwargs):
            def quartered():
                loss = closure()
                for parameter in self.lightning_module.parameters():
                    parameter.grad /= 4
                return loss

            return super().optimizer_step(optimizer, quartered, model, **kwargs)

        def lightning_module_state_dict(self):
            return {f"own.{key}": value for key, value in super().lightning_module_state_dict().items()}

        def load_model_state_dict(self, checkpoint, strict=True):
            state = {key.removeprefix("own."): value for key, value in checkpoint["state_dict"].items()}
            super().load_model_state_dict({"state_dict": state}, strict)

        def optimizer_state(self, optimizer):
            return {**super().optimizer_state(optimizer), "own": True}

        def load_checkpoint(self, checkpoint_path, weights_only):
            self.calls.add(weights_only)
            return super().load_checkpoint(checkpoint_path, weights_only)

        def on_exception(self, exception):
            self.calls.add(str(exception))

    return Own


class WithBackward(Net):
    def backward(self, loss):
        self.has_run_backward = True
        loss.backward()


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, rows, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(rows))
        self.optimizers().step()


def check_overrides(base, devices):
    warnings.filterwarnings("error", ".*never calls")
    for kind in (Net, Manual, WithBackward):
        fit(kind(), overriding(base)(), devices, -ROWS).save_checkpoint("own.ckpt")
        saved = torch.load("own.ckpt")
        assert "own.head.bias" in saved["state_dict"] and saved["optimizer_states"][0]["own"]
        trainer = make_trainer(overriding(base)(), devices, max_epochs=2)
        trainer.fit(model := kind(), batches_for(trainer, -ROWS), ckpt_path="own.ckpt")
        assert_same_weights(model, plain_loop(Net(), epochs=2))
        assert trainer.strategy.calls == {"moved", None}
    assert model.has_run_backward
    model.on_train_start = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        fit(model, strategy := overriding(base)(), devices)
    assert "division by zero" in strategy.calls


def test_overrides_are_called_in_one_process():
    check_overrides(SingleDeviceStrategy, 1)


@ranks(2)
def test_overrides_are_called_on_ranks():
    check_overrides(DDPStrategy, 2)
    check_overrides(FSDPStrategy, 2)


def test_load_checkpoint_gets_weights_only_if_it_needs_it():
    class Needing(TorchCheckpointIO):
        def load_checkpoint(self, path, weights_only):
            return super().load_checkpoint(path, weights_only=weights_only)

    class Older(TorchCheckpointIO):
        def load_checkpoint(self, path):
            return super().load_checkpoint(path)

    fit(trained := Net(), "auto", 1).save_checkpoint("plain.ckpt")
    for plugin in (Needing(), Older(), AsyncCheckpointIO(Needing()), AsyncCheckpointIO(Older())):
        make_trainer("auto", 1, plugins=[plugin]).validate(model := Net(), [ROWS], "plain.ckpt", verbose=False)
        assert_same_weights(model, trained.state_dict(), 0)


def train_with_lightning(accelerator, optimizer):
    """Leaves a sharded folder after one epoch. Lightning's FSDP needs GPUs, and its other sharding does not."""
    import lightning.pytorch as theirs
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from torch.distributed.fsdp import fully_shard

    class Theirs(theirs.LightningModule):
        hidden, loss, training_step, configure_optimizers = (
            Net.hidden, Net.loss, Net.training_step, Net.configure_optimizers
        )  # fmt: skip

        def __init__(self, optimizer):
            super().__init__()
            self.save_hyperparameters("optimizer")
            for name, child in Net().named_children():
                setattr(self, name, child)

        def configure_model(self):
            for block in (self.first, *self.blocks, self.head) if accelerator == "cpu" else ():
                fully_shard(block, mesh=self.device_mesh["data_parallel"])

    class Started(LightningEnvironment):
        creates_processes_externally = True

    kinds = theirs.strategies
    strategy = (
        kinds.ModelParallelStrategy(2, 1) if accelerator == "cpu" else kinds.FSDPStrategy(state_dict_type="sharded")
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = theirs.Trainer(
            accelerator=accelerator, devices=2, strategy=strategy, max_epochs=1, plugins=[Started()], **QUIET
        )
        rank = int(os.environ["LOCAL_RANK"])
        trainer.fit(Theirs(optimizer), (rows[rank::2] for rows in ROWS.split(12)))
        trainer.save_checkpoint("theirs.ckpt")


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(count=2))])
@ranks(2)
def test_a_sharded_folder_of_lightning_loads_and_resumes(accelerator):
    optimizer = "adamw" if accelerator == "cpu" else "sgd"  # FSDP1 flattens what the former groups by shape
    train_with_lightning(accelerator, optimizer)
    assert_same_weights(Net.load_from_checkpoint("theirs.ckpt", map_location="cpu"), plain_loop(Net(optimizer)))
    for name in ("fsdp", "ddp"):
        trainer = make_trainer(name, 2, max_epochs=2, accelerator=accelerator)
        trainer.fit(model := Net(optimizer, seed=1), batches_for(trainer), ckpt_path="theirs.ckpt")
        assert_same_weights(model, plain_loop(Net(optimizer), epochs=2), label=name)


def test_the_index_of_such_a_folder_runs_no_code(tmp_path):
    class Leaving:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "trace"),)

    (folder := tmp_path / "theirs.ckpt").mkdir()
    torch.save({"pytorch-lightning_version": "2.6.0"}, folder / "meta.pt")
    (folder / ".metadata").write_bytes(pickle.dumps(Leaving()))
    with pytest.raises(DamagedCheckpointError, match=r"\.metadata cannot be read"):
        Net.load_from_checkpoint(folder)
    assert not (tmp_path / "trace").exists()
