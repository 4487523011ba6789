"""What code written for Lightning's Fabric imports, beside the Fabric itself."""

import os
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from .. import loggers
from ..fabric import FabricDataLoader, FabricModule, FabricOptimizer
from ..fabric.module import found_in
from ..fabric.ranks import as_tensors
from ..integrations.compiler import is_compiler_supported
from ..utils.nesting import map_nested
from ..utils.storage import Path

convert_to_tensors = as_tensors


class _RootWithoutName:
    """Fabric's loggers call the folder of all experiments `root_dir`."""

    save_dir: Any
    name: Any

    @property
    def root_dir(self) -> str:
        return str(self.save_dir)

    @property
    def _runs_dir(self) -> str:
        return os.path.join(self.root_dir, self.name)


class CSVLogger(_RootWithoutName, loggers.CSVLogger):
    """`fulmen.loggers.CSVLogger`, with `root_dir` for `save_dir`."""

    def __init__(self, root_dir: Path, *args: Any, **kwargs: Any) -> None:
        super().__init__(root_dir, *args, **kwargs)


class TensorBoardLogger(_RootWithoutName, loggers.TensorBoardLogger):
    """`fulmen.loggers.TensorBoardLogger`, with `root_dir` for `save_dir`. `log_graph` always records the graph."""

    def __init__(
        self, root_dir: Path, name: str | None = "lightning_logs", version: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(root_dir, name, version, True, *args, **kwargs)

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        if hasattr(model := _unwrap_objects(model), "example_input_array"):
            super().log_graph(model, input_array)
        else:
            self.experiment.add_graph(model, input_array)


class _NotYetLoadedTensor:
    """No object has this class: `_lazy_load` gives real tensors, whose memory is the file's."""


def is_wrapped(obj: object) -> bool:
    """Whether Fabric has set up this model, optimizer or loader."""
    return found_in(obj) is not None or isinstance(obj, FabricOptimizer | FabricDataLoader)


def _unwrap_objects(collection: Any) -> Any:
    def itself(obj: Any) -> Any:
        if model := found_in(obj):
            return model.module
        if isinstance(obj, FabricOptimizer):
            return obj.optimizer
        if is_wrapped(obj):
            return obj._dataloader
        return obj

    return map_nested(collection, FabricModule | nn.Module | FabricOptimizer | FabricDataLoader, itself)  # type: ignore[arg-type]


def convert_tensors_to_scalars(data: Any) -> Any:
    """The nesting with a number for each one-element tensor."""
    return map_nested(data, Tensor, Tensor.item)


def _materialize_meta_tensors(module: nn.Module, device: Any) -> None:
    for owner in module.modules():
        if any(each.is_meta for each in (*owner.parameters(recurse=False), *owner.buffers(recurse=False))):
            owner.to_empty(device=device, recurse=False)
            owner.reset_parameters()  # type: ignore[operator]


def _is_dir(fs: Any, path: Path, strict: bool = False) -> bool:
    is_object_store = bool(
        {"s3", "gs", "gcs", "abfs"} & set([fs.protocol] if isinstance(fs.protocol, str) else fs.protocol)
    )
    return (
        not fs.isfile(path) if is_object_store and not strict else bool(fs.isdir(path))
    )  # any prefix is a folder there


def _runif_reasons(
    *,
    min_cuda_gpus: int = 0,
    min_torch: str | None = None,
    max_torch: str | None = None,
    min_python: str | None = None,
    bf16_cuda: bool = False,
    tpu: bool = False,
    mps: bool | None = None,
    skip_windows: bool = False,
    standalone: bool = False,
    deepspeed: bool = False,
    dynamo: bool = False,
    linux_only: bool = False,
) -> tuple[list[str], dict[str, bool]]:
    """What a test needs and this machine lacks, and the marks by which test runners pick it."""
    version = TorchVersion(torch.__version__)
    python = TorchVersion(".".join(map(str, sys.version_info[:3])))
    lacks = {
        f"{min_cuda_gpus} GPUs": torch.cuda.device_count() < min_cuda_gpus,
        f"torch {min_torch} or newer": min_torch and version < min_torch,
        f"a torch before {max_torch}": max_torch and version >= max_torch,
        f"Python {min_python} or newer": min_python and python < min_python,
        "a GPU with bfloat16": bf16_cuda and not (torch.cuda.is_available() and torch.cuda.is_bf16_supported()),
        "a TPU": tpu,
        "MPS" if mps else "no MPS": mps is not None and mps != torch.backends.mps.is_available(),
        "a system other than Windows": skip_windows and sys.platform == "win32",
        "PL_RUN_STANDALONE_TESTS=1": standalone and os.environ.get("PL_RUN_STANDALONE_TESTS") != "1",
        "DeepSpeed": deepspeed,
        "torch.compile": dynamo and not is_compiler_supported(),
        "Linux": linux_only and sys.platform != "linux",
    }
    marks = {"min_cuda_gpus": min_cuda_gpus, "tpu": tpu, "standalone": standalone}
    return [need for need, is_lacking in lacks.items() if is_lacking], {name: True for name in marks if marks[name]}
