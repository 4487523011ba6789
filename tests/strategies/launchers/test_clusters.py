"""Restarts by real torchrun agents, SLURM's ways of handing out GPUs, and scripts that are run again."""

import multiprocessing
import os
import socket
import sys
from pathlib import Path

import cluster_job
import pytest
import torch
from test_processes import finish, free_port, start

from fulmen.strategies.launchers import meeting

SCRIPT = [sys.executable, cluster_job.__file__]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]


def noted(name):
    return sorted(Path(name).read_text().splitlines())


def assert_each_sample_once():
    assert sorted(map(int, noted("seen"))) == list(range(24))


@pytest.mark.long
def test_torchrun_restarts_a_dead_rank_and_workers_end_their_group():
    options = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    code, output = finish(start("event=die", command=[*TORCHRUN, *options, SCRIPT[1]]))

    assert code == 0, output
    assert noted("started") == [f"{rank} of 2 on cpu at {step}" for rank in range(2) for step in (0, 3)]
    assert_each_sample_once()
    assert noted("group at exit")[:2] == ["False", "False"]


@pytest.mark.long
def test_torchrun_goes_on_with_one_node_fewer():
    def agent(is_host):
        settings = f"is_host={is_host},last_call_timeout=6,keep_alive_interval=1"
        options = ["--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-id=a", f"--rdzv-conf={settings}"]
        command = [*TORCHRUN, *options, f"--rdzv-endpoint=127.0.0.1:{port}", SCRIPT[1], "num_nodes=2"]
        return start(command=command, LOSES_NODE="" if is_host else "yes")

    port = free_port()
    staying, lost = agent(True), agent(False)
    (code, output), _ = finish(staying), finish(lost)

    assert code == 0, output
    assert noted("started") == ["0 of 1 on cpu at 3", "0 of 2 on cpu at 0", "1 of 2 on cpu at 0"]
    assert_each_sample_once()


def in_processes(target, *variables, **flags):
    """One process for each dict of variables."""
    context = multiprocessing.get_context("forkserver")
    arguments = [
        (target, os.getcwd(), {**os.environ, **{k: str(v) for k, v in own.items()}}, flags) for own in variables
    ]
    processes = [context.Process(target=enter, args=each) for each in arguments]
    for step in ("start", "join"):
        [getattr(process, step)() for process in processes]
    assert [process.exitcode for process in processes] == [0] * len(variables)


def enter(target, folder, variables, flags):
    os.chdir(folder)
    os.environ.update(variables)
    target(**flags)


def test_workers_meet_in_a_used_store_whatever_their_agents_have_counted():
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
    shared |= {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "LOCAL_RANK": 0}
    for epochs, counts in enumerate([(0, 0), (0, 1)], start=1):
        own = [{"RANK": rank, "GROUP_RANK": rank, "TORCHELASTIC_RESTART_COUNT": counts[rank]} for rank in range(2)]
        in_processes(cluster_job.main, *(shared | each for each in own), max_epochs=epochs)
    assert noted("started") == [f"{rank} of 2 on cpu at {step}" for rank in range(2) for step in (0, 6)]


def slurm_tasks(nodes):
    shared = {"SLURM_NTASKS": len(nodes), "SLURM_NNODES": 2, "SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": free_port()}
    return [
        shared | {"SLURM_PROCID": rank, "SLURM_NODEID": node, "SLURM_LOCALID": nodes[:rank].count(node)}
        for rank, node in enumerate(nodes)
    ]


@pytest.mark.parametrize(
    ("nodes", "flags", "ranks"),
    [([0, 0, 1], {}, 3), ([0, 1], {"devices": 2, "num_nodes": 2, "strategy": "ddp_fork"}, 4)],
    ids=["unequal nodes", "one task a node"],
)
def test_slurm_on_two_nodes(nodes, flags, ranks):
    in_processes(cluster_job.main, *slurm_tasks(nodes), **flags)
    assert noted("started") == [f"{rank} of {ranks} on cpu at 0" for rank in range(ranks)]
    assert_each_sample_once()


@pytest.mark.gpu(count=2)
def test_slurm_tasks_that_each_see_only_their_own_gpu():
    tasks = [
        start(
            "accelerator=auto",
            *devices,
            command=SCRIPT,
            fresh=True,
            CUDA_VISIBLE_DEVICES=gpu,
            **task | {"SLURM_NNODES": 1},
        )
        for gpu, (task, devices) in enumerate(zip(slurm_tasks([0, 0]), [[], ["devices=2"]], strict=True))
    ]
    for code, output in map(finish, tasks):
        assert code == 0, output
    assert noted("started") == [f"{rank} of 2 on cuda:0 at 0" for rank in range(2)]
    assert_each_sample_once()


@pytest.mark.long
def test_no_rank_waits_for_a_first_rank_that_caught_its_error_and_left():
    code, output = finish(start("event=raise", "strategy=ddp", "devices=2", command=SCRIPT))
    assert code == 7, output


HYDRA = """
import subprocess, cluster_job, hydra

def without_pass_fds(self, *args, start=subprocess.Popen.__init__, **kwargs):  # as on Windows
    assert not kwargs.get("pass_fds")
    start(self, *args, **kwargs)

subprocess.Popen.__init__ = without_pass_fds

@hydra.main(version_base=None)
def main(config):
    cluster_job.main(strategy="ddp", devices=2)

main()
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("arguments", "folders"),
    [(["hydra.run.dir=out/${now:%S.%f}"], 1), (["hydra.sweep.dir=out/${now:%S.%f}", "+seed=1,2", "--multirun"], 2)],
    ids=["run", "sweep"],
)
def test_all_ranks_of_a_hydra_script_share_its_folder(arguments, folders):
    Path("train.py").write_text(HYDRA)
    path = os.pathsep.join([os.environ["PYTHONPATH"], os.path.dirname(cluster_job.__file__)])
    code, output = finish(
        start("hydra.job.chdir=True", *arguments, command=[sys.executable, "train.py"], PYTHONPATH=path)
    )

    assert code == 0, output
    assert len(os.listdir("out")) == 1
    assert [noted(file) for file in Path("out").rglob("started")] == [
        [f"{n} of 2 on cpu at 0" for n in (0, 1)]
    ] * folders


@pytest.mark.parametrize(
    ("own_name", "main_address", "for_nccl", "expected"),
    [
        ("10.0.0.1", "10.0.0.9", "", None),
        ("127.0.1.1", "10.0.0.9", "", "eth0"),
        ("127.0.1.1", "localhost", "", "eth0"),
        (None, "localhost", "^docker", "eth0"),
        ("10.0.0.1", "10.0.0.9", "=ib,ib0", "ib0"),
        ("10.0.0.1", "10.0.0.9", "ib", "ib0"),
    ],
)
def test_on_several_nodes_gloo_gets_an_interface_that_leads_to_them(
    own_name, main_address, for_nccl, expected, monkeypatch
):
    def resolve(*args):
        if own_name is None:
            raise socket.gaierror
        return [(0, 0, 0, "", (own_name, 0))]

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", for_nccl)
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(meeting, "_source_towards", {"localhost": "127.0.0.1", "10.0.0.9": "10.0.0.1"}.get)
    monkeypatch.setattr(meeting, "_interfaces", lambda: {"lo": "127.0.0.1", "eth0": "10.0.0.1", "ib0": "10.1.0.1"})
    (store := torch.distributed.HashStore()).set("far address", "10.0.0.9")
    assert meeting._interface_to_nodes(store, 0, 2, main_address) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="only there is an interface chosen")
def test_the_route_to_loopback_is_found():
    assert meeting._interfaces()["lo"] == meeting._source_towards("127.0.0.1") == "127.0.0.1"
