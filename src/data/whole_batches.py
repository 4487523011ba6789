"""Taking a batch out of tensors in memory with one indexing operation, rather than sample by sample."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from ..integrations.dataloader import default_collate_stacks, wrap_fetcher

_POSITIONS = {int, np.int64, np.int32}
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}
_DTYPES = _FLOATS | {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}


def index_whole_batches(loader: Any, iterator: Any) -> None:
    """Speed up an iterator of `loader`, if that is certain to leave its batches as they are."""
    if is_in_memory(loader):
        wrap_fetcher(iterator, _WholeBatchFetcher)


def is_in_memory(loader: Any) -> bool:
    """Whether a loader only stacks rows of tensors."""
    if type(loader) is not DataLoader or loader.batch_sampler is None or loader.collate_fn is not default_collate:
        return False
    return default_collate_stacks() and _is_torchs(loader.dataset)


def _is_torchs(dataset: Any) -> bool:
    """Whether samples are fetched by torch's own code alone, with no method replaced."""
    if type(dataset) not in (Tensor, TensorDataset, Subset):
        return False
    methods = (getattr(dataset, name, None) for name in ("__getitem__", "__getitems__"))
    origins = {getattr(method, "__globals__", {}).get("__name__") for method in methods if method is not None}
    if type(dataset) is Tensor:
        return not hasattr(dataset, "__getitems__")
    return origins == {Subset.__module__} and (type(dataset) is TensorDataset or _is_torchs(dataset.dataset))


class _WholeBatchFetcher:
    """Looks at the data set anew for each batch, as hooks may change it. In doubt it asks the usual fetcher."""

    def __init__(self, usual: Any) -> None:
        self._usual = usual

    def fetch(self, indices: Any) -> Any:
        try:
            batch = _gathered(self._usual.dataset, indices)
        except IndexError:  # the usual way raises the usual error
            batch = None
        return self._usual.fetch(indices) if batch is None else batch


def _gathered(dataset: Any, indices: Any) -> Any:
    if type(indices) is not list or not indices or not set(map(type, indices)) <= _POSITIONS:
        return None
    if type(dataset) is Subset:
        return _gathered(dataset.dataset, _looked_up(dataset.indices, indices))
    tensors = dataset.tensors if type(dataset) is TensorDataset else (dataset,)
    if not all(map(_is_plain, tensors)):
        return None
    positions = np.array(indices, dtype=np.int64)
    if positions.min() < 0 or positions.max() >= min(tensor.shape[0] for tensor in tensors):
        return None  # on a GPU, a bad index would end the process
    index = torch.from_numpy(positions)
    columns = [
        each.index_select(0, index if each.is_cpu else index.to(each.device, non_blocking=True)) for each in tensors
    ]
    if type(dataset) is TensorDataset:
        return columns
    return columns[0]


def _looked_up(table: Any, indices: list[int]) -> Any:
    if type(table) in (list, tuple, range):
        return list(map(table.__getitem__, indices))
    is_array = type(table) is np.ndarray or (type(table) is Tensor and table.is_cpu and table.dtype != torch.uint8)
    return table[indices].tolist() if is_array else None


def _is_plain(tensor: Any) -> bool:
    if type(tensor) is not Tensor or tensor.requires_grad or tensor.dtype not in _DTYPES or tensor.is_nested:
        return False
    if tensor.layout != torch.strided or not (tensor.is_cpu or tensor.is_cuda) or not tensor.ndim:
        return False
    # Stacking keeps images channels-last, and a convolution's bits depend on that.
    return tensor.ndim < 4 or all(
        stride == math.prod(tensor.shape[dim + 1 :]) for dim, stride in enumerate(tensor.stride()) if dim
    )
