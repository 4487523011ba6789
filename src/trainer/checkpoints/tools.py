"""Working on saved checkpoints: what `fulmen consolidate` and `fulmen inspect` do."""

import os
from collections import Counter
from typing import Any

from torch import Tensor

from ...errors import MisconfigurationException
from ...plugins.io import serialization
from ...plugins.io.checkpoint_io import TorchCheckpointIO
from ...plugins.io.sharded_checkpoint import reading_lazily
from ...utils import storage
from ...utils.storage import Path
from ..state.format import OWN_KEY, checked
from ..state.trained_only import BASE_KEY


def consolidate(path: Path, output: Path | None = None, weights_only: bool | None = None) -> str:
    """Turn a sharded checkpoint into one file, by default `<path>.consolidated`. Returns the file's path."""
    path = storage.absolute(path)
    output = f"{path}.consolidated" if output is None else os.fspath(output)
    if storage.get_filesystem(path).isfile(path):
        raise MisconfigurationException(f"{path} is one file already. Give the folder of a sharded checkpoint.")
    if storage.exists(output):
        raise MisconfigurationException(f"{output} exists already. Remove it, or choose another output path.")
    TorchCheckpointIO().save_checkpoint(checked(serialization.load(path, "cpu", weights_only), path), output)
    return output


def describe(path: Path, weights_only: bool | None = None) -> str:
    """What a checkpoint holds, a line for each part. It raises if the checkpoint is damaged."""
    path = storage.absolute(path)
    with reading_lazily():
        checkpoint = checked(serialization.load(path, "cpu", weights_only), path)
    filesystem = storage.get_filesystem(path)
    own = checkpoint.get(OWN_KEY, {})
    if filesystem.isdir(path):
        shards = [name for name in storage.names_in(path) if name.endswith(".distcp")]
    else:
        shards = None
    writer = f"Lightning {checkpoint.get('pytorch-lightning_version', 'or another program')}"
    rows = {
        "Path": path,
        "Storage": f"{'one file' if shards is None else f'{len(shards)} shards'}, {filesystem.du(path) / 1e6:,.2f} MB",
        "Written by": f"Fulmen {own['release']}, format {own['format']}" if own else writer,
        "Module": own.get("module"),
        "Epoch": checkpoint.get("epoch"),
        "Global step": checkpoint.get("global_step"),
        "Weights": _weights(checkpoint["state_dict"]),
        "Left out": f"{len(own[BASE_KEY])} frozen tensors" if BASE_KEY in own else None,
        "Optimizers": "; ".join(map(_optimizer, checkpoint.get("optimizer_states", []))) or "none",
        "Schedulers": len(checkpoint.get("lr_schedulers", [])),
        "Callbacks": ", ".join(map(str, checkpoint.get("callbacks", {}))) or "none",
        "Exact resume": f"on {len(own['resume']['ranks'])} rank(s)" if own.get("resume") else "no",
        "Hyperparameters": checkpoint.get("hyper_parameters"),
        "Entries": ", ".join(map(str, checkpoint)),
    }
    return "\n".join(f"{name + ':':<17}{value}" for name, value in rows.items() if value is not None)


def _weights(state: dict[str, Any]) -> str:
    tensors = [value for value in state.values() if isinstance(value, Tensor)]
    elements: Counter[str] = Counter()
    for tensor in tensors:
        elements[str(tensor.dtype).removeprefix("torch.")] += tensor.numel()
    return ", ".join([f"{len(tensors)} tensors", *(f"{count:,} {dtype} values" for dtype, count in elements.items())])


def _optimizer(state: dict[str, Any]) -> str:
    rates = [group.get("lr") for group in state.get("param_groups", [])]
    return f"state for {len(state.get('state', {}))} parameters, learning rates {rates}"
