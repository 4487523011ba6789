"""`fulmen doctor`: what is installed, and whether two ranks can talk."""

import os
import platform
from datetime import timedelta
from importlib import metadata

import torch
import torch.distributed as dist

from ..errors import RankError
from ..plugins.environments import LightningEnvironment, detect_environment
from ..strategies import ParallelStrategy
from ..version import __version__

_EXTRAS = (
    "tensorboard",
    "jsonargparse",
    "matplotlib",
    "rich",
    "torchmetrics",
    "wandb",
    "comet-ml",
    "mlflow-skinny",
    "transformers",
    "peft",
)
_RANK_VARIABLES = ("LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT")


def examine() -> bool:
    """Print the findings, and return whether the collective worked."""
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    devices = [f"{os.cpu_count()} CPU cores", *(f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB)" for gpu in gpus)]
    installed = {each.name.lower().replace("_", "-"): each.version for each in metadata.distributions()}
    findings = {
        "Fulmen": __version__,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "torch": f"{torch.__version__}, " + (f"CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"),
        "Extras": ", ".join(f"{name} {installed[name]}" for name in _EXTRAS if name in installed) or "none",
        "Devices": ", ".join(devices + ["MPS"] * torch.backends.mps.is_available()),
        "Back ends": ", ".join(name for name in ("gloo", "nccl", "mpi") if dist.is_backend_available(name)) or "none",
        "Cluster": type(detect_environment()).__name__.removesuffix("Environment").replace("Lightning", "none"),
    }
    for name, finding in findings.items():
        print(f"{name + ':':12}{finding}", flush=True)
    try:
        total = _sum_over_two_ranks()
    except (RankError, RuntimeError, OSError) as error:
        print(f"Collective: failed. {error}")
        return False
    print(f"Collective: {'works' if total == 3 else 'failed'}; two gloo ranks on loopback summed 1 and 2 to {total}")
    return total == 3


def _sum_over_two_ranks() -> int:
    for name in _RANK_VARIABLES:  # the check stays on this machine, also inside a job
        os.environ.pop(name, None)
    strategy = ParallelStrategy(start_method="spawn", timeout=timedelta(minutes=1))
    strategy.configure([torch.device("cpu")] * 2, 1, LightningEnvironment())
    return strategy.launcher.launch(_add_own_number, strategy)


def _add_own_number(strategy: ParallelStrategy) -> int:
    strategy.setup_environment()
    return int(strategy.reduce(torch.tensor(strategy.global_rank + 1), reduce_op="sum"))
