"""What a user sees of a run: its first and last lines, progress in a file or a terminal, and waiting for data."""

import logging
import os
import re
import sys
import types
import warnings

import kit
import pytest
import torch
from strategy_kit import ranks
from torch.utils.data import DataLoader

from fulmen.callbacks import EarlyStopping, ModelCheckpoint, TQDMProgressBar
from fulmen.data import waiting
from fulmen.loggers import CSVLogger
from fulmen.trainer.callbacks import paced_progress_bar, progress_lines, screen
from fulmen.utils.messages import rank_zero_warn

ACCELERATORS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def clock(monkeypatch):
    """A made-up one."""
    now = torch.zeros((), dtype=torch.float64)
    for module, name in ((progress_lines, "monotonic"), (paced_progress_bar, "monotonic"), (waiting, "perf_counter")):
        monkeypatch.setattr(module, name, now.item)
    return now


def taking(clock, seconds):
    class Slow(kit.OneWeight):
        def training_step(self, batch, batch_idx):
            clock.add_(seconds)
            self.log("done", float(self.global_step + 1), prog_bar=True)
            return self(batch).mean()

        def test_step(self, batch, batch_idx):
            clock.add_(seconds)

    return Slow()


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_a_file_gets_whole_lines_now_and_then(accelerator, clock, capsys):
    trainer = kit.trainer(
        enable_progress_bar=True, max_epochs=2, accelerator=accelerator, devices=1, log_every_n_steps=1
    )
    trainer.fit(model := taking(clock, 2), kit.numbers(*range(50)))
    trainer.test(model, kit.numbers(1, 2), verbose=False)
    text, peaks = re.subn(r", peak_memory_gb=[^,\n]+", "", capsys.readouterr().out)
    assert bool(peaks) == (accelerator == "cuda")
    lines = text.split("\n")
    assert lines[0] == "Epoch 0: 6% (3/50), step 3, 2.0 s/batch, 0:03:14 left, done=3"
    assert [int(step) for line in lines for step in re.findall(r"step (\d+)", line)] == [3, 8, 18, 38, 50, 80, 100]
    assert lines[-3:] == [
        "Epoch 1: 100% (50/50), step 100, 2.0 s/batch, done=100",
        "Testing DataLoader 0: 100% (2/2), 2.0 s/batch",
        "",
    ]


def test_short_epochs_and_a_stream_fill_no_file(clock, capsys):
    class Stream:
        def __iter__(self):
            return iter(kit.batches(1, 2))

    kit.trainer(enable_progress_bar=True, max_steps=200).fit(taking(clock, 1 / 64), Stream())
    assert capsys.readouterr().out.splitlines() == [
        "Epoch 0: 1% (2/200), step 2, 64.0 batches/s, 0:00:03 left, done=2",
        "Epoch 99: 100% (2/2), step 200, 64.0 batches/s, done=200",
    ]
    kit.trainer(enable_progress_bar=True).fit(taking(clock, 2), Stream())
    assert capsys.readouterr().out == "Epoch 0: batch 2, step 2, 2.0 s/batch, done=2\n"


@pytest.mark.gpu
def test_a_line_shows_no_metrics_that_were_not_read_from_the_device(clock, capsys):
    kit.trainer(enable_progress_bar=True, accelerator="cuda", devices=1).fit(taking(clock, 2), kit.numbers(*range(6)))
    assert capsys.readouterr().out.splitlines()[0] == "Epoch 0: 83% (5/6), step 5, 2.0 s/batch, 0:00:02 left"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_bar(monkeypatch):
    import termios

    controller, terminal = os.openpty()
    if hasattr(termios, "tcsetwinsize"):
        termios.tcsetwinsize(terminal, (24, 80))
    monkeypatch.setenv("TERM", "xterm")
    with open(terminal, "w") as output, open(controller, "rb", buffering=0) as shown, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", output)
        kit.trainer(enable_progress_bar=True).fit(kit.OneWeight(), kit.numbers(1, 2))
        assert shown.read(4096).startswith(b"\rTraining")
        for name, value in (("TERM", "dumb"), ("FULMEN_PROGRESS", "lines")):
            with monkeypatch.context() as one_change:
                one_change.setenv(name, value)
                assert not screen.can_redraw()
        monkeypatch.setenv("FULMEN_PROGRESS", "line")
        with pytest.raises(ValueError, match="Did you mean 'lines'"):
            screen.can_redraw()


def test_notes_and_warnings_do_not_go_on_in_a_bars_line(capsys, monkeypatch):
    class Wary(kit.OneWeight):
        def on_train_batch_start(self, batch, batch_idx):
            rank_zero_warn("Look here.")

    monkeypatch.setattr(sys, "stderr", sys.stdout)
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(warnings, "showwarning", lambda message, *where: print(message))
    monkeypatch.setenv("FULMEN_PROGRESS", "bar")
    kit.trainer(enable_progress_bar=True).fit(Wary(), kit.numbers(1))
    output = capsys.readouterr().out
    assert " \rLook here.\n\rEpoch 0" in output and " \rTraining is over: max_epochs=1 is reached.\n\rEpoch 0" in output


def test_an_epochs_end_gets_one_line(clock, capsys):
    (model := taking(clock, 2)).validation_step = lambda batch, batch_idx: model.log("val", 1.0, prog_bar=True)
    kit.trainer(enable_progress_bar=True, num_sanity_val_steps=0).fit(model, kit.numbers(1, 2, 3), kit.numbers(1))
    assert capsys.readouterr().out.splitlines() == ["Epoch 0: 100% (3/3), step 3, 2.0 s/batch, done=3, val=1"]


def test_a_notebook_without_widgets_gets_lines(monkeypatch, capsys):
    shell = types.SimpleNamespace(kernel=None)
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setattr(screen, "find_spec", lambda name: name == "ipywidgets")
    assert screen.can_redraw()
    monkeypatch.setattr(screen, "find_spec", lambda name: None)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    kit.trainer(enable_progress_bar=True).fit(kit.OneWeight(), kit.numbers(1, 2))
    assert capsys.readouterr().out.startswith("Epoch 0: 100% (2/2), step 2")


def test_a_restyled_bar_keeps_its_metrics_in_lines(capsys):
    class Restyled(TQDMProgressBar):
        def init_train_tqdm(self):
            (bar := super().init_train_tqdm()).colour = "green"
            return bar

        def get_metrics(self, trainer, module):
            return {"own": 7}

    kit.trainer(enable_progress_bar=True, callbacks=[Restyled()]).fit(kit.OneWeight(), kit.numbers(1))
    assert capsys.readouterr().out.endswith(", own=7\n")


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_the_first_and_the_last_line(accelerator, caplog, tmp_path):
    device = "CPU" if accelerator == "cpu" else torch.cuda.get_device_name(0)
    saver = ModelCheckpoint("points", "best", monitor="val", save_last=True)
    flags = {"accelerator": accelerator, "devices": 1, "log_every_n_steps": 1}
    kit.trainer(callbacks=[saver], logger=CSVLogger("logs"), accumulate_grad_batches=2, **flags).fit(kit.Regression())
    first, *_, last = caplog.messages
    assert first == (
        f"Training on 1 x {device}, SingleDeviceStrategy, precision 32-true, global batch 8 (4 x 2 accumulated)."
    )
    files = f"Best checkpoint: {tmp_path}/points/best.ckpt; Last checkpoint: {tmp_path}/points/last.ckpt"
    assert last == f"{files}; Logs: logs/lightning_logs/version_0"
    caplog.clear()
    with pytest.warns(UserWarning, match="callbacks that this Trainer lacks"):
        trainer = kit.trainer(max_epochs=2, precision="bf16-mixed", micro_batch_size=3, **flags)
        trainer.fit(kit.Regression(), ckpt_path="points/last.ckpt")
    first, last = caplog.messages
    assert re.search(r"bf16-mixed, global batch 4, micro-batches of 3. Resuming from \S*last.ckpt at step 2.$", first)
    assert last.startswith("Training is over")


def test_a_run_that_stops_early_says_why(caplog):
    trainer = kit.trainer(max_epochs=9, callbacks=[EarlyStopping("val", patience=2)])
    trainer.fit(kit.Validated(), kit.numbers(1), kit.numbers(3))
    assert caplog.messages[-1] == "Training is over: val, now 3, has not beaten 3 in 2 checks."


@ranks(2)
def test_the_first_line_counts_the_ranks():
    (handler := logging.Handler()).emit = (records := []).append
    (log := logging.getLogger("fulmen")).addHandler(handler)
    log.setLevel(logging.INFO)
    for data, batch in (
        (kit.numbers(*range(6), batch_size=3), "global batch 6 (3 x 2 ranks)"),
        ([torch.ones(1)], "2 b"),
    ):
        records.clear()
        kit.trainer(strategy="ddp", devices=2, use_distributed_sampler=type(data) is not list).fit(
            kit.OneWeight(), data
        )
        lines = [line for line in map(logging.LogRecord.getMessage, records) if line.startswith("Training on")]
        assert len(lines) == 1 - torch.distributed.get_rank()
        assert all(f"2 x CPU, DDPStrategy, precision 32-true, {batch}" in line for line in lines)


class SlowSamples:
    def __init__(self, clock, *seconds):
        self.clock, self.seconds = clock, seconds

    def __len__(self):
        return len(self.seconds)

    def __getitem__(self, index):
        self.clock.add_(self.seconds[index])
        return torch.ones(())


@pytest.mark.parametrize("accelerator", ACCELERATORS)
@pytest.mark.parametrize(
    ("loader", "notice"),
    [
        (lambda clock: DataLoader(SlowSamples(clock, *[3] * 9)), "75% of the time. Give the DataLoader num_workers=5"),
        (lambda clock: SlowSamples(clock, *[3] * 9), "75% of the time. Make the batches in the workers"),
        (lambda clock: DataLoader(SlowSamples(clock, *[0.9] * 9)), None),
        (lambda clock: DataLoader(SlowSamples(clock, 99, *[0] * 99)), None),
    ],
)
def test_waiting_for_data_is_told_once(loader, notice, accelerator, clock, caplog, monkeypatch):
    monkeypatch.setattr(waiting, "suggested_max_num_workers", lambda processes: 5)
    data = loader(clock)
    kit.trainer(accelerator=accelerator, devices=1, max_epochs=9, max_steps=30).fit(taking(clock, 1), data)
    notices = [line for line in caplog.messages if "waits for data" in line]
    assert len(notices) == bool(notice) and all(notice in line for line in notices)


@pytest.mark.gpu
def test_a_busy_gpu_has_not_waited(clock, caplog, monkeypatch):
    monkeypatch.setattr(torch.cuda.Stream, "query", lambda self: False)
    kit.trainer(accelerator="cuda", devices=1).fit(taking(clock, 1), DataLoader(SlowSamples(clock, *[3] * 20)))
    assert "waits for data" not in caplog.text and "Training is over" in caplog.text


@pytest.mark.parametrize(
    ("dataset", "in_first_batches", "advice"),
    [(torch.ones(4), 0, "num_workers=0"), ([1], 9, "persistent_workers=True"), ([1], 1, "all spare cores")],
)
def test_the_advice_for_a_loader_with_workers(dataset, in_first_batches, advice, monkeypatch):
    monkeypatch.setattr(waiting, "suggested_max_num_workers", lambda processes: 1)
    waits = waiting.DataWaits()
    waits._waited, waits._waited_for_first = 10, in_first_batches
    assert advice in waits._advice(DataLoader(dataset, num_workers=1), 1)
