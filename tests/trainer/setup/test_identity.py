"""What a run finds on disk or in an object is its own, or it says so."""

import multiprocessing
import os
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from kit import OneWeight, Validated, batches, on_ranks, trainer

import fulmen as L
from fulmen.callbacks import EarlyStopping, ModelCheckpoint
from fulmen.errors import Preempted
from fulmen.loggers import CSVLogger
from fulmen.plugins import AsyncCheckpointIO, TorchCheckpointIO

pytestmark = pytest.mark.filterwarnings("error::UserWarning:fulmen", f"error::UserWarning:{__name__}")
FORK = multiprocessing.get_context("fork")


class Counting(OneWeight):
    """Counts the steps of this process, and can be stopped in one."""

    def __init__(self, stop=None, at=2):
        super().__init__()
        self.stop, self.at, self.steps = stop, at, 0

    def training_step(self, batch, batch_idx):
        if self.stop == "crash" and self.global_step == self.at:
            raise ArithmeticError
        if isinstance(self.stop, signal.Signals) and self.global_step == self.at:
            signal.raise_signal(self.stop)
        self.steps += 1
        self.log("flat", 1.0)
        return super().training_step(batch, batch_idx)


def train(value, stop=None, ckpt_path="last", dirpath=None, **flags):
    """Four steps that each add `value`. Returns their sum, and how many this call has made."""
    saver = ModelCheckpoint(dirpath, every_n_train_steps=1)
    run = trainer(**{"logger": CSVLogger("."), "log_every_n_steps": 1, "callbacks": [saver], **flags})
    try:
        run.fit(model := Counting(stop), batches(*[value] * 4), ckpt_path=ckpt_path)
    except (ArithmeticError, Preempted):
        return None
    return model.applied, model.steps


def in_new_process(script, **variables):
    def main():
        os.environ.update({name: str(value) for name, value in variables.items()})
        results.put(script())

    results = FORK.SimpleQueue()
    (process := FORK.Process(target=main)).start()
    process.join()
    assert process.exitcode == 0
    return results.get()


# Several runs of one script


def test_each_fold_trains_and_a_restarted_script_finds_each_folds_own_checkpoint():
    assert in_new_process(lambda: [train(1), train(10, "crash")]) == [(4, 4), None]
    assert in_new_process(lambda: [train(1), train(10), train(100)]) == [(4, 0), (40, 2), (400, 4)]
    assert in_new_process(lambda: [train(1), train(10), train(100)]) == [(4, 0), (40, 0), (400, 0)]


def test_a_run_that_broke_off_or_gets_a_higher_limit_is_no_new_fold():
    assert [train(1, "crash"), train(1), train(1, max_epochs=2)] == [None, (4, 2), (8, 4)]


def test_folds_that_share_a_named_folder_each_train_and_find_their_own():
    def script(stop=None):
        return [train(1, dirpath="saved"), train(10, stop, dirpath="saved")]

    assert in_new_process(lambda: script("crash")) == [(4, 4), None]
    assert in_new_process(script) == [(4, 0), (40, 2)]
    assert sorted(OneWeight.load_from_checkpoint(path).applied for path in Path("saved").iterdir()) == [4, 40]


def test_a_finished_trainer_refuses_a_new_module():
    (run := trainer()).fit(model := OneWeight(), batches(1))
    run.fit(model, batches(1))
    with pytest.raises(ValueError, match="Build a new Trainer"):
        run.fit(OneWeight(), batches(1))
    run.fit_loop.max_epochs = 2
    run.fit(grown := OneWeight(), batches(1))
    assert grown.applied == 1


def test_a_run_that_stopped_early_goes_on_only_under_a_higher_limit():
    def steps(max_epochs):
        callbacks = [EarlyStopping("flat", patience=1), ModelCheckpoint("saved")]
        trainer(max_epochs=max_epochs, callbacks=callbacks).fit(model := Counting(), batches(1), ckpt_path="last")
        return model.steps

    assert [in_new_process(lambda limit=limit: steps(limit)) for limit in (5, 5, 9, 9)] == [2, 0, 1, 0]


# Several runs in one folder


def test_last_after_fit_is_this_trainers_own():
    runs = [trainer(callbacks=[ModelCheckpoint("saved")], limit_val_batches=0) for _ in range(2)]
    for run, value in zip(runs, (1, 10), strict=True):
        run.fit(Validated(), batches(value))
    assert [run.test(None, batches(0), "last", verbose=False) for run in runs] == [[{"w": -1}], [{"w": -10}]]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_two_processes_that_save_the_same_step_at_once_keep_their_own_files(asynchronous):
    barrier, results = FORK.Barrier(2), FORK.SimpleQueue()

    class Together(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            barrier.wait(30)  # both have chosen a name, and neither has written
            super().save_checkpoint(*args, **kwargs)

    def main(value):
        saver, io = (
            ModelCheckpoint("saved", save_last=True),
            AsyncCheckpointIO(Together()) if asynchronous else Together(),
        )
        trainer(max_epochs=2, callbacks=[saver], plugins=io).fit(OneWeight(), batches(value))
        results.put((value, saver.best_model_path, saver.last_model_path))

    processes = [FORK.Process(target=main, args=(value,)) for value in (1, 10)]
    for step in ("start", "join"):
        [getattr(process, step)() for process in processes]
    assert [process.exitcode for process in processes] == [0, 0]
    for value, *paths in (results.get(), results.get()):
        assert [OneWeight.load_from_checkpoint(path).applied for path in paths] == [2 * value] * 2
    assert len(os.listdir("saved")) == 4


def test_a_version_that_another_run_takes_first_is_left_to_it(monkeypatch):
    def mkdir(path, *args, make=os.mkdir):
        if path.endswith("version_0"):
            make(path)
        make(path, *args)

    monkeypatch.setattr(os, "mkdir", mkdir)
    (run := trainer(logger=CSVLogger("."))).fit(OneWeight(), batches(1))
    assert run.logger.version == 1


@pytest.mark.parametrize("dirpath", [None, "saved/inner", "memory://detour/inner"])
@pytest.mark.parametrize("filename", ["../{step}", "../other/{epoch}/{step}"])
def test_last_follows_a_filename_out_of_the_folder(dirpath, filename, tmp_path):
    dirpath = dirpath and dirpath.replace("detour", tmp_path.name)
    savers = [ModelCheckpoint(dirpath, filename, every_n_train_steps=1) for _ in range(2)]
    assert [train(1, "crash", callbacks=savers[:1]), train(1, callbacks=savers[1:])] == [None, (4, 2)]
    assert OneWeight.load_from_checkpoint(savers[1].best_model_path).applied == 4
    assert len(list(tmp_path.rglob("*.ckpt"))) == {None: 2, "saved/inner": 1}.get(dirpath, 0)


@pytest.mark.parametrize("of_rank_one", [None, "elsewhere"])
def test_the_folder_of_rank_zero_counts(of_rank_one):
    class Choosing(L.Callback):
        def setup(self, trainer, pl_module, stage):
            trainer.checkpoint_callback.dirpath = of_rank_one if trainer.global_rank else "saved"

        def teardown(self, trainer, pl_module, stage):
            assert Path(trainer.checkpoint_callback.best_model_path).exists()

    on_ranks(callbacks=[Choosing(), ModelCheckpoint()]).fit(OneWeight(), batches(1))
    assert (os.listdir(), os.listdir("saved")) == (["saved"], ["epoch=0-step=1.ckpt"])


# SLURM


@pytest.fixture
def job(tmp_path, monkeypatch):
    """The variables of a job of one task, whose `scontrol` notes its calls."""
    (scontrol := tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return {"SLURM_JOB_ID": 77, "SLURM_NTASKS": 1, "SLURM_PROCID": 0}


@pytest.mark.parametrize("dirpath", [None, "saved"])
def test_the_tasks_of_an_array_keep_to_their_own_files(dirpath, job):
    def task(index, array, stop=None):
        own = {"SLURM_JOB_ID": array + index, "SLURM_ARRAY_JOB_ID": array, "SLURM_ARRAY_TASK_ID": index}
        return in_new_process(lambda: train(10**index, stop, dirpath=dirpath), **job | own)

    assert [task(0, 70, signal.SIGUSR1), task(1, 70, signal.SIGUSR1)] == [None, None]
    assert Path("calls").read_text().splitlines() == ["requeue 70_0", "requeue 70_1"]
    assert [task(0, 80), task(1, 80), task(2, 80)] == [(4, 1), (40, 1), (400, 4)]


@pytest.mark.parametrize("flags", [{}, {"dirpath": "saved"}, {"callbacks": []}], ids=str)
def test_each_fit_of_a_requeued_job_goes_on_without_ckpt_path(flags, job):
    def script(stop=None):
        return [train(1, None, None, **flags), train(10, stop, None, **flags)]

    assert in_new_process(lambda: script(signal.SIGUSR1), **job) == [(4, 4), None]
    assert Path("calls").read_text() == "requeue 77\n"
    assert in_new_process(script, **job | {"SLURM_JOB_ID": 78}, SLURM_RESTART_COUNT=1) == [(4, 4), (40, 4)]
    assert in_new_process(script, **job, SLURM_RESTART_COUNT=1) == [(4, 4 * ("callbacks" in flags)), (40, 1)]


def test_a_requeued_job_does_not_go_back_to_the_checkpoint_that_it_started_from(job):
    (run := trainer(max_steps=1)).fit(Counting(), batches(1, 1, 1, 1))
    run.save_checkpoint("start.ckpt")
    assert in_new_process(lambda: train(1, signal.SIGUSR1, "start.ckpt"), **job) is None
    assert in_new_process(lambda: train(1, None, "start.ckpt"), **job, SLURM_RESTART_COUNT=1) == (4, 1)


def test_the_commands_of_a_requeued_job_are_told_apart(job, monkeypatch):
    def command(line, value, stop=None, requeues=0):
        def script():
            with pytest.warns(UserWarning, match="another command line") if "tuesday" in line else nullcontext():
                return train(value, stop, None)

        monkeypatch.setattr("sys.argv", line.split())
        return in_new_process(script, **job, SLURM_RESTART_COUNT=requeues)

    assert [command("a", 1), command("b --on monday", 10, signal.SIGUSR1)] == [(4, 4), None]
    again = [command("a", 1, None, 1), command("b --on tuesday", 10, None, 1), command("c", 100, None, 1)]
    assert again == [(4, 0), (40, 1), (400, 4)]
    assert [command("c", 100, None, 2), command("d", 1000, None, 2)] == [(400, 0), (4000, 4)]


def test_hpc_is_the_newest_checkpoint_or_the_one_that_lightning_left():
    with pytest.raises(ValueError, match="'hpc' found no checkpoint"):
        train(1, None, "hpc")
    assert [train(1, signal.SIGTERM), train(1, None, "hpc")] == [None, (4, 1)]

    (run := trainer()).fit(Counting(), batches(5, 5, 5, 5))
    run.save_checkpoint("hpc_ckpt_1.ckpt")
    torch.save(
        {name: value for name, value in torch.load("hpc_ckpt_1.ckpt").items() if name != "fulmen"}, "hpc_ckpt_1.ckpt"
    )
    assert train(5, None, "hpc", max_epochs=2) == (40, 4)
