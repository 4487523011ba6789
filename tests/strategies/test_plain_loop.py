"""Strategies in a loop of one's own, with no Trainer."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from own_plugins import OneBucket
from strategy_kit import GLOBAL_BATCH, ROWS, Block, assert_same_weights, ranks
from torch import nn

from fulmen.strategies import Topology, build_strategy


def two_models():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), Block(), Block()), nn.Sequential(Block(), Block(), nn.Linear(7, 1))


def optimizer_for(module):
    return torch.optim.SGD(module.parameters(), 0.1, momentum=0.9)


def by_torch_alone():
    body, head = modules = two_models()
    optimizers = list(map(optimizer_for, modules))
    for rows in ROWS.split(GLOBAL_BATCH):
        nn.functional.mse_loss(head(body(rows[:, :5])), rows[:, 5:]).backward()
        for module, optimizer in zip(modules, optimizers, strict=True):
            nn.utils.clip_grad_norm_(module.parameters(), 0.3)
            optimizer.step()
            optimizer.zero_grad()
    return modules


def check(name, devices, accelerator="cpu"):
    strategy = build_strategy(accelerator, OneBucket() if name == "own" else name, devices)
    strategy.setup_environment()
    body, head = models = [strategy.place(module) for module in two_models()]
    optimizers = [optimizer_for(model.module) for model in models]
    for optimizer in optimizers:
        strategy.setup_optimizer(optimizer)
    for batch in ROWS.split(GLOBAL_BATCH):
        rows = strategy.batch_to_device(batch[strategy.global_rank :: strategy.world_size])
        first, second = rows.chunk(2)
        with body.no_sync(), head.no_sync():
            strategy.run_backward(nn.functional.mse_loss(head(body(first[:, :5])), first[:, 5:]) / 2)
        strategy.run_backward(nn.functional.mse_loss(head(body(second[:, :5])), second[:, 5:]) / 2)
        for model, optimizer in zip(models, optimizers, strict=True):
            model.clip_gradients(optimizer, 0.3)
            strategy.precision_plugin.optimizer_step(optimizer)
            optimizer.zero_grad()
    strategy.teardown()
    for model, expected in zip(models, by_torch_alone(), strict=True):
        assert_same_weights(model.module, expected.state_dict(), label=name)


@pytest.mark.parametrize(("name", "devices"), [("single_device", 1), ("dp", 2)])
def test_two_models_in_one_process(name, devices):
    check(name, devices)


@pytest.mark.long(but_for=["cpu"])
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(count=2))])
@ranks(2)
def test_two_models_on_ranks(accelerator):
    for name in ("ddp", "ddp_sharded", "fsdp", "own"):
        check(name, 2, accelerator)


@given(
    st.permutations(["data_parallel", "tensor_parallel", "other"]), st.lists(st.integers(1, 3), min_size=3, max_size=3)
)
def test_a_topology_is_a_grid_of_ranks(names, shape):
    grid, data = torch.arange(torch.Size(shape).numel()).reshape(shape), names.index("data_parallel")
    for rank in grid.flatten().tolist():
        topology, place = Topology(rank, dict(zip(names, shape, strict=True))), (grid == rank).nonzero()[0].tolist()
        assert [topology.index(name) for name in names] == place
        assert topology.ranks_along(names[1]) == grid[place[0], :, place[2]].tolist()
        assert topology.model_parallel_ranks == grid.select(data, place[data]).flatten().tolist()
        assert topology.data_ranks == grid.movedim(data, 0)[:, 0, 0].tolist()
