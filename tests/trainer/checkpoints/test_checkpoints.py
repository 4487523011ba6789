"""Checkpoints are never lost, say what is wrong with them, and open wherever they should."""

import errno
import json
import os
import pickle
import sys
import time
import uuid
from datetime import timedelta
from pathlib import Path

import fsspec
import lightning
import pytest
import torch
from formats import write
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import OneWeight, Regression, Validated, assert_same_weights, batches, on_ranks, seeded, trainer
from parity_kit import loader, module_class

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.errors import CheckpointError, DamagedCheckpointError, RankError
from fulmen.loggers import CSVLogger
from fulmen.plugins import AsyncCheckpointIO, TorchCheckpointIO
from fulmen.strategies import SingleDeviceStrategy
from fulmen.trainer.state.format import FORMAT_VERSION


class Scored(OneWeight):
    def __init__(self, scores):
        super().__init__()
        self.scores = scores

    def on_train_epoch_end(self):
        self.log("score", self.scores[self.current_epoch])


def names(folder):
    filesystem, path = fsspec.core.url_to_fs(str(folder))
    filesystem.invalidate_cache()
    return sorted(os.path.basename(each) for each in filesystem.ls(path, detail=False))


@pytest.fixture(scope="module")
def s3_endpoint():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    options = {
        "key": "dummy",
        "secret": "dummy",
        "endpoint_url": s3_endpoint,
        "client_kwargs": {"region_name": "eu-west-1"},
    }
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    fsspec.filesystem("s3").mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"


@pytest.fixture(params=["local", "memory", "s3"])
def root(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("bucket")
    return str(tmp_path) if request.param == "local" else f"memory://{uuid.uuid4().hex}"


# What is kept


@settings(max_examples=20)
@given(
    scores=st.lists(st.sampled_from([1.0, 2.0, 3.0, 4.0, 5.0, float("nan")]), min_size=1, max_size=6),
    keep=st.integers(1, 3),
    mode=st.sampled_from(["min", "max"]),
)
def test_the_best_k_and_the_last_are_kept(tmp_path_factory, scores, keep, mode):
    folder = tmp_path_factory.mktemp("kept")
    saver = ModelCheckpoint(folder, "{epoch}", "score", save_top_k=keep, save_last=True, mode=mode)
    trainer(max_epochs=len(scores), callbacks=[saver]).fit(Scored(scores), batches(1))

    badness = torch.tensor(scores).mul(1 if mode == "min" else -1).nan_to_num(99).tolist()
    kept = [int(name[6:-5]) for name in names(folder) if name != "last.ckpt"]
    assert sorted(badness[epoch] for epoch in kept) == sorted(badness)[:keep]
    assert badness[torch.load(saver.best_model_path)["epoch"]] == min(badness)
    assert torch.load(folder / "last.ckpt")["epoch"] == len(scores) - 1


def test_only_this_runs_own_files_are_pruned_or_replaced():
    def run(epochs, **arguments):
        trainer(max_epochs=epochs, callbacks=[ModelCheckpoint("saved")]).fit(OneWeight(), batches(1), **arguments)

    run(1)
    run(1)
    run(3, ckpt_path="saved/epoch=0-step=1.ckpt")
    assert names("saved") == ["epoch=0-step=1-v1.ckpt", "epoch=0-step=1.ckpt", "epoch=2-step=3.ckpt"]


def test_a_step_save_is_ranked_by_the_validation_of_that_step():
    class Improving(OneWeight):
        def validation_step(self, batch, batch_idx):
            self.log("w", self.w)

    saver = ModelCheckpoint("saved", "{step}-{w}", monitor="w", every_n_train_steps=2, save_top_k=-1)
    trainer(val_check_interval=2, callbacks=[saver]).fit(Improving(), batches(1, 1, 1, 1), batches(0))
    assert names("saved") == ["step=2-w=-2.0.ckpt", "step=4-w=-4.0.ckpt"]


def test_newest_k_by_step_a_link_as_last_and_saving_by_time():
    newest = ModelCheckpoint(
        "newest", "{step}", "step", mode="max", save_top_k=2, every_n_train_steps=1, save_last="link"
    )
    timed = ModelCheckpoint("timed", "{step}", train_time_interval=timedelta(0))
    trainer(callbacks=[newest, timed]).fit(OneWeight(), batches(1, 1, 1))

    assert names("newest") == ["last.ckpt", "step=2.ckpt", "step=3.ckpt"]
    assert os.readlink("newest/last.ckpt") == "step=3.ckpt"
    assert names("timed") == ["step=3.ckpt"]


def test_a_save_on_exception_repeats_the_batch_that_failed():
    class Failing(OneWeight):
        fails = True

        def training_step(self, batch, batch_idx):
            if self.fails and batch_idx == 2:
                raise ArithmeticError
            return super().training_step(batch, batch_idx)

    def run(model):
        trainer(callbacks=[ModelCheckpoint("saved", save_on_exception=True)]).fit(
            model, batches(1, 10, 100), ckpt_path="last"
        )

    with pytest.raises(ArithmeticError):
        run(Failing())
    Failing.fails = False
    run(model := Failing())
    assert model.applied == 111


# "last" and "best"


@pytest.mark.long(but_for=["local", "memory", "s3-Torch"])
@pytest.mark.parametrize("io", [TorchCheckpointIO, AsyncCheckpointIO])
def test_the_same_command_goes_on_across_versions_on_any_file_system(root, io, caplog):
    def run(epochs):
        result = trainer(max_epochs=epochs, logger=CSVLogger(root), callbacks=[ModelCheckpoint()], plugins=io())
        result.fit(seeded(), ckpt_path="last")
        return result

    run(2)
    assert "starts fresh" in caplog.text
    second = run(4)
    trainer(max_epochs=4).fit(unbroken := seeded())

    assert f"Resuming from {root}/lightning_logs/version_0/checkpoints/epoch=1-step=8.ckpt" in caplog.text
    assert names(f"{root}/lightning_logs/version_1/checkpoints") == ["epoch=3-step=16.ckpt"]
    assert_same_weights(second.lightning_module, unbroken)
    assert_same_weights(Regression.load_from_checkpoint(second.checkpoint_callback.best_model_path), unbroken)
    assert run(4).global_step == 16


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (lambda: Regression(lr=0.5), "its lr is 0.01, not 0.5"),
        (lambda: type("Other", (Regression,), {})(), "a Regression, not a Other"),
    ],
)
def test_last_refuses_another_experiment(other, difference):
    trainer(logger=CSVLogger("."), enable_checkpointing=True).fit(Regression())
    with pytest.raises(CheckpointError, match=difference):
        trainer(logger=CSVLogger("."), enable_checkpointing=True).fit(other(), ckpt_path="last")


def test_best_is_found_in_the_same_process_and_in_a_later_one():
    class Tested(Scored, Validated):
        pass

    def build():
        return trainer(
            max_epochs=3, limit_val_batches=0, callbacks=[ModelCheckpoint("saved", monitor="score", save_last=True)]
        )

    (run := build()).fit(Tested([2.0, 1.0, 3.0]), batches(1))
    with pytest.warns(UserWarning, match="best checkpoint"):
        assert run.test(dataloaders=batches(0), verbose=False) == [{"w": -2.0}]
    assert build().test(Tested([]), batches(0), ckpt_path="best", verbose=False) == [{"w": -2.0}]
    assert build().test(Tested([]), batches(0), ckpt_path="last", verbose=False) == [{"w": -3.0}]


# Damage


def flip_a_weight(content):
    at = content.index(torch.tensor(-2.0).numpy().tobytes(), content.index(b"/data/0"))
    return content[:at] + b"\1" + content[at + 1 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: b"", "incomplete: the file is empty"),
        (lambda content: content[: len(content) // 2], "incomplete"),
        (flip_a_weight, "corrupted"),
        (lambda content: b"name,value\n", "not a checkpoint"),
        (lambda content: pickle.dumps([1]), "not a checkpoint"),
    ],
)
def test_a_damaged_file_is_named_and_last_falls_back_to_the_one_before(damage, cause):
    def run(path):
        saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
        (result := trainer(callbacks=[saver])).fit(OneWeight(), batches(1, 1), ckpt_path=path)
        return result

    run(None)
    file = Path("saved/step=2.ckpt")
    file.write_bytes(damage(file.read_bytes()))

    for load in (run, OneWeight.load_from_checkpoint):
        with pytest.raises(DamagedCheckpointError, match=rf"step=2\.ckpt is {cause}"):
            load(file)
    with pytest.warns(UserWarning, match=r"step=2\.ckpt.*before it is tried"):
        resumed = run("last")
    assert (Path(resumed.ckpt_path).name, resumed.lightning_module.applied) == ("step=1.ckpt", 2.0)


def test_what_does_not_fit_is_named():
    (run := trainer()).fit(Regression())
    run.save_checkpoint("whole.ckpt")
    run.save_checkpoint("weights.ckpt", weights_only=True)
    torch.save(Regression().state_dict(), "bare.ckpt")
    newer = torch.load("whole.ckpt")
    newer["fulmen"]["format"] += 1
    torch.save(newer, "newer.ckpt")

    cases = {
        "whole.ckpt": r"(?s)does not match this Regression.*net\.0\.weight",
        "bare.ckpt": "no 'state_dict'",
        "newer.ckpt": "Upgrade",
        "weights.ckpt": "holds only weights",
    }
    for path, cause in cases.items():
        with pytest.raises(CheckpointError, match=cause) as raised:
            trainer().fit(Regression(width=3 if path == "whole.ckpt" else 8), ckpt_path=path)
        assert path in str(raised.value)


class Marker:
    def __reduce__(self):
        return os.mkdir, ("code ran",)


def test_loading_runs_no_pickled_code_unless_asked():
    class Carrying(OneWeight):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["extra"] = Marker()

    (run := trainer()).fit(Carrying(), batches(1))
    run.save_checkpoint("model.ckpt")

    for load in (OneWeight.load_from_checkpoint, lambda path: trainer().fit(OneWeight(), batches(1), ckpt_path=path)):
        with pytest.raises(CheckpointError, match=r"mkdir.*weights_only=False"):
            load("model.ckpt")
    assert not os.path.exists("code ran")
    assert OneWeight.load_from_checkpoint("model.ckpt", weights_only=False).applied == 1
    assert os.path.exists("code ran")


class FillsTheDisk(OneWeight):
    """From its second checkpoint on, the system refuses to make files as large as that."""

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            import resource

            if isinstance(self.trainer.strategy.checkpoint_io, AsyncCheckpointIO):
                self.trainer.strategy.checkpoint_io.wait()  # for the first
            resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["ballast"] = torch.zeros(10_000)


class Witness(L.Callback):
    def on_exception(self, trainer, pl_module, exception):
        Path(f"rank{trainer.global_rank}").write_text(f"{exception.errno} {exception}")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file sizes")
@pytest.mark.parametrize("io", [TorchCheckpointIO, AsyncCheckpointIO])
def test_a_failed_write_raises_on_every_rank_and_leaves_the_earlier_checkpoint(io):
    with pytest.raises(RankError, match="could not be written"):
        on_ranks(max_epochs=2, plugins=io(), callbacks=[Witness(), ModelCheckpoint("saved")]).fit(
            FillsTheDisk(), batches(1)
        )

    for rank in range(2):
        assert Path(f"rank{rank}").read_text().startswith(str(errno.EFBIG))
        assert "epoch=1-step=2.ckpt" in Path(f"rank{rank}").read_text()
    assert names("saved") == ["epoch=0-step=1.ckpt"]
    assert OneWeight.load_from_checkpoint("saved/epoch=0-step=1.ckpt").applied == 1


def test_a_folder_or_bucket_that_refuses_writes_raises(bucket):
    Path("file").touch()
    name = bucket.removeprefix("s3://")
    denial = {"Effect": "Deny", "Principal": "*", "Action": "s3:PutObject", "Resource": f"arn:aws:s3:::{name}/*"}
    fsspec.filesystem("s3").call_s3("put_bucket_policy", Bucket=name, Policy=json.dumps({"Statement": [denial]}))
    for folder in ("file/saved", f"{bucket}/saved"):
        with pytest.raises(OSError, match=folder):
            trainer(callbacks=[ModelCheckpoint(folder)]).fit(OneWeight(), batches(1))


# Plugins


def test_an_asynchronous_save_is_a_snapshot_and_fit_waits_for_it():
    class Slow(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            time.sleep(0.05)
            super().save_checkpoint(*args, **kwargs)

    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer(callbacks=[saver], plugins=AsyncCheckpointIO(Slow())).fit(OneWeight(), batches(1, 1, 1))
    assert [OneWeight.load_from_checkpoint(f"saved/{name}").applied for name in names("saved")] == [1, 2, 3]


def test_every_load_goes_through_the_strategy():
    class Scaling(SingleDeviceStrategy):
        def load_checkpoint(self, checkpoint_path):
            checkpoint = super().load_checkpoint(checkpoint_path)
            checkpoint["state_dict"]["w"] *= 10
            return checkpoint

    trainer(callbacks=[ModelCheckpoint("saved", "one")], limit_val_batches=0).fit(Validated(), batches(1))
    for path in ("saved/one.ckpt", "last", "best"):
        run = trainer(strategy=Scaling(), callbacks=[ModelCheckpoint("saved")])
        assert run.test(Validated(), batches(0), ckpt_path=path, verbose=False) == [{"w": -10.0}]


# Other writers


def test_compiled_submodules_load_both_ways():
    def build(compiles):
        model = Regression()
        model.net = torch.compile(model.net, backend="eager") if compiles else model.net
        return model

    for compiles in (True, False):
        (run := trainer()).fit(model := build(compiles))
        run.save_checkpoint("model.ckpt")
        trainer().fit(loaded := build(not compiles), ckpt_path="model.ckpt")
        assert "net.0.weight" in torch.load("model.ckpt")["state_dict"]
        torch.testing.assert_close(list(loaded.parameters()), list(model.parameters()), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("writer", "reader", "saving", "flags"),
    [
        (lightning.pytorch, L, {}, {}),
        (L, lightning.pytorch, {}, {}),
        (lightning.pytorch, L, {"every_n_train_steps": 4}, {}),
        (lightning.pytorch, L, {"every_n_train_steps": 6}, {}),
        (lightning.pytorch, L, {}, {"val_check_interval": 2}),
    ],
)
def test_checkpoints_pass_between_lightning_and_fulmen(writer, reader, saving, flags):
    def optimizers(module):
        optimizer = torch.optim.Adam(module.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def run(package, folder, ckpt_path=None):
        class Plain(module_class(package, optimizers)):
            def training_step(self, batch, batch_idx):
                return self.loss(batch)

        model = seeded(Plain)
        model.net[3].p = 0.0
        saver = package.callbacks.ModelCheckpoint(folder, "{step:02d}", save_top_k=-1, **saving)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        result = package.Trainer(max_epochs=3, callbacks=[saver], **quiet, **flags)
        result.fit(model, loader(), loader(8, 1), ckpt_path=ckpt_path)
        return result

    unbroken = run(writer, "first")
    resumed = run(reader, "second", first := f"first/{names('first')[0]}")

    assert (resumed.global_step, resumed.current_epoch) == (18, 3)
    assert_same_weights(resumed.lightning_module, unbroken.lightning_module)
    loaded = type(resumed.lightning_module).load_from_checkpoint(first)
    torch.testing.assert_close(loaded.state_dict(), torch.load(first)["state_dict"], rtol=0, atol=0)


@pytest.mark.parametrize("kind", [None, *write.KINDS])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_checkpoint_of_each_format_version_resumes(version, kind, recwarn):
    """The release that brought in the version wrote each file with `write.py`, in the middle of this run."""
    flags, path = write.KINDS[kind][0] if kind else dict, write.path_of(version, kind)
    unbroken, resumed = write.run(**flags()), write.run(path, **flags())

    assert resumed.global_step == unbroken.global_step > 2
    assert not [each for each in recwarn if "cannot be exactly" in str(each.message)]
    # Another processor or torch release may round the first steps differently.
    assert_same_weights(resumed.lightning_module, unbroken.lightning_module, 1e-5)
    torch.testing.assert_close(resumed.callback_metrics, unbroken.callback_metrics)
