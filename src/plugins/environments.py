"""Cluster environments: who starts the processes, and how a process learns its rank."""

import os
import re
import signal
import subprocess
from abc import ABC, abstractmethod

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
        """The processes a node and the number of nodes, where the environment fixes them."""
        return None

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Raise if the Trainer's flags contradict the processes that were started."""
        layout = self.layout()
        if layout is not None and layout != (num_devices, num_nodes):
            raise MisconfigurationException(
                f"The job was started with {layout[0]} process(es) on each of {layout[1]} node(s), but the Trainer has "
                f"devices={num_devices} and num_nodes={num_nodes}. Pass devices={layout[0]}, num_nodes={layout[1]}, "
                "or start the job with other numbers."
            )

    def teardown(self) -> None:
        """Called when a run ends."""


class LightningEnvironment(ClusterEnvironment):
    """No scheduler: Fulmen starts the processes of each node.

    For several nodes, set `MASTER_ADDR`, `MASTER_PORT` and `NODE_RANK` on each.
    """

    def __init__(self) -> None:
        self._global_rank, self._world_size = 0, 1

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

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
        if num_nodes > 1 and missing:
            raise MisconfigurationException(
                f"num_nodes={num_nodes}, but the nodes cannot find each other without {' and '.join(missing)}. "
                "Set MASTER_ADDR, MASTER_PORT and NODE_RANK on each node, or start the script with torchrun or srun."
            )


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
        return per_node, self.world_size() // per_node


class SLURMEnvironment(ClusterEnvironment):
    """Processes started by `srun`.

    Args:
        auto_requeue: Whether to put the job back in the queue after `requeue_signal` has saved and stopped it.
        requeue_signal: The signal that SLURM is told to send before the time limit. The default is SIGUSR1.
    """

    def __init__(self, auto_requeue: bool = True, requeue_signal: signal.Signals | None = None) -> None:
        self.auto_requeue = auto_requeue
        self.requeue_signal = requeue_signal or getattr(signal, "SIGUSR1", None)

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR") or self.resolve_root_node_address(
            os.environ.get("SLURM_NODELIST", "127.0.0.1")
        )

    @property
    def main_port(self) -> int:
        # Derived from the job, so that two jobs on one node do not meet.
        return int(os.environ.get("MASTER_PORT", 20000 + (self.job_id() or 0) % 10000))

    @staticmethod
    def detect() -> bool:
        is_shell = os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
        return "SLURM_NTASKS" in os.environ and "SLURM_PROCID" in os.environ and not is_shell

    @staticmethod
    def job_id() -> int | None:
        """The number of this job."""
        job = os.environ.get("SLURM_JOB_ID", "")
        return int(job) if job.isdigit() else None

    @staticmethod
    def resolve_root_node_address(nodes: str) -> str:
        """The first host of a node list such as `gpu[03-05,09],cpu1`."""
        return re.split(r"[,\s]", re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes))[0]

    def world_size(self) -> int:
        return int(os.environ["SLURM_NTASKS"])

    def global_rank(self) -> int:
        return int(os.environ["SLURM_PROCID"])

    def local_rank(self) -> int:
        return int(os.environ.get("SLURM_LOCALID", 0))

    def node_rank(self) -> int:
        return int(os.environ.get("SLURM_NODEID", 0))

    def layout(self) -> tuple[int, int]:
        nodes = int(os.environ.get("SLURM_NNODES", os.environ.get("SLURM_JOB_NUM_NODES", 1)))
        return self.world_size() // nodes, nodes

    def requeue(self) -> None:
        """Put this job, or this task of a job array, back in the queue."""
        array = os.environ.get("SLURM_ARRAY_JOB_ID")
        job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array else os.environ["SLURM_JOB_ID"]
        subprocess.run(["scontrol", "requeue", job], check=True)


def detect_environment() -> ClusterEnvironment:
    """The environment that this process runs in. `torchrun` wins over the SLURM job that started it."""
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    return SLURMEnvironment() if SLURMEnvironment.detect() else LightningEnvironment()
