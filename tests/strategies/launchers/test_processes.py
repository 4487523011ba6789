"""Real scripts: every way of launching gives the same run, signals save it, and failures leave no process behind."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import job
import psutil
import pytest
import torch
from breadth import IS_FULL
from forked_script import ForkedScript

JOB = [sys.executable, str(Path(job.__file__))]


def start(*arguments, command=JOB, fresh=False, **variables):
    """A script is forked, unless it is to be `fresh`: for tests of what a new interpreter does, or how one ends."""
    words, env = [*command, *map(str, arguments)], os.environ | {name: str(value) for name, value in variables.items()}
    if not (fresh or IS_FULL or command[1] == "-m"):
        return ForkedScript(words, env)
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(words, env=env, start_new_session=True, **output)


def finish(process):
    """The exit code and output. The pipe only ends once every process that inherited it has."""
    try:
        output = process.communicate(timeout=150)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    return process.returncode, output


def assert_no_rank_is_left(folder):
    pids = [int(file.read_text()) for file in folder.glob("pid*")]
    assert pids
    deadline = time.monotonic() + 10
    while alive := [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"]:
        assert time.monotonic() < deadline, alive
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def assert_equals_unbroken_run(folder, devices):
    (folder / "unbroken").mkdir()
    job.main(folder / "unbroken", "ddp_fork" if devices > 1 else "auto", devices)
    torch.testing.assert_close(
        *(torch.load(each / "result.pt") for each in (folder, folder / "unbroken")), rtol=0, atol=0
    )


@pytest.mark.long
def test_two_nodes_with_two_torchrun_agents(tmp_path):
    shared = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *shared]
    agents = [
        start(tmp_path, "auto", 1, "", "num_nodes=2", command=[*torchrun, f"--node-rank={node}", JOB[1]])
        for node in range(2)
    ]
    for code, output in map(finish, agents):
        assert code == 0, output
    assert_equals_unbroken_run(tmp_path, 2)


@pytest.mark.parametrize(("name", "requeued"), [("SIGUSR1", ["requeue 77"]), ("SIGTERM", [])])
def test_slurm_tasks_find_each_other_and_only_the_requeue_signal_requeues(name, requeued, tmp_path):
    scontrol, calls = tmp_path / "scontrol", tmp_path / "calls"
    scontrol.write_text(f'#!/bin/sh\necho "$@" >> {calls}\n')
    scontrol.chmod(0o755)
    calls.touch()
    shared = {"SLURM_NTASKS": 2, "SLURM_NNODES": 1, "SLURM_JOB_ID": 77, "SLURM_NODELIST": "127.0.0.1"}
    shared |= {"MASTER_PORT": free_port(), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    tasks = [
        start(tmp_path, "auto", "auto", f"self:{name}", SLURM_PROCID=task, SLURM_LOCALID=task, **shared)
        for task in range(2)
    ]

    for code, output in map(finish, tasks):
        assert code == 128 + signal.Signals[name], output
    assert calls.read_text().splitlines() == requeued


@pytest.mark.long(but_for=["auto", "ddp-2-self"])
@pytest.mark.parametrize(
    ("strategy", "devices", "event", "settings"),
    [
        ("auto", 1, "self:SIGTERM", []),
        ("auto", 1, "group:SIGINT", ["workers=2"]),
        ("ddp", 2, "self:SIGTERM", []),
        ("ddp", 2, "group:SIGUSR1", ["workers=1"]),
        ("ddp_spawn", 2, "group:SIGTERM", []),
    ],
)
def test_a_signal_saves_and_the_same_command_finishes_the_run(strategy, devices, event, settings, tmp_path):
    code, output = finish(start(tmp_path, strategy, devices, event, *settings, fresh=strategy == "ddp_spawn"))

    assert code == 128 + signal.Signals[event.split(":")[1]], output
    assert torch.load(tmp_path / "saved" / "interrupted.ckpt")["global_step"] in ([14] if devices == 1 else [14, 15])
    assert "Traceback" not in output
    assert_no_rank_is_left(tmp_path)
    job.main(tmp_path, "ddp_fork" if devices > 1 else "auto", devices, "", *settings)
    assert_equals_unbroken_run(tmp_path, devices)
    assert len(list((tmp_path / "saved").iterdir())) == 1


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    code, output = finish(start(tmp_path, "auto", 1, "self:SIGINT:SIGINT", fresh=True))
    assert code == -signal.SIGINT, output
    assert not (tmp_path / "saved").exists()


def test_without_checkpointing_a_signal_stops_and_saves_nothing(tmp_path):
    with pytest.raises(SystemExit) as stop:
        job.main(tmp_path, "auto", 1, "self:SIGTERM", "enable_checkpointing=False")
    assert stop.value.code == 143
    assert not list(tmp_path.rglob("*.ckpt"))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_in_a_notebook_ctrl_c_saves_and_python_lives_on(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    with pytest.raises(KeyboardInterrupt):
        job.main(tmp_path, "auto", 1, "self:SIGINT")
    job.main(tmp_path, "auto", 1)
    monkeypatch.undo()
    assert_equals_unbroken_run(tmp_path, 1)


@pytest.mark.long(but_for=["fork"])
@pytest.mark.parametrize(
    ("strategy", "event", "messages"),
    [
        ("ddp", "raise", ["Rank 1 raised", "in training_step", "the last rank fails"]),
        ("ddp", "self:SIGKILL", ["Rank 1 was killed by SIGKILL"]),
        ("ddp_fork", "self:SIGKILL", ["Rank 1 was killed by SIGKILL"]),
    ],
)
def test_a_failed_rank_ends_all_and_is_named(strategy, event, messages, tmp_path):
    code, output = finish(start(tmp_path, strategy, 2, event, fresh=event == "raise"))

    assert code == 1, output
    assert all(message in output for message in messages), output
    assert_no_rank_is_left(tmp_path)


@pytest.mark.long(but_for=["fork"])
@pytest.mark.parametrize("strategy", ["ddp", "ddp_fork"])
def test_no_rank_outlives_a_killed_parent(strategy, tmp_path):
    process = start(tmp_path, strategy, 2, "wait")
    while not (tmp_path / "waiting").exists():
        assert process.poll() is None, finish(process)
        time.sleep(0.05)
    process.kill()

    assert_no_rank_is_left(tmp_path)
    assert finish(process)[0] == -signal.SIGKILL


@pytest.mark.long
def test_sigkill_at_random_moments_loses_nothing():
    script = Path(job.__file__).parents[3] / "benchmarks" / "kills.py"
    code, output = finish(start("--kills", 6, command=[sys.executable, str(script)], fresh=True))
    assert code == 0, output
    assert "the same weights" in output
