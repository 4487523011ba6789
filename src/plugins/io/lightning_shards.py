"""The sharded checkpoints that Lightning writes: `torch.distributed.checkpoint` files, with all else in `meta.pt`.

What is where stands only in torch's `.metadata`. That is a pickle, so it is read with stand-ins for its classes.
"""

import io
import itertools
import pickle
import posixpath
from collections.abc import Callable
from typing import Any

import torch

from ...errors import CheckpointError, DamagedCheckpointError
from ...utils import storage
from .sharded_checkpoint import FILES, STORED

_INDEX = ".metadata"


class _Record:
    """Any object of the index. It keeps its state, and does nothing."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self)["state"] = state

    def __getitem__(self, name: Any) -> Any:
        return vars(self)["state"][name]

    def get(self, name: str) -> Any:
        return vars(self).get("state", {}).get(name)


class _IndexReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = vars(torch).get(name) if module == "torch" else None
        if found is torch.Size or isinstance(found, torch.dtype):
            return found
        return _Record


def is_lightnings(meta: Any, folder: str) -> bool:
    """Whether Lightning's Trainer wrote the folder whose `meta.pt` holds this."""
    is_foreign = isinstance(meta, dict) and FILES not in meta and "pytorch-lightning_version" in meta
    return is_foreign and bool(storage.get_filesystem(folder).isfile(posixpath.join(folder, _INDEX)))


def as_our_meta(meta: dict[str, Any], folder: str, load: Callable[[io.BytesIO, str], Any]) -> dict[str, Any]:
    """What `meta.pt` would hold if we had written these shards. `load` reads a value that is not a tensor."""
    filesystem = storage.get_filesystem(folder)
    try:
        index = _IndexReader(io.BytesIO(filesystem.cat_file(posixpath.join(folder, _INDEX)))).load()
        entries = index["state_dict_metadata"]
        paths = index["planner_data"]
        places = {}
        files: dict[str, int] = {}
        for item, place in index["storage_data"].items():
            name = posixpath.basename(place["relative_path"])
            start = place["offset"]
            length = place["length"]
            if place.get("transform_descriptors"):
                raise CheckpointError(f"{folder} has compressed shards. Turn it into one file with Lightning's tool.")
            places[item["fqn"], tuple(item.get("offset") or ())] = name, start, length
            files[name] = max(files.get(name, 0), start + length)
    except (pickle.UnpicklingError, EOFError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise DamagedCheckpointError(f"{folder} is corrupted: its {_INDEX} cannot be read.") from error

    def value_of(key: str, entry: _Record) -> Any:
        if entry.get("chunks") is None:
            name, start, length = places[key, ()]
            if not filesystem.isfile(path := posixpath.join(folder, name)):
                raise DamagedCheckpointError(f"{folder} is incomplete: its shard {name} is missing.")
            return load(io.BytesIO(filesystem.cat_file(path, start=start, end=start + length)), path)
        filled = [(tuple(each["offsets"]), tuple(each["sizes"])) for each in entry["chunks"] if each["sizes"].numel()]
        chunks = [(offsets, sizes, *places[key, offsets]) for offsets, sizes in filled]
        kind = "optimizer_states" if key.startswith("optimizer_") else "state_dict"
        return {
            STORED: f"{kind}.{key}",
            "shape": tuple(entry["size"]),
            "dtype": entry["properties"][0],
            "chunks": chunks,
        }

    tree: dict[Any, Any] = {}
    for key, entry in entries.items():
        *branches, leaf = paths[key]
        node = tree
        for branch in branches:
            node = node.setdefault(branch, {})
        node[leaf] = value_of(key, entry)
    tree = _with_lists(tree)
    names = itertools.takewhile(tree.__contains__, map("optimizer_{}".format, itertools.count()))
    optimizers = [_by_position(tree[name]) for name in names]
    weights = tree.get("model", tree.get("state_dict"))  # of FSDP, and of ModelParallelStrategy
    return {**meta, "state_dict": weights, **({"optimizer_states": optimizers} if optimizers else {}), FILES: files}


def _with_lists(node: Any) -> Any:
    """The index has the positions in a list as keys."""
    if not isinstance(node, dict) or STORED in node:
        return node
    items = {key: _with_lists(item) for key, item in node.items()}
    if items and set(items) == set(range(len(items))):
        return [items[key] for key in sorted(items)]
    return items


def _by_position(optimizer: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's state with numbers for the names of parameters, as `state_dict` gives it."""
    groups = optimizer["param_groups"]
    state = optimizer.get("state", {})
    numbers = {name: number for number, name in enumerate(name for group in groups for name in group["params"])}
    return {
        "state": {number: state[name] for name, number in numbers.items() if name in state},
        "param_groups": [{**group, "params": [numbers[name] for name in group["params"]]} for group in groups],
    }
