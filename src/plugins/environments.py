"""Cluster environments: who starts the processes, and how a process learns its rank."""

import os
import re
import signal
import subprocess
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

from ..errors import MisconfigurationException


class ClusterEnvironment(ABC):
    """Tells a process where it stands among the processes of a run."""

    @property
    @abstractmethod
    def creates_processes_externally(self) -> bool:
        """Whether the processes exist already, so that Fulmen must start none."""

    @property
    def main_address(self) -> str:
        """The host of rank zero."""
        return os.environ.get("MASTER_ADDR", "127.0.0.1")

    @property
    @abstractmethod
    def main_port(self) -> int:
        """The port on which the ranks meet."""

    @staticmethod
    @abstractmethod
    def detect() -> bool:
        """Whether this process runs in such an environment."""

    @abstractmethod
    def world_size(self) -> int:
        """The number of processes on all nodes."""

    @abstractmethod
    def global_rank(self) -> int:
        """This process's index among all processes."""

    @abstractmethod
    def local_rank(self) -> int:
        """This process's index on its node."""

    @abstractmethod
    def node_rank(self) -> int:
        """The index of this process's node."""

    def set_world_size(self, size: int) -> None:
        """Receive the size that follows from the Trainer's flags. An environment that knows better need not keep it."""

    def set_global_rank(self, rank: int) -> None:
        """Receive the rank that follows from the Trainer's flags. An environment that knows better need not keep it."""

    def layout(self) -> tuple[int, int] | None:
        """The processes on this node and the number of nodes, where the environment fixes them."""
        return None

    def fitted(self, devices: Any, num_nodes: int) -> tuple[Any, int]:
        """The Trainer's flags of these names, with what the environment decides filled in."""
        if (layout := self.layout()) is None:
            return devices, num_nodes
        if devices == "auto":
            return layout[0], layout[1] if num_nodes == 1 else num_nodes
        is_uneven = layout[0] * layout[1] != self.world_size()  # then no one count can be right on all nodes
        return min(devices, layout[0]) if is_uneven and isinstance(devices, int) else devices, num_nodes

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Raise if the Trainer's flags contradict the processes that were started."""
        layout = self.layout()
        if layout is not None and layout != (num_devices, num_nodes):
            raise MisconfigurationException(
                f"The job was started with {layout[0]} process(es) on each of {layout[1]} node(s), but the Trainer has "
                f"devices={num_devices} and num_nodes={num_nodes}. Pass devices={layout[0]}, num_nodes={layout[1]}, "
                "leave both out, or start the job with other numbers."
            )

    def teardown(self) -> None:
        """Called when a run ends."""


class LightningEnvironment(ClusterEnvironment):
    """No scheduler: Fulmen starts the processes of each node.

    For several nodes, set `MASTER_ADDR`, `MASTER_PORT` and `NODE_RANK` on each.
    """

    def __init__(self) -> None:
        self._global_rank = 0
        self._world_size = 1

    @property
    def creates_processes_externally(self) -> bool:
        return "LOCAL_RANK" in os.environ

    @property
    def main_port(self) -> int:
        """`MASTER_PORT`, or 0 for any free port."""
        return int(os.environ.get("MASTER_PORT", 0))

    @staticmethod
    def detect() -> bool:
        return True

    def world_size(self) -> int:
        return self._world_size

    def global_rank(self) -> int:
        return self._global_rank

    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", 0))

    def node_rank(self) -> int:
        return int(os.environ.get("NODE_RANK", os.environ.get("GROUP_RANK", 0)))

    def set_world_size(self, size: int) -> None:
        self._world_size = size

    def set_global_rank(self, rank: int) -> None:
        self._global_rank = rank


class TorchElasticEnvironment(ClusterEnvironment):
    """Processes started by `torchrun`."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_port(self) -> int:
        return int(os.environ["MASTER_PORT"])

    @staticmethod
    def detect() -> bool:
        return "TORCHELASTIC_RUN_ID" in os.environ

    def world_size(self) -> int:
        return int(os.environ["WORLD_SIZE"])

    def global_rank(self) -> int:
        return int(os.environ["RANK"])

    def local_rank(self) -> int:
        return int(os.environ["LOCAL_RANK"])

    def node_rank(self) -> int:
        return int(os.environ.get("GROUP_RANK", 0))

    def layout(self) -> tuple[int, int]:
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", self.world_size()))
        return per_node, int(os.environ.get("GROUP_WORLD_SIZE", self.world_size() // per_node))

    def fitted(self, devices: Any, num_nodes: int) -> tuple[Any, int]:
        may_restart = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0  # and then with other nodes
        return super().fitted(devices, self.layout()[1] if may_restart else num_nodes)


class KubeflowEnvironment(TorchElasticEnvironment):
    """The pods of a Kubeflow `PyTorchJob`, each with one process. Pass it in `plugins`, as it is not detected."""

    @staticmethod
    def detect() -> bool:
        return False  # any other pod of Kubernetes may have the same variables

    def world_size(self) -> int:
        return _variable_of_pod("WORLD_SIZE")

    def global_rank(self) -> int:
        return _variable_of_pod("RANK")

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.global_rank()

    def layout(self) -> tuple[int, int]:
        return 1, self.world_size()

    def fitted(self, devices: Any, num_nodes: int) -> tuple[Any, int]:
        return ClusterEnvironment.fitted(self, devices, self.world_size() if num_nodes == 1 else num_nodes)


def _variable_of_pod(name: str) -> int:
    if not os.environ.get(name, "").isdecimal():
        raise MisconfigurationException(
            f"KubeflowEnvironment needs the variable {name}, which a PyTorchJob gives each of its pods. Outside of "
            "one, leave that plugin out."
        )
    return int(os.environ[name])


class SLURMEnvironment(LightningEnvironment):
    """A SLURM job. The tasks of `srun` are the ranks, but a task that is alone on its node may start that node's.

    Args:
        auto_requeue: Whether to put the job back in the queue after `requeue_signal` has saved and stopped it.
        requeue_signal: The signal that SLURM is told to send before the time limit. The default is SIGUSR1.
    """

    # For subclasses that skip `__init__`.
    _global_rank = 0
    _world_size = 1

    def __init__(self, auto_requeue: bool = True, requeue_signal: signal.Signals | None = None) -> None:
        super().__init__()
        self.auto_requeue = auto_requeue
        self.requeue_signal = requeue_signal or getattr(signal, "SIGUSR1", None)

    @cached_property
    def _tasks(self) -> list[int]:  # steps ask for the rank, so it has to be quick
        return _slurm_tasks()

    @property
    def _tasks_are_ranks(self) -> bool:
        return max(self._tasks) > 1 or 1 < len(self._tasks) >= self._world_size

    @property
    def creates_processes_externally(self) -> bool:
        return self._tasks_are_ranks or super().creates_processes_externally

    @property
    def main_address(self) -> str:
        nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "127.0.0.1")
        return os.environ.get("MASTER_ADDR") or self.resolve_root_node_address(nodes)

    @property
    def main_port(self) -> int:
        if "MASTER_PORT" in os.environ or sum(self._tasks) == 1:
            return super().main_port
        # Derived from the job and step, so that two on one node do not meet.
        return 20000 + ((self.job_id() or 0) + 997 * int(os.environ.get("SLURM_STEP_ID", 0))) % 10000

    @staticmethod
    def detect() -> bool:
        is_shell = os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
        is_job = "SLURM_NTASKS" in os.environ or "SLURM_JOB_ID" in os.environ
        return is_job and "SLURM_PROCID" in os.environ and not is_shell

    @staticmethod
    def job_id() -> int | None:
        """The number of this job. Each task of a job array has its own, and keeps it when it is requeued."""
        job = os.environ.get("SLURM_JOB_ID", "")
        return int(job) if job.isdigit() else None

    @staticmethod
    def restart_count() -> int:
        """How often this job has been requeued."""
        return int(os.environ.get("SLURM_RESTART_COUNT") or 0)

    @staticmethod
    def resolve_root_node_address(nodes: str) -> str:
        """The first host of a node list such as `gpu[03-05,09],cpu1`."""
        return re.split(r"[,\s]", re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes))[0]

    def world_size(self) -> int:
        if self._tasks_are_ranks:
            return sum(self._tasks)
        return super().world_size()

    def global_rank(self) -> int:
        if self._tasks_are_ranks:
            return int(os.environ["SLURM_PROCID"])
        return super().global_rank()

    def local_rank(self) -> int:
        if self._tasks_are_ranks:
            return int(os.environ.get("SLURM_LOCALID", 0))
        return super().local_rank()

    def node_rank(self) -> int:
        if sum(self._tasks) > 1:
            return int(os.environ.get("SLURM_NODEID", 0))
        return super().node_rank()

    def layout(self) -> tuple[int, int] | None:
        tasks = self._tasks
        if sum(tasks) > 1:
            return (tasks[self.node_rank() % len(tasks)], len(tasks))
        return None

    def fitted(self, devices: Any, num_nodes: int) -> tuple[Any, int]:
        fitted = super().fitted(devices, num_nodes)
        if max(self._tasks) > 1:
            return fitted
        return (devices, fitted[1])

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        if num_nodes > 1 == sum(self._tasks) and self.detect() and "NODE_RANK" not in os.environ:
            raise MisconfigurationException(
                f"num_nodes={num_nodes}, but SLURM runs this script only once. Start it with "
                f"`srun --nodes={num_nodes} --ntasks-per-node={num_devices} python ...`."
            )
        if max(self._tasks) > 1 or num_nodes != len(self._tasks):
            super().validate_settings(num_devices, num_nodes)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tasks"}  # a copy may go to another job

    def requeue(self) -> None:
        """Put this job, or this task of a job array, back in the queue."""
        array = os.environ.get("SLURM_ARRAY_JOB_ID")
        if array:
            job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
        else:
            job = os.environ["SLURM_JOB_ID"]
        subprocess.run(["scontrol", "requeue", job], check=True)


def _slurm_tasks() -> list[int]:
    """How many tasks run this program on each node. The step's variables count, as the job may be larger."""
    variables = {name.removeprefix("SLURM_"): value for name, value in os.environ.items() if name.startswith("SLURM_")}
    # A batch script or the shell of `salloc` is told the job's numbers, but is one process.
    step = variables.get("STEP_ID", variables.get("STEPID"))
    is_batch = "TASK_PID" in variables or os.environ.get("ENVIRONMENT") == "BATCH"
    if "PROCID" not in variables or (is_batch if step is None else not 0 <= int(step) < 2**31):
        return [1]
    total = int(variables.get("STEP_NUM_TASKS", variables.get("NTASKS", 1)))
    listed = variables.get("STEP_TASKS_PER_NODE", variables.get("TASKS_PER_NODE", ""))  # such as 2(x3),1
    counts = [int(n) for n, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed) for _ in range(int(times or 1))]
    if sum(counts) == total:
        return counts
    nodes = min(int(variables.get("STEP_NUM_NODES", variables.get("NNODES", variables.get("JOB_NUM_NODES", 1)))), total)
    return [total // nodes + (node < total % nodes) for node in range(nodes)]


def detect_environment() -> ClusterEnvironment:
    """The environment that this process runs in. `torchrun` wins over the SLURM job that started it."""
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    if SLURMEnvironment.detect():
        return SLURMEnvironment()
    return LightningEnvironment()
