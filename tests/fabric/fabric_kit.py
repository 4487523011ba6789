"""One loop written for Fabric, and the same training in torch alone."""

import pytest
import torch
import torch.nn.functional as F
from own_plugins import OneBucket
from strategy_kit import GLOBAL_BATCH, ROWS, Block
from torch import nn

import fulmen as L
from fulmen.strategies import FSDPStrategy, ModelParallelStrategy

ON_RANKS = ("ddp", "ddp_sharded", "fsdp", "model_parallel", "own")
both_accelerators = pytest.mark.parametrize(
    "accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(count=2))]
)


class Model(nn.Module):
    def __init__(self, seed=0, dropout=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.blocks, self.head = nn.Linear(5, 7), nn.ModuleList([Block(), Block()]), nn.Linear(7, 1)
        self.dropout = dropout

    def forward(self, x, shift=0.0):
        x = F.dropout(self.first(x), self.dropout, self.training)
        for block in self.blocks:
            x = block(x)
        return self.head(x) + shift

    def project(self, x):
        return x @ self.first.weight.T


def split_blocks(model, mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    for block in model.blocks:
        parallelize_module(block, mesh["tensor_parallel"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


_BUILT = {
    "own": OneBucket,
    "model_parallel": lambda: ModelParallelStrategy(split_blocks),
    "fsdp_shards": lambda: FSDPStrategy(state_dict_type="sharded"),
}


def fabric_for(name, devices=2, accelerator="cpu", **flags):
    return L.Fabric(accelerator=accelerator, strategy=_BUILT.get(name, lambda: name)(), devices=devices, **flags)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.01)


def own_rows(fabric, batch):
    split = fabric.strategy.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
    return fabric.to_device(batch[split["rank"] :: split["num_replicas"]])


def loss_of(model, rows):
    output = model(rows[:, :5])
    return F.mse_loss(output, rows[:, 5:].to(output.dtype))


def train(fabric, accumulate=1, clip=None, split=own_rows):
    """It runs under Lightning's Fabric too. Returns the model, and the norms of its gradients."""
    model = Model()
    model, optimizer = fabric.setup(model, sgd(model))
    norms = []
    for batch in ROWS.split(GLOBAL_BATCH):
        for index, rows in enumerate(split(fabric, batch).chunk(accumulate)):
            with fabric.no_backward_sync(model, enabled=index < accumulate - 1):
                fabric.backward(loss_of(model, rows) / accumulate)
        if clip:
            norms.append(fabric.clip_gradients(model, optimizer, **clip))
        optimizer.step()
        optimizer.zero_grad()
    return model, norms


def by_torch_alone(precision="32-true", clip=None):
    dtype = {"64-true": torch.float64, "bf16-true": torch.bfloat16}.get(precision, torch.float32)
    model, norms = Model().to(dtype), []
    optimizer = sgd(model)
    for rows in ROWS.split(GLOBAL_BATCH):
        with torch.autocast("cpu", torch.bfloat16 if "bf16" in precision else torch.float16, "mixed" in precision):
            output = model(rows[:, :5].to(dtype))
        F.mse_loss(output.float(), rows[:, 5:]).backward()
        if clip and "max_norm" in clip:
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), **clip))
        elif clip:
            nn.utils.clip_grad_value_(model.parameters(), clip["clip_val"])
        optimizer.step()
        optimizer.zero_grad()
    return model, norms


def weights(model):
    state = model.state_dict()
    return {
        key: (value.full_tensor() if hasattr(value, "full_tensor") else value).cpu() for key, value in state.items()
    }


def assert_close(model, expected, tolerance=1e-5, label=""):
    torch.testing.assert_close(
        weights(model), weights(expected), rtol=0, atol=tolerance, msg=lambda text: f"{label}: {text}"
    )
