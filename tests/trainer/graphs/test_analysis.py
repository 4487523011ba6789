"""The parts of the analysis on their own. The meta device stands for one that is not the host."""

import contextlib
import functools
import linecache
import random
import warnings
from collections import deque
from types import SimpleNamespace

import kit
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fulmen.plugins.cuda_graphs import CudaGraphs
from fulmen.trainer.graphs.arguments import ArgumentSearch
from fulmen.trainer.graphs.obstacle import Authors
from fulmen.trainer.graphs.reach import Reach
from fulmen.trainer.graphs.trace import Trace

META = torch.device("meta")


def forwarding(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def ignore(batch, index=None):
    return batch


class Indexed(nn.Module):
    def forward(self, batch, index):
        return batch[index]  # here


class Base(kit.OneWeight):
    def passed_on(self, batch, batch_idx):
        return ignore(batch, index=batch_idx)

    def used_deeper(self, batch, batch_idx):
        return self.layer(batch, batch_idx)


class Steps(Base):
    def __init__(self):
        super().__init__()
        self.layer = Indexed()

    def unnamed(self, batch, batch_idx):
        return batch

    def deleted(self, batch, batch_idx):
        del batch_idx

    @forwarding
    @torch.no_grad()
    def passed_on(self, batch, batch_idx):
        return super().passed_on(batch, batch_idx), Base.passed_on(self, batch, batch_idx)

    def starred(self, *args, **kwargs):
        return self.passed_on(*args, **kwargs), args[0]

    def recursive(self, batch, batch_idx):
        return self.recursive(batch[1:], batch_idx) if batch else None

    @forwarding
    def used_deeper(self, batch, batch_idx):
        return super().used_deeper(batch, batch_idx=batch_idx)

    def used_starred(self, *args):
        return args[1]  # here

    def used_in_a_closure(self, batch, batch_idx):
        return [each * batch_idx for each in batch]  # here

    def used_by_a_builtin(self, batch, batch_idx):
        return range(batch_idx)  # here

    def used_by_the_framework(self, batch, batch_idx):
        self.log("index", batch_idx)  # here

    def used_by_who_knows(self, batch, batch_idx):
        return batch.function(batch_idx)  # here

    def used_under_another_name(self, batch, batch_idx):
        other = batch_idx  # here
        return ignore(other)


@pytest.mark.parametrize("name", [name for name in vars(Steps) if not name.startswith("_")])
def test_an_argument_is_followed_through_calls(name):
    module = Steps()
    place = ArgumentSearch(Authors(module)).first_use(getattr(module, name), 1)
    if name.startswith("used"):
        assert linecache.getline(*place).endswith("# here\n")
    else:
        assert place is None


@pytest.mark.parametrize(("body", "is_used"), [("batch", False), ("ignore(batch, index)", True)])
def test_without_source_any_mention_of_an_argument_is_a_use(body, is_used):
    step = eval(f"lambda batch, index: {body}")
    assert bool(ArgumentSearch(Authors(Steps())).first_use(step, 1)) == is_used


def traced(function):
    with Trace(META, Authors(Steps())) as trace, contextlib.suppress(RuntimeError, IndexError):
        function(torch.ones(3, device=META))  # meta tensors cannot be read
    trace.finish([])
    return trace


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.cpu(), "reads a tensor's value"),
        (lambda x: x.tolist(), "reads a tensor's value"),
        (lambda x: torch.empty(3).copy_(x), "reads a tensor's value"),
        (lambda x: torch.equal(x, x), "reads a tensor's value"),
        (lambda x: x.unique(), "depends on a tensor's values"),
        (lambda x: x.repeat_interleave(x.long()), "depends on a tensor's values"),
        (lambda x: x + torch.arange(3).to(x, non_blocking=True), "copies a tensor from the host"),
        (lambda x: x.copy_(torch.ones(3)), "copies a tensor from the host"),
        (lambda x: x * torch.rand(()), "random numbers on the host"),
        (lambda x: torch._cudnn_rnn(x, [x], 4, x, x, x, 2, 1, 0, 2, False, 0.5, True, False, [], None), "cuDNN keeps"),
        (lambda x: x.normal_(generator=torch.Generator()), "generator of its own"),
    ],
)
def test_operations_that_need_the_host(function, cause):
    obstacle = traced(function).obstacle
    assert cause in obstacle.cause and obstacle.place.line == function.__code__.co_firstlineno


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x.long()] * torch.rand_like(x),
        lambda x: x.repeat_interleave(x.long(), output_size=3),
        lambda x: x * torch.tensor(2.0).sqrt() * torch.arange(4).sum().item(),
        lambda x: x.to(torch.bfloat16) + torch.full((), 2, device=x.device),
    ],
)
def test_operations_that_do_not(function):
    first, second = traced(function), traced(function)
    assert second.obstacle is None and second.difference(first) is None


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x * n,
        lambda x, n: x * torch.tensor(float(n)),
        lambda x, n: x.sin() if n else x.cos(),
        lambda x, n: [x.sin(), x.cos()][n] + 1,
        lambda x, n: [x.sin() for _ in range(n + 1)],
    ],
)
def test_steps_that_differ(function):
    first, second = (traced(lambda x, n=n: function(x, n)) for n in (0, 1))
    assert "differ from step to step" in second.difference(first).cause


@pytest.mark.gpu
def test_waits_are_noted_where_they_happen_and_other_warnings_pass():
    value, notes = torch.ones((), device="cuda"), []
    with pytest.warns(UserWarning) as caught, CudaGraphs(value.device).noting_waits(lambda: notes.append(step)):
        for step in ("item", "neg", "cpu"):
            getattr(value, step)()
        warnings.warn("another", stacklevel=1)
    assert (notes, [str(each.message) for each in caught]) == (["item", "cpu"], ["another"])
    assert torch.cuda.get_sync_debug_mode() == 0


class Slotted:
    __slots__ = ("held",)

    def __init__(self, held):
        self.held = held


def holding(inner):
    return st.one_of(
        st.lists(inner, min_size=1, max_size=3),
        st.lists(inner, min_size=1, max_size=3).map(deque),
        st.dictionaries(st.sampled_from(["a", "b", 1]), inner, min_size=1),
        st.builds(SimpleNamespace, held=inner),
        st.builds(Slotted, inner),
        st.builds(lambda held: SimpleNamespace(held=[0], pair=(0, [held])), inner),
    )


def slots_in(value):
    """Functions that put something in one place of a nesting, each with what is there now."""
    if isinstance(value, tuple):
        return [slot for item in value for slot in slots_in(item)]
    if isinstance(value, list | deque | dict):
        keys = list(value) if isinstance(value, dict) else range(len(value))
        own = [(functools.partial(value.__setitem__, key), value[key]) for key in keys]
    else:
        own = [(functools.partial(setattr, value, n), getattr(value, n)) for n in ("held", "pair") if hasattr(value, n)]
    return own + [slot for _, held in own for slot in slots_in(held)]


@given(holding(st.recursive(st.integers(1000, 2000) | st.floats(0, 1), holding, max_leaves=6)), st.integers())
def test_guards_notice_any_other_value_and_no_equal_one(state, seed):
    trainer = kit.trainer()
    trainer.strategy.connect(kit.OneWeight())
    guards = Reach(trainer, [("state", state)], set(), []).guards
    put, held = random.Random(seed).choice(slots_in(state))
    if isinstance(held, int | float):
        put(type(held)(repr(held)))
    assert guards.change() is None
    put(-1)
    assert guards.change().startswith("state")
