"""A run with a planted fault says which rank it is due to, and where that rank is."""

import contextlib
import os
import re
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
from breadth import breadth
from forked_script import ForkedScript

import fulmen as L
from fulmen.distributed.stalls.report import describe, name_ranks
from fulmen.distributed.stalls.whereabouts import Whereabouts
from fulmen.errors import MisconfigurationException

SCRIPT = Path(__file__).with_name("planted_fault.py")
SHARDING = ["fsdp", "tensor_parallel", "pipeline_parallel", "context_parallel", "expert_parallel", "deepspeed_stage_3"]
LATE_LINE = r"late, at planted_fault.py:\d+ in wait_for_the_test: time.sleep\(0.05\)  # the late line"
REPORT = "No rank has made progress for 1 s"
ENDED = "The run has ended."


class Job:
    """Ranks that are started one by one, as by srun, so that rank zero holds the store. Or else one that starts all."""

    def __init__(self, *arguments, ranks=2, is_external=True, **flags):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = [sys.executable, SCRIPT, *arguments, repr({"devices": ranks, **flags})]
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
        variables = [{**place, "LOCAL_RANK": str(rank)} for rank in range(ranks)] if is_external else [{}]
        self.processes = [ForkedScript(command, os.environ | own) for own in variables]
        self._text = ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def read_until(self, pattern):
        deadline = time.monotonic() + 45
        while not re.search(pattern, self._text):
            assert time.monotonic() < deadline, self._text
            self._text += "".join(process.read_so_far() for process in self.processes)
            time.sleep(0.05)
        return self._text

    def output(self):
        return self._text + "".join(process.communicate(timeout=45)[0] for process in self.processes)

    @property
    def codes(self):
        return [process.returncode for process in self.processes]


def check_report(front_door, strategy, late, ranks=2, **flags):
    with Job(front_door, strategy, "sleeps", late, ranks=ranks, **flags) as job:
        job.read_until(r"waits? in .*\n")
        time.sleep(1.5)  # in which no second report may come
        Path("go on").touch()
        output = job.output()
    assert set(job.codes) == {0} and output.count(ENDED) == ranks, output
    assert len(re.findall(f"{REPORT}.*\n  Rank {late} is {LATE_LINE}\n  Ranks? [-, 0-9]+ waits? in ", output)) == 1, (
        output
    )
    return output


@pytest.mark.parametrize("strategy", breadth(["ddp"], ["ddp", "ddp_sharded", *SHARDING]))
def test_one_report_names_the_late_rank_and_its_line_and_the_run_goes_on(strategy):
    output = check_report("Trainer", strategy, late=0, ranks=3)
    assert strategy != "ddp" or "Ranks 1-2 wait in" in output


@pytest.mark.long
def test_the_same_under_fabric_and_where_fulmen_starts_the_ranks():
    assert "Rank 0 waits in all_reduce, from planted_fault.py" in check_report("Fabric", "ddp", late=1)
    for strategy in ("ddp", "ddp_fork"):
        for name in ("stalled", "go on"):
            Path(name).unlink()
        with Job("Trainer", strategy, "sleeps", 1, is_external=False) as job:
            job.read_until(f"Rank 1 is {LATE_LINE}")
            Path("go on").touch()
            assert ENDED in job.output()


@pytest.mark.gpu(count=2)
@pytest.mark.long
def test_the_same_on_gpus():
    check_report("Trainer", "fsdp", late=1, accelerator="cuda")


@pytest.mark.long
@pytest.mark.parametrize("rank", [0, 1])
def test_a_suspended_rank_is_named_even_if_it_holds_the_store(rank):
    with Job("Trainer", "ddp", "is suspended", rank) as job:
        job.read_until(f"(?s){REPORT}.*Rank {rank}.* does not answer")
        os.kill(job.processes[rank].pid, signal.SIGCONT)
        assert job.output().count(ENDED) == 2


@pytest.mark.long
def test_ranks_that_wait_for_each_other():
    with Job("Fabric", "ddp", "waits alone", 0) as job:
        output = job.read_until("No rank is late")
    assert "Rank 0 waits in barrier" in output and "Rank 1 waits in all_reduce" in output


@pytest.mark.parametrize(("strategy", "rank"), breadth([("fsdp", 0)], [(each, r) for each in SHARDING for r in (0, 1)]))
def test_generate_on_one_rank_is_an_error_that_names_it(strategy, rank):
    with Job("Trainer", strategy, "generates", rank, report_stall_after=300) as job:
        output = job.output()
    assert f"Rank {rank} has called net through generate, but not all ranks do" in output and job.codes == [1, 1]
    assert f"Rank {rank} has failed with MisconfigurationException" in output


@pytest.mark.long
def test_so_is_evaluating_on_one_rank_under_fabric_with_the_real_patience():
    with Job("Fabric", "fsdp", "calls", 1, is_quick=False, report_stall_after=300) as job:
        output = job.output()
    assert "Rank 1 has called Net, but not all ranks do" in output and "Rank 0 waits in all_reduce" in output


@pytest.mark.long
@pytest.mark.parametrize("strategy", SHARDING)
def test_a_rank_that_is_only_late_for_such_a_call_is_waited_for(strategy):
    with Job("Trainer", strategy, "generates late", 1, report_stall_after=300) as job:
        assert job.output().count(ENDED) == 2


@pytest.mark.parametrize(("is_external", "after"), breadth([(True, 1)], [(True, 1), (True, 300), (False, 300)]))
def test_a_stalled_run_ends_on_sigterm(is_external, after):
    with Job("Trainer", "ddp", "sleeps", 1, is_external=is_external, report_stall_after=after) as job:
        while not Path("stalled").exists():
            assert job.processes[0].poll() is None, job.output()
            time.sleep(0.05)
        time.sleep(0.5)
        os.kill(job.processes[0].pid, signal.SIGTERM)  # the one that is inside a collective
        output = job.output()
    assert re.search(f"SIGTERM ends the run.*\n  Rank 1 is {LATE_LINE}", output) and set(job.codes) == {143}


CASES = [("Trainer", each, "dies", 1) for each in ("ddp", *SHARDING)]
CASES += [("Trainer", "ddp", "dies", 0), ("Fabric", "ddp", "dies", 2), ("Fabric", "fsdp", "raises", 1)]


@pytest.mark.parametrize(("front_door", "strategy", "fault", "rank"), breadth(CASES[:1], CASES))
def test_the_others_name_a_rank_that_has_died(front_door, strategy, fault, rank):
    with Job(front_door, strategy, fault, rank, ranks=3, report_stall_after=300) as job:
        outputs = [process.communicate(timeout=45)[0] for process in job.processes]
    del outputs[rank]
    cause = "has failed with KeyError" if fault == "raises" else "does not answer"
    for output in outputs:
        assert re.search(f"RankError: The connection to another rank is lost.\n.*Rank {rank}.*{cause}", output), output


@pytest.mark.long
def test_after_the_timeout_they_name_the_late_rank():
    with Job("Trainer", "impatient", "sleeps", 0, report_stall_after=300) as job:
        output, _ = job.processes[1].communicate(timeout=45)
    assert re.search(f"RankError: The timeout has passed while ranks waited.\n.*Rank 0 is {LATE_LINE}", output), output


def test_a_report_on_512_ranks_is_short():
    def waiting(place):
        return Whereabouts(place=place, collective="all_reduce", started={"0": 5})

    answers = [waiting("train.py:9 in main: trainer.fit(model)") for _ in range(512)]
    answers[300] = Whereabouts(place="data.py:4 in load: file.read()", started={"0": 4}, has_gpu=True)
    answers[301] = Whereabouts(place="train.py:5 in step: loss.item()", started={"0": 5}, has_gpu=True)
    answers[8:16] = [None] * 8
    assert describe(answers).splitlines() == [
        "  Ranks 8-15 do not answer: killed, suspended, or busy in code that holds Python's lock.",
        "  Rank 300 is late, at data.py:4 in load: file.read()",
        "  Rank 301 waits in a collective on the GPU, from train.py:5 in step: loss.item()",
        "  Ranks 0-7, 16-299, 302-511 wait in all_reduce, from train.py:9 in main: trainer.fit(model)",
    ]
    assert len(describe([waiting(f"line {rank}") for rank in range(512)]).splitlines()) <= 13
    assert name_ranks(range(0, 512, 2)) == "256 ranks (0, 2, 4, 6, 8, 10, 12, ..., 510)"


@pytest.mark.parametrize("value", [0, -1, "300", True, float("nan")])
def test_the_flag_is_checked(value):
    for front_door in (L.Trainer, L.Fabric):
        with pytest.raises(MisconfigurationException, match="report_stall_after"):
            front_door(report_stall_after=value)
