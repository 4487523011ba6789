"""Resuming under the sharding strategies, between them, and from damaged shards."""

import os
import pickle
import shutil
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed as dist
from breadth import breadth
from resume_kit import assert_identical
from strategy_kit import (
    ROWS,
    Net,
    ParallelNet,
    assert_same_weights,
    fit,
    loader_for,
    make_trainer,
    model_for,
    on_ranks,
    parts_of,
    plain_loop,
    ranks,
)
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.errors import CheckpointError, DamagedCheckpointError, MisconfigurationException
from fulmen.plugins import AsyncCheckpointIO
from fulmen.plugins.io import serialization
from fulmen.plugins.io.sharded_checkpoint import StoredTensor, reading_lazily
from fulmen.strategies import ModelParallelStrategy
from fulmen.trainer.checkpoints.tools import consolidate, describe

pytestmark = pytest.mark.filterwarnings("ignore:There is a validation_step")


class SaveAt(L.Callback):
    """Saves after the batches with these numbers, counted over the whole run."""

    def __init__(self, folder, *numbers):
        self.folder, self.numbers = folder, numbers

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (number := trainer.current_epoch * trainer.num_training_batches + batch_idx) in self.numbers:
            trainer.save_checkpoint(f"{self.folder}/{number}.ckpt")


class Noisy(ParallelNet):
    """With dropout, and a parameter that never has a gradient."""

    def __init__(self):
        super().__init__("adamw")
        self.unused = nn.Linear(2, 2)

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            super().configure_model()

    def hidden(self, rows):
        return nn.functional.dropout(super().hidden(rows), 0.2, self.training)


def check_exact_resume(name, devices, precision, folder):
    def run(ckpt_path, *callbacks):
        model = Noisy()
        model.unused.requires_grad_(name != "ddp_sharded")
        torch.manual_seed(0 if ckpt_path is None else 99)
        trainer = make_trainer(
            name, devices, precision=precision, max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=0.3,
            callbacks=list(callbacks),
        )  # fmt: skip
        trainer.fit(model, DataLoader(ROWS[:36], 12 // parts_of(trainer), shuffle=True), ckpt_path=ckpt_path)
        with trainer.strategy.models.saving_full_tensors():
            weights = trainer.strategy.get_module_state_dict(model)
            optimizer = trainer.strategy.get_optimizer_state(trainer.optimizers[0])
        return weights, optimizer, trainer.precision_plugin.state_dict(), trainer.is_global_zero

    # Inside the first window, before any update; at the end of an epoch; inside a later window.
    expected = run(None, SaveAt(folder, 0, 2, 3))
    for number in (0, 2, 3) if devices < 4 else breadth((3,), (0, 2, 3)):
        resumed = run(f"{folder}/{number}.ckpt")
        if expected[-1]:
            assert_identical(resumed, expected)


@pytest.mark.long(but_for=["ddp_sharded", "fsdp_shards"])
@pytest.mark.parametrize(
    ("name", "devices", "precision"),
    [
        ("ddp_sharded", 3, "32-true"),
        ("fsdp", 3, "32-true"),
        ("fsdp_shards", 2, "16-mixed"),
        ("fsdp_hybrid", 4, "bf16-mixed"),
        ("model_parallel", 4, "32-true"),
    ],
)
def test_resume_is_exact(name, devices, precision, tmp_path):
    on_ranks(devices, check_exact_resume, name, devices, precision, tmp_path)


def test_resume_is_exact_under_dp(tmp_path):
    check_exact_resume("dp", 2, "32-true", tmp_path)


def save_with(names, devices, folder):
    for name in names:
        trainer = make_trainer(name, devices, callbacks=[SaveAt(folder / name, 1, 2)])
        trainer.fit(model_for(name, "adamw"), loader_for(trainer))


def resume_with(names, devices, paths):
    expected = plain_loop(Net("adamw"))
    for name in names:
        for path in paths:
            model, trainer = model_for(name, "adamw", seed=1), make_trainer(name, devices)
            trainer.fit(model, loader_for(trainer), ckpt_path=path)
            assert_same_weights(model, expected, label=f"{path} under {name}")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A checkpoint of the same run from each strategy."""
    folder = tmp_path_factory.mktemp("saved")
    on_ranks(2, save_with, ["fsdp", "fsdp_shards", "ddp_sharded"], 2, folder)
    on_ranks(4, save_with, ["model_parallel"], 4, folder)
    save_with(["auto"], 1, folder)
    return {path.parent.name: path for path in folder.glob("*/2.ckpt")}


@pytest.fixture
def shards(saved, tmp_path):
    return Path(shutil.copytree(saved["fsdp_shards"], tmp_path / "copy.ckpt"))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:This run cannot be exactly")
def test_any_checkpoint_resumes_under_any_strategy_and_world_size(saved):
    resume_with(["auto", "dp"], 1, saved.values())
    on_ranks(3, resume_with, ["fsdp", "ddp_sharded"], 3, [saved["auto"], saved["fsdp_shards"], saved["model_parallel"]])
    on_ranks(4, resume_with, ["model_parallel"], 4, [saved["ddp_sharded"], saved["fsdp_shards"]])


def test_layout_and_load_from_checkpoint(saved):
    assert saved["fsdp"].is_file()
    assert len(list(saved["fsdp_shards"].glob("*.distcp"))) == 2
    assert len(list(saved["model_parallel"].glob("*.distcp"))) == 4
    assert sorted(os.listdir(saved["fsdp_shards"].parent)) == ["1.ckpt", "2.ckpt"]
    for path in saved.values():
        assert_same_weights(Net.load_from_checkpoint(path), plain_loop(Net("adamw"), rows=ROWS[:36]))


def test_consolidate_and_describe(saved, tmp_path):
    output = consolidate(saved["fsdp_shards"], tmp_path / "one.ckpt")
    merged, full = torch.load(output, weights_only=True), torch.load(saved["fsdp"], weights_only=True)
    for key in ("state_dict", "optimizer_states", "lr_schedulers"):
        assert_identical(merged[key], full[key])
    assert "2 shards" in describe(saved["fsdp_shards"])
    assert "one file" in describe(output)
    assert describe(output).splitlines()[2:] == describe(saved["fsdp_shards"]).splitlines()[2:]
    with pytest.raises(MisconfigurationException, match="is one file already"):
        consolidate(output, tmp_path / "other.ckpt")
    with pytest.raises(MisconfigurationException, match="exists already"):
        consolidate(saved["fsdp_shards"], output)


def test_torch_reads_the_shards(saved, tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(saved["fsdp_shards"], tmp_path / "flat.pt")
    weight = torch.load(tmp_path / "flat.pt")["state_dict.first.weight"]
    assert torch.equal(weight, serialization.load(saved["fsdp"])["state_dict"]["first.weight"])


def test_lazy_loading_reads_only_what_is_used(shards):
    expected = serialization.load(shards)["state_dict"]["blocks.0.up.weight"]
    with reading_lazily():
        stored = serialization.load(shards)["state_dict"]["blocks.0.up.weight"]
    assert isinstance(stored, StoredTensor)
    assert torch.equal(stored.read((slice(4, 9), slice(1, 3))), expected[4:9, 1:3])
    stored.mul_(2)  # as `on_load_checkpoint` might
    assert torch.equal(stored.read(), 2 * expected)


def flip_a_weight(shard):
    content = bytearray(shard.read_bytes())
    weight = serialization.load(shard.parent)["state_dict"]["blocks.0.up.weight"][-1]
    content[content.index(weight.numpy().tobytes())] ^= 1
    shard.write_bytes(content)


@pytest.mark.long(but_for=["its shard"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "its shard {} is missing"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:-9]), "its shard {} has"),
        (flip_a_weight, "its shard {} is damaged"),
        (lambda shard: (shard.parent / "meta.pt").unlink(), "has no meta.pt"),
        (lambda shard: (shard.parent / "meta.pt").write_bytes(b""), "meta.pt is incomplete"),
    ],
)
def test_damage_is_named(shards, damage, message):
    shard = max(shards.glob("*.distcp"))
    damage(shard)
    for read in (serialization.load, describe):
        with pytest.raises(DamagedCheckpointError, match=f"copy.ckpt.*{message.format(shard.name)}"):
            read(shards)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_loading_runs_no_pickled_code(shards):
    (shards / ".metadata").write_bytes(pickle.dumps(Trap()))
    assert "first.weight" in serialization.load(shards)["state_dict"]
    torch.save({**torch.load(shards / "meta.pt"), "extra": Trap()}, shards / "meta.pt")
    with pytest.raises(CheckpointError, match="weights_only=False"):
        serialization.load(shards)
    assert not os.path.exists("sprung")


@ranks(2)
def test_last_replaces_itself_and_a_damaged_one_is_passed_over(tmp_path):
    def trainer_until(steps, name="fsdp_shards"):
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_last=True, enable_version_counter=False)
        saver.CHECKPOINT_EQUALS_CHAR = "-"
        return make_trainer(name, 2, max_steps=steps, callbacks=[saver], enable_checkpointing=True)

    trainer = trainer_until(3)
    trainer.fit(Net("adamw"), loader_for(trainer))
    assert sorted(os.listdir(tmp_path)) == ["last.ckpt", "step-3.ckpt"]
    assert len(os.listdir(tmp_path / "last.ckpt")) == 4
    dist.barrier()
    if trainer.is_global_zero:
        flip_a_weight(max((tmp_path / "last.ckpt").glob("*.distcp")))
    dist.barrier()

    model, trainer = Net("adamw"), trainer_until(5, "fsdp")
    trainer.fit(model, loader_for(trainer), ckpt_path="last")
    assert trainer.ckpt_path.endswith("step-3.ckpt")
    assert_same_weights(model, plain_loop(Net("adamw")))
    assert (tmp_path / "last.ckpt").is_file()


@ranks(2)
def test_a_failed_write_raises_on_every_rank_and_leaves_the_old_checkpoint(tmp_path):
    trainer, path = fit(Net(), "fsdp_shards", 2, ROWS[:12]), tmp_path / "a.ckpt"
    trainer.save_checkpoint(path)
    before, real_save = serialization.load(path), torch.save

    def refuse(*args, **kwargs):
        raise OSError(28, "No space left on device")

    torch.save = refuse if trainer.global_rank == 1 else real_save
    with pytest.raises(OSError, match=r"a\.ckpt could not be written by rank 1.*No space"):
        trainer.save_checkpoint(path)
    torch.save = real_save
    dist.barrier()
    assert_identical(serialization.load(path), before)
    assert os.listdir(tmp_path) == ["a.ckpt"]
    with pytest.raises(OSError, match="storage that all ranks share"):
        trainer.save_checkpoint("memory://each/process/has/its/own.ckpt")


@ranks(1)
def test_urls():
    model, url = Net("adamw"), "memory://runs/a.ckpt"
    trainer = fit(model, "fsdp_shards", 1)
    for _ in range(2):
        trainer.save_checkpoint(url)
    assert len(fsspec.filesystem("memory").find("memory://runs")) == 3
    assert_same_weights(Net.load_from_checkpoint(url), model.state_dict(), 0)
    assert_same_weights(Net.load_from_checkpoint(consolidate(url)), model.state_dict(), 0)


@ranks(2)
def test_shards_are_written_in_the_background_while_training_goes_on(tmp_path):
    fit(Net("adamw"), "fsdp_shards", 2, callbacks=[SaveAt(tmp_path, *range(5))], plugins=[AsyncCheckpointIO()])
    for number in range(5):
        expected = plain_loop(Net("adamw"), rows=ROWS[: 12 * (number + 1)])
        assert_same_weights(Net.load_from_checkpoint(tmp_path / f"{number}.ckpt"), expected)

    with pytest.raises(OSError, match="could not be written"):
        saver = SaveAt(tmp_path / "0.ckpt" / "meta.pt", 1)
        fit(Net(), "fsdp_shards", 2, callbacks=[saver], plugins=[AsyncCheckpointIO()])


@pytest.fixture
def bucket(monkeypatch):
    """A bucket on an S3 server of this test's own, on loopback."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    settings = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
    for name, value in {**settings, "AWS_ENDPOINT_URL": endpoint}.items():
        monkeypatch.setenv(name, value)
    fsspec.filesystem("s3", endpoint_url=endpoint, skip_instance_cache=True).mkdir("shards")
    yield "s3://shards"
    server.stop()


@pytest.mark.long
@ranks(2)
def test_ranks_save_to_and_resume_from_s3(bucket):
    trainer, url = make_trainer("fsdp_shards", 2, max_steps=3), f"{bucket}/run/a.ckpt"
    trainer.fit(Net("adamw"), loader_for(trainer))
    for _ in range(2):
        trainer.save_checkpoint(url)
    assert len(fsspec.filesystem("s3").find(bucket)) == 4
    resume_with(["fsdp"], 2, [url])
