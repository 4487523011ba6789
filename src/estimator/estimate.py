"""`estimate`: one trial for each strategy and number of devices."""

import copy
import itertools
import multiprocessing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ..errors import MisconfigurationException
from ..plugins.environments import LightningEnvironment
from ..strategies import Strategy, StrategyRegistry
from ..strategies.from_flags import build_strategy
from ..strategies.launchers.launcher import Launcher
from ..strategies.launchers.spawn import SpawnLauncher
from ..trainer.module import LightningModule
from ..trainer.setup.flags import whole
from ..utils.messages import process_rank, set_process_rank, unknown_choice
from ..utils.sizes import byte_count
from .fake_ranks import representatives
from .results import Estimate, Estimates
from .trial import FIXED_FLAGS, Trial, run_rank

_USABLE_SHARE = 0.9  # of a card, after fragmentation
_RESERVED_BYTES = 5 * 10**8  # for CUDA's context


@dataclass(frozen=True)
class Card:
    """The memory of one device."""

    memory: float
    is_cuda: bool

    @property
    def room(self) -> float:
        """What of it can be used."""
        return self.memory * _USABLE_SHARE - _RESERVED_BYTES * self.is_cuda

    def needed(self, peak: float, communicators: float) -> float:
        """What of that a rank takes."""
        return peak + communicators * self.is_cuda


def estimate(
    build: Callable[[], LightningModule],
    data: Any = None,
    *,
    strategy: str | Strategy | Iterable[str | Strategy] | Mapping[str, str | Strategy] = "auto",
    devices: int | Iterable[int] = 1,
    memory: float | str | None = None,
    rank: int | str = "fullest",
    devices_per_node: int = 8,
    accelerator: str = "cuda",
    **flags: Any,
) -> Estimates:
    """Find the memory that a rank needs in a training step. It needs no GPU, and little memory of its own.

    Args:
        build: A function or class that makes the module. `load_weights` reads nothing there.
        data: One rank's training loader, a list with a batch, or a data module. The default is the module's own. Only
            the first batch counts, so make that the largest.
        strategy: One or several, as the Trainer takes them. A dict gives them names.
        devices: One or several numbers of devices, over all nodes.
        memory: That of one card, such as `"80GB"`, to be told which set-ups fit.
        rank: Whose figures to give: those of the `"fullest"` rank, of the one with this number, or of `"each"` that
            does different work, as the stages of a pipeline do.
        devices_per_node: How many of the devices share a machine.
        accelerator: Whose memory is meant: `"cuda"` or `"cpu"`.
        flags: Further flags of the Trainer, such as `precision` and `activation_checkpointing`.
    """
    strategies = _named(strategy)
    counts = [
        whole("devices", each, 1) for each in (devices if isinstance(devices, list | tuple | range) else [devices])
    ]
    card = None if memory is None else Card(byte_count(memory, "memory"), accelerator == "cuda")
    check_inputs(build, strategies, counts, whole("devices_per_node", devices_per_node, 1), accelerator, flags)
    _check_rank(rank, min(counts))
    results = Estimates()
    for (name, each), count in itertools.product(strategies, counts):
        trial = Trial(build, data, flags, each, count, devices_per_node, accelerator == "cuda")
        results += estimate_trial(trial, name, card, rank)
    if all(each.refusal for each in results):
        raise MisconfigurationException(results[0].refusal)
    return results


def estimate_trial(trial: Trial, name: str, card: Card | None, rank: int | str) -> list[Estimate]:
    """One for each rank that is asked for."""
    results = []
    for found in _run(trial, rank):
        fits = None
        if card is not None:
            fits = "refusal" not in found and card.needed(found["peak"], found["communicators"]) <= card.room
        results.append(Estimate(name, trial.devices, fits=fits, **found))
    return results


def _named(given: Any) -> list[tuple[str, Any]]:
    if isinstance(given, Mapping):
        return [(str(name), each) for name, each in given.items()]
    if isinstance(given, Iterable) and not isinstance(given, str):
        listed = list(given)
    else:
        listed = [given]
    return [(each if isinstance(each, str) else type(each).__name__, each) for each in listed]


def _check_rank(rank: Any, ranks: int) -> None:
    if rank not in ("fullest", "each") and (type(rank) is not int or not 0 <= rank < ranks):
        raise MisconfigurationException(
            f"rank={rank!r} is not valid. Give 'fullest', 'each', or a number below that of the devices, {ranks}."
        )


def check_inputs(
    build: Any, strategies: list[Any], counts: list[int], per_node: int, accelerator: str, flags: Any
) -> None:
    """Raise for what no trial could run."""
    if isinstance(build, torch.nn.Module) or not callable(build):
        raise MisconfigurationException(
            f"estimate builds the module itself, without memory for its weights, but got a {type(build).__name__}. "
            "Pass a function, such as `lambda: MyModule(...)`."
        )
    if not strategies or not counts:
        raise MisconfigurationException("There is nothing to estimate. Give at least one strategy and one device.")
    if accelerator not in ("cuda", "cpu"):
        raise unknown_choice("accelerator", accelerator, ("cuda", "cpu"))
    if fixed := sorted(flags.keys() & FIXED_FLAGS.keys()):
        advice = "Count all nodes' devices in `devices`." if fixed[0] == "num_nodes" else "Remove it."
        raise MisconfigurationException(f"An estimate takes no account of {fixed[0]}. {advice}")
    if flags.get("micro_batch_size") == "auto":
        raise MisconfigurationException("micro_batch_size='auto' goes by a real card. Give a number for the estimate.")
    for _, name in strategies:
        if isinstance(name, str) and name != "auto":
            StrategyRegistry.get(name.lower())  # a wrong name is no row of the table
    for count in counts:
        if count > per_node and count % per_node:
            raise MisconfigurationException(
                f"devices={count} does not fill nodes of {per_node}. Change it, or devices_per_node."
            )


class _ThisMachine(LightningEnvironment):
    """Where the trials' processes meet, whatever job this one belongs to."""

    creates_processes_externally = False
    main_port = 0

    def node_rank(self) -> int:
        return 0


def in_own_processes(count: int, function: Callable[..., Any], *args: Any) -> Any:
    """What the function returns in the first of that many processes. They may change themselves at will."""
    before = process_rank(), Launcher.spawned_by
    environment = _ThisMachine()
    environment.set_world_size(count)
    is_fresh = not (torch.cuda.is_initialized() or dist.is_initialized())
    method = "fork" if is_fresh and "fork" in multiprocessing.get_all_start_methods() else "spawn"
    try:
        return SpawnLauncher(method, count, environment).launch(function, *args)
    finally:
        set_process_rank(before[0])
        Launcher.spawned_by = before[1]


def _run(trial: Trial, rank: int | str) -> list[dict[str, Any]]:
    """The fields of an `Estimate` for each rank that is asked for."""
    own_rank = process_rank()
    try:
        layout = build_strategy(**copy.deepcopy(trial.hardware(rank=0)))
        if layout.world_size != trial.devices:
            return [{"refusal": f"{type(layout).__name__} runs its devices in one process, which cannot be estimated."}]
        ranks = representatives(layout.topology, rank if isinstance(rank, int) else 0)
        found = in_own_processes(len(set(ranks)), run_rank, trial, ranks)
    except MisconfigurationException as error:
        return [{"refusal": str(error).rpartition("MisconfigurationException: ")[2].strip()}]  # without a traceback
    finally:
        set_process_rank(own_rank)
    warnings = tuple(dict.fromkeys(warning for each in found for warning in each["warnings"]))
    sizes = {name: size for name, size in layout.topology.sizes.items() if size > 1}
    if rank == "fullest":
        rank = max(found, key=lambda each: each["peak"] + each["communicators"])["rank"]
    return [each | {"layout": sizes, "warnings": warnings} for each in found if rank in ("each", each["rank"])]
