"""What the variables of SLURM and torchrun, as their manuals describe them, make of the Trainer's flags."""

import os
import signal

import pytest
import torch
from kit import OneWeight, batches, on_ranks, trainer

from fulmen.errors import MisconfigurationException, Preempted
from fulmen.plugins import SLURMEnvironment


def slurm(**variables):
    os.environ.update({f"SLURM_{name}": str(value) for name, value in {"JOB_ID": 77, **variables}.items()})


def place(run):
    return run.global_rank, run.world_size, run.local_rank, run.num_devices, run.node_rank, run.num_nodes


@pytest.mark.parametrize("flags", [{}, {"devices": 2, "num_nodes": 3}], ids=str)
@pytest.mark.parametrize("expected", [(0, 5, 0, 2, 0, 3), (3, 5, 1, 2, 1, 3), (4, 5, 0, 1, 2, 3)], ids=str)
def test_nodes_with_unequal_numbers_of_tasks(expected, flags):
    slurm(NTASKS=5, NNODES=3, TASKS_PER_NODE="2(x2),1", PROCID=expected[0], LOCALID=expected[2], NODEID=expected[4])
    assert place(trainer(**flags)) == expected


def test_a_step_on_a_part_of_the_job_goes_by_its_own_variables():
    def meeting_point(step):
        slurm(NTASKS=2, NNODES=4, NODELIST="gpu[01-04]", TASKS_PER_NODE="8(x4)", PROCID=1, LOCALID=1, STEP_ID=step)
        slurm(STEP_NUM_TASKS=2, STEP_NUM_NODES=1, STEP_NODELIST="gpu03", STEP_TASKS_PER_NODE=2)
        run = trainer()
        assert place(run) == (1, 2, 1, 2, 0, 1)
        return run.strategy.cluster_environment.main_address, run.strategy.cluster_environment.main_port

    first, second = meeting_point(0), meeting_point(1)
    assert first[0] == second[0] == "gpu03" and first[1] != second[1]


@pytest.mark.parametrize("shell", [{"TASK_PID": 1}, {"STEP_ID": 4294967290}], ids=["sbatch", "salloc"])
def test_without_srun_the_script_starts_its_ranks_itself(shell):
    slurm(NTASKS=4, NNODES=2, NODELIST="gpu[1-2]", TASKS_PER_NODE="2(x2)", PROCID=0, **shell)
    assert trainer().world_size == 1
    on_ranks().fit(model := OneWeight(), batches(3))
    assert model.applied == 3
    with pytest.raises(MisconfigurationException, match="srun --nodes=2 --ntasks-per-node=2"):
        trainer(devices=2, num_nodes=2)


def test_a_task_that_is_alone_on_its_node_starts_that_nodes_ranks():
    slurm(NTASKS=2, NNODES=2, PROCID=1, NODEID=1)
    assert place(run := trainer()) == (1, 2, 0, 1, 1, 2)
    assert run.strategy.cluster_environment.creates_processes_externally
    assert place(run := trainer(devices=4, num_nodes=2)) == (4, 8, 0, 4, 1, 2)
    assert not run.strategy.cluster_environment.creates_processes_externally


def test_flags_that_contradict_the_tasks_are_refused():
    slurm(NTASKS=4, NNODES=2, PROCID=0)
    with pytest.raises(MisconfigurationException, match="Pass devices=2, num_nodes=2"):
        trainer(devices=4, num_nodes=2)


@pytest.mark.parametrize("devices", [1, 2])
def test_the_slurm_plugin_outside_a_job(devices):
    run = on_ranks(devices, plugins=SLURMEnvironment(auto_requeue=False))
    run.fit(model := OneWeight(), batches(3))
    assert (model.applied, run.world_size) == (3, devices)


def test_outside_a_job_there_is_nothing_to_requeue():
    class Signalled(OneWeight):
        def on_train_batch_end(self, *args):
            signal.raise_signal(signal.SIGUSR1)

    with pytest.raises(Preempted):
        trainer(plugins=SLURMEnvironment()).fit(Signalled(), batches(1, 1))
    assert not os.listdir()


def test_the_nodes_variables_are_needed_only_when_the_ranks_start():
    run = on_ranks(num_nodes=2)
    assert (run.num_nodes, run.world_size) == (2, 4)
    with pytest.raises(MisconfigurationException, match=r"num_nodes=2.*MASTER_ADDR"):
        run.fit(OneWeight(), batches(1))


def test_torchrun_with_unequal_nodes_and_with_one_node_fewer():
    os.environ.update(TORCHELASTIC_RUN_ID="a", WORLD_SIZE="3", GROUP_WORLD_SIZE="2")
    os.environ.update(RANK="2", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_RANK="1")
    assert place(trainer()) == (2, 3, 0, 1, 1, 2)
    with pytest.raises(MisconfigurationException, match="num_nodes=3"):
        trainer(devices=1, num_nodes=3)
    os.environ.update(TORCHELASTIC_MAX_RESTARTS="1")
    assert place(trainer(devices=1, num_nodes=3)) == (2, 3, 0, 1, 1, 2)


@pytest.mark.gpu(count=2)
def test_one_task_uses_all_its_gpus_and_can_still_be_requeued():
    slurm(NTASKS=1, NNODES=1, PROCID=0, NODELIST="gpu1")
    run = trainer(accelerator="auto")
    assert (run.world_size, run.device_ids) == (torch.cuda.device_count(), list(range(torch.cuda.device_count())))
    assert run.strategy.cluster_environment.auto_requeue
    assert trainer(accelerator="auto", strategy="single_device").device_ids == [0]
