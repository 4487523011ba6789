"""Tensor subclasses and large host data: a change in them is followed, or the step that reads them is refused."""

import array
from collections import UserDict, deque

import kit
import numpy as np
import pytest
import torch
from graph_kit import Net, fit, replayed_like_eager
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset

from fulmen.callbacks import LambdaCallback
from fulmen.errors import CudaGraphError

pytestmark = pytest.mark.gpu

SHORT = {"max_epochs": 1, "limit_val_batches": 0}


class Tagged(torch.Tensor):
    """A subclass with memory of its own, which multiplies what it takes part in."""

    gain = 1.0

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            return result * args[0].boost * cls.gain if func is torch.Tensor.sum else result


class Wrapper(torch.Tensor):
    """A subclass around another tensor, as quantized weights are."""

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner):
        self.inner, self.scale = inner, 1.0

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*tree_map_only(cls, lambda each: each.unpacked(), args), **(kwargs or {}))

    def unpacked(self):
        return self.inner * self.scale


class Holding(Net):
    def on_train_start(self):
        Tagged.gain = 1.0
        self.held = self.make(torch.ones(2, device=self.device))

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * self.read(self.held)  # here


def holding(make, read):
    return type("Module", (Holding,), {"make": staticmethod(make), "read": staticmethod(read)})


def tagged(ones):
    tensor = ones.as_subclass(Tagged)
    tensor.boost = 1.0
    return tensor


def total(held):
    return held.sum()


def last(held):
    return float(held[len(held) - 1])


def set_last(held):
    held[len(held) - 1] = 2


FOLLOWED = {
    "a subclass's memory": (tagged, total, lambda held: setattr(held, "data", held * 2)),
    "a subclass's attribute": (tagged, total, lambda held: setattr(held, "boost", 2.0)),
    "what a subclass's code reads": (tagged, total, lambda held: setattr(Tagged, "gain", 2.0)),
    "a wrapper's tensor": (Wrapper, total, lambda held: setattr(held, "inner", held.inner * 2)),
    "a wrapper's setting": (Wrapper, total, lambda held: setattr(held, "scale", 2.0)),
    "a subclass on the host": (lambda _: tagged(torch.ones(2)), last, set_last),
    "a long list": (lambda _: [1.0] * 5000, last, set_last),
    "a long deque": (lambda _: deque([1.0] * 5000), last, set_last),
    "a large dict": (lambda _: dict.fromkeys(range(5000), 1.0), last, set_last),
    "a large set": (lambda _: set(range(5000)), lambda held: 1 + (0 in held), lambda held: held.__ixor__({0, -1})),
    "a large array": (lambda _: np.ones(70_000), last, set_last),
    "a large host tensor": (lambda _: torch.ones(70_000), last, lambda held: set_last(held.numpy())),
    "an array of Python's": (lambda _: array.array("d", [1.0]), last, set_last),
    "a bytearray": (lambda _: bytearray([1]), last, set_last),
    "an array of objects": (
        lambda _: np.array([[1.0], None], object),
        lambda held: held[0][0],
        lambda held: set_last(held[0]),
    ),
}


@pytest.mark.parametrize(("make", "read", "change"), FOLLOWED.values(), ids=FOLLOWED)
def test_a_change_is_captured_again(make, read, change):
    def at_six(trainer, module, batch, batch_idx):
        if trainer.global_step == 6:
            change(module.held)

    callbacks = lambda: [LambdaCallback(on_train_batch_start=at_six)]  # noqa: E731
    graphed, _ = replayed_like_eager(holding(make, read), 4, callbacks=callbacks, max_steps=12, **SHORT)
    assert graphed.counts["captures"] == 2


def test_the_operations_inside_a_wrapper_are_watched():
    class Noisy(Wrapper):
        def unpacked(self):
            return self.inner * torch.rand(())  # here

    with pytest.raises(CudaGraphError, match=r"(?s)random numbers on the host.*torch\.rand.*# here"):
        fit(holding(Noisy, total), cuda_graph=True, **SHORT)


TOO_LARGE = {
    "a list": (lambda _: [1.0] * 70_000, last),
    "a list of lists": (lambda _: [[1.0] for _ in range(5000)], lambda held: held[-1][0]),
    "a tuple of lists": (lambda _: tuple([1.0] for _ in range(5000)), lambda held: held[-1][0]),
    "a dict behind Python's own class": (lambda _: UserDict(dict.fromkeys(range(70_000), 1.0)), last),
    "an array": (lambda _: np.ones(200_000), last),
    "an array in a dict": (lambda _: {"table": np.ones(200_000)}, lambda held: held["table"][0]),
    "a host tensor": (lambda _: torch.ones(300_000), last),
    "a sparse host tensor": (lambda _: torch.ones(2).to_sparse(), lambda held: held.sum().item()),
}


@pytest.mark.parametrize(("make", "read"), TOO_LARGE.values(), ids=TOO_LARGE)
def test_what_is_too_large_to_check_is_refused(make, read):
    with pytest.raises(CudaGraphError, match=r"(?s)uses self\.held.*more data on the host.*register_buffer"):
        fit(holding(make, read), cuda_graph=True, **SHORT)


class Samples(Dataset):
    def __init__(self):
        self.data = kit.rows(60_000)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[index]


class Measuring(Net):
    def __init__(self):
        super().__init__()
        self.table, self.constants = np.ones(200_000), tuple(range(1, 70_000))
        self.net.append(nn.Identity())[-1].vectors = np.ones(200_000)

    def train_dataloader(self):
        return DataLoader(Samples(), 4)

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * self.constants[1] * self.table.shape[0] / len(self.trainer.train_dataloader.dataset)


def test_large_data_may_be_held_measured_or_constant():
    assert replayed_like_eager(Measuring, 2, max_steps=6, **SHORT)[0].counts["captures"] == 1


def test_large_data_that_is_read_under_a_second_name_is_refused():
    class Aliased(Measuring):
        def on_train_start(self):
            self.weights = self.table

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * self.weights[0]  # here

    with pytest.raises(CudaGraphError, match=r"uses self\.weights, which is more data"):
        fit(Aliased, cuda_graph=True, max_steps=6, **SHORT)
