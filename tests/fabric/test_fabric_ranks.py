"""Launching, collectives, callbacks and loggers."""

import csv
import pathlib
import subprocess
import sys
import time

import pytest
import torch
from fabric_kit import assert_close, both_accelerators, by_torch_alone, fabric_for, train, weights
from strategy_kit import ranks

import fulmen as L
from fulmen.compat.collectives import TorchCollective
from fulmen.fabric import SpikeDetection, ThroughputMonitor
from fulmen.loggers import CSVLogger
from fulmen.strategies import DDPShardedStrategy, DDPStrategy
from fulmen.utils.spikes import TrainingSpikeException


def rows_in(folder):
    with open(f"{folder}/metrics.csv") as file:
        return list(csv.DictReader(file))


def trained_and_logged(fabric, name):
    fabric.log(name, torch.tensor(fabric.world_size), step=2)
    assert len(set(fabric.strategy.ranks.all_gather_object(fabric.logger.log_dir))) == 1
    return weights(train(fabric)[0])


class Own(L.Fabric):
    def run(self, name):
        return trained_and_logged(self, name)


@pytest.mark.parametrize("by_subclass", [False, True])
def test_a_function_runs_in_new_processes(by_subclass):
    strategy = DDPShardedStrategy(start_method="forkserver") if by_subclass else "ddp_fork"
    fabric = Own(accelerator="cpu", strategy=strategy, devices=2, loggers=CSVLogger("logs"))
    found = fabric.run("ranks") if by_subclass else fabric.launch(trained_and_logged, name="ranks")
    torch.testing.assert_close(found, weights(by_torch_alone()[0]))
    assert rows_in(fabric.logger.log_dir) == [{"ranks": "2", "step": "2"}]


SCRIPT = """
import lightning as L
from lightning.fabric.loggers import CSVLogger

fabric = L.Fabric(accelerator="cpu", devices=2, loggers=CSVLogger(root_dir="logs", name="own"))
fabric.launch()
fabric.log("sum", fabric.all_reduce(fabric.global_rank + 1, reduce_op="sum"))
fabric.print(fabric.logger.root_dir, type(fabric).__module__)
"""


TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.mark.long(but_for=["itself"])
@pytest.mark.parametrize("starter", [[], TORCHRUN], ids=["by itself", "torchrun"])
def test_a_script_goes_on_in_each_rank_and_its_logs_are_written_at_exit(starter):
    pathlib.Path("script.py").write_text(SCRIPT)
    command = [sys.executable, *starter, "-m", "fulmen", "run", "script.py"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (0, "logs fulmen.fabric.fabric\n"), ended.stderr
    assert starter or not ended.stderr
    assert rows_in("logs/own/version_0") == [{"sum": "3", "step": "0"}]


@both_accelerators
@ranks(2)
def test_collectives_take_nested_data(accelerator):
    fabric = fabric_for("ddp", 2, accelerator)
    rank = fabric.global_rank
    gathered = fabric.all_gather({"count": rank, "both": [rank / 2, fabric.to_device(torch.full((3,), rank))]})
    assert gathered["count"].tolist() == [0, 1] and gathered["count"].device == fabric.device
    assert gathered["both"][0].tolist() == [0, 0.5] and gathered["both"][1].shape == (2, 3)
    own = torch.tensor(float(rank), device=fabric.device, requires_grad=True)
    fabric.all_gather(own, sync_grads=True).sum().backward()
    assert own.grad == 2
    reduced = fabric.all_reduce({"loss": own, "count": rank})
    assert reduced["loss"] is own and own == reduced["count"] == 0.5
    assert fabric.all_reduce([rank], reduce_op="max")[0] == 1 and fabric.broadcast({"of": rank}, 1) == {"of": 1}

    with fabric.rank_zero_first():
        assert pathlib.Path("made").exists() == (rank == 1)
        time.sleep(0.1)
        pathlib.Path("made").touch()

    collective = TorchCollective().setup().create_group(backend="gloo")
    assert collective.broadcast_object_list([rank], src=1) == [1] and collective.world_size == 2
    assert collective.all_reduce(torch.tensor(rank + 1), op="sum") == 3
    collective.teardown()


@pytest.mark.long
@ranks(3)
def test_some_ranks_train_in_a_group_of_their_own():
    world = TorchCollective().setup(backend="gloo")
    trainers = TorchCollective().create_group(ranks=[1, 2])
    if world.rank:
        fabric = L.Fabric(accelerator="cpu", devices=3, strategy=DDPStrategy(process_group=trainers.group))
        model, _ = train(fabric, clip={"max_norm": 0.3}, split=lambda _, batch: batch[trainers.rank :: 2])
        assert_close(model, by_torch_alone(clip={"max_norm": 0.3})[0])
    world.barrier()


def test_one_process_adds_no_axis():
    assert fabric_for("auto", 1).all_gather(torch.ones(3)).shape == (3,)


def test_callbacks_get_the_arguments_that_they_take():
    heard = []

    class Listener:
        def on_step(self, loss):
            heard.append(loss)

        def on_after_setup(self, fabric, module):
            heard.append("setup")

        def on_after_optimizer_step(self, strategy, optimizer):
            heard.append(type(optimizer).__name__)

    fabric = fabric_for("auto", 1, callbacks=[Listener(), SpikeDetection(warmup=2)])
    fabric.call("on_step", loss=1, batch=2)
    train(fabric)
    assert heard == [1, "setup", *["SGD"] * 5]
    with pytest.raises(TrainingSpikeException, match="batch 3"):
        for index, loss in enumerate([1.0, 9.0, 1.0, 99.0]):
            fabric.call("on_train_batch_end", fabric=fabric, loss=torch.tensor(loss), batch=None, batch_idx=index)


def test_throughput_is_logged():
    fabric = fabric_for("auto", 1, loggers=CSVLogger("logs"))
    monitor = ThroughputMonitor(fabric, window_size=2)
    for step in (1, 2):
        monitor.update(time=step / 2, batches=step, samples=8 * step)
    assert monitor.compute_and_log()["device/samples_per_sec"] == 16
    fabric.logger.save()
    assert [(row["step"], row["samples"]) for row in rows_in(fabric.logger.log_dir)] == [("0", "16")]
    with pytest.raises(ValueError, match="not one number"):
        fabric.log("vector", torch.ones(2))
