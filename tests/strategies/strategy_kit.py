"""Real ranks over gloo, a small model, and the plain loop that every strategy has to agree with."""

import copy
import functools
import logging
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import fulmen as L
from fulmen.plugins import LightningEnvironment
from fulmen.strategies import FSDPStrategy, ModelParallelStrategy
from fulmen.strategies.launchers.spawn import SpawnLauncher

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False, "enable_checkpointing": False}
GLOBAL_BATCH = 12
ROWS = torch.randn(5 * GLOBAL_BATCH, 6, generator=torch.Generator().manual_seed(0))


def on_ranks(count, function, *args):
    """Call `function` in ranks that were started as torchrun would, so that it can use many Trainers."""
    environment = LightningEnvironment()
    environment.set_world_size(count)
    return SpawnLauncher("forkserver", count, environment).launch(_in_rank, function, *args)


def on_forked_ranks(count, function):
    """As `on_ranks`, for closures and for libraries that are slow to import. Not once CUDA has started."""
    environment = LightningEnvironment()
    environment.set_world_size(count)
    return SpawnLauncher("fork", count, environment).launch(_in_rank, function)


def ranks(count):
    """Run a test in that many ranks."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**arguments):
            on_ranks(count, _call_wrapped, launch, arguments)

        return launch

    return decorate


def _call_wrapped(test, arguments):
    test.__wrapped__(**arguments)


def _in_rank(function, *args):
    warnings.filterwarnings("ignore", "There is a validation_step")
    logging.getLogger("fulmen").setLevel(logging.WARNING)
    warnings.simplefilter("ignore", DeprecationWarning)
    torch.set_num_threads(1)
    result = function(*args)
    if dist.is_initialized():
        dist.barrier()
    return result


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(7), nn.Linear(7, 12), nn.Linear(12, 7)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Net(L.LightningModule):
    """Its sizes divide by neither 2, 3 nor 4 ranks, and its steps call the submodules directly."""

    def __init__(self, optimizer="sgd", seed=0):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.first, self.blocks, self.head = nn.Linear(5, 7), nn.ModuleList([Block(), Block()]), nn.Linear(7, 1)

    def hidden(self, rows):
        x = self.first(rows[:, :5])
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, rows):
        return self.head(self.hidden(rows))

    def loss(self, rows):
        return F.mse_loss(self.head(self.hidden(rows)).float(), rows[:, 5:].float())

    def training_step(self, rows, batch_idx):
        return self.loss(rows)

    def validation_step(self, rows, batch_idx):
        self.log("loss", self.loss(rows))

    test_step = validation_step

    def configure_optimizers(self):
        if self.hparams.optimizer == "sgd":
            return torch.optim.SGD(self.parameters(), 0.03, momentum=0.9, weight_decay=0.1)
        groups = [[p for p in self.parameters() if (p.ndim > 1) == is_matrix] for is_matrix in (True, False)]
        optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], eps=1e-4)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.02, 0.01], total_steps=20)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class ParallelNet(Net):
    """Tensor parallel inside the blocks only. `fsdp` says what `fully_shard` is applied to."""

    def __init__(self, optimizer="sgd", seed=0, fsdp="blocks"):
        super().__init__(optimizer, seed)
        self.fsdp, self.is_parallel = fsdp, False

    def configure_model(self):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        if self.device_mesh is None or self.is_parallel:
            return
        self.is_parallel = True
        for block in self.blocks:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, self.device_mesh["tensor_parallel"], plan)
            if self.fsdp:
                fully_shard(block, mesh=self.device_mesh["data_parallel"])
        if self.fsdp == "root":
            fully_shard(self, mesh=self.device_mesh["data_parallel"])


STRATEGIES = {
    "fsdp_grad_op": lambda: FSDPStrategy(sharding_strategy="SHARD_GRAD_OP"),
    "fsdp_no_shard": lambda: FSDPStrategy(sharding_strategy="NO_SHARD"),
    "fsdp_hybrid": lambda: FSDPStrategy(sharding_strategy="HYBRID_SHARD", device_mesh=(2, 2)),
    "fsdp_shards": lambda: FSDPStrategy(state_dict_type="sharded"),
    "model_parallel": lambda: ModelParallelStrategy(2, 2),
}


def model_for(name, *args, **kwargs):
    return (ParallelNet if name == "model_parallel" else Net)(*args, **kwargs)


def make_trainer(strategy, devices, **flags):
    strategy = STRATEGIES[strategy]() if strategy in STRATEGIES else strategy
    return L.Trainer(**{"max_epochs": 1, "accelerator": "cpu", **QUIET, **flags}, strategy=strategy, devices=devices)


def parts_of(trainer):
    return (trainer.strategy.distributed_sampler_kwargs or {"num_replicas": 1})["num_replicas"]


def batches_for(trainer, rows=ROWS):
    """This rank's part of each global batch."""
    split = trainer.strategy.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
    return [batch[split["rank"] :: split["num_replicas"]] for batch in rows.split(GLOBAL_BATCH)]


def loader_for(trainer, rows=ROWS):
    """A loader with the same global batches on any number of ranks."""
    split = trainer.strategy.distributed_sampler_kwargs
    sampler = split and DistributedSampler(rows, **split, shuffle=False)
    return DataLoader(rows, GLOBAL_BATCH // parts_of(trainer), sampler=sampler)


def whole(state):
    """A run leaves shards on the host, from where NCCL cannot gather them."""
    return {
        key: value.to(value.device_mesh.device_type).full_tensor().cpu() if hasattr(value, "full_tensor") else value
        for key, value in state.items()
    }


def fit(model, strategy, devices, rows=ROWS, **flags):
    trainer = make_trainer(strategy, devices, **flags)
    trainer.fit(model, batches_for(trainer, rows))
    return trainer


def plain_loop(model, precision="32-true", accumulate=1, clip=None, epochs=1, rows=ROWS):
    """The weights that torch alone gives on the global batches."""
    model = copy.deepcopy(model)
    half = torch.bfloat16 if "bf16" in precision else torch.float16
    if precision == "bf16-true":
        model, rows = model.bfloat16(), rows.bfloat16()
    optimizer, scheduler = model.configure_optimizers(), None
    if isinstance(optimizer, tuple):
        optimizer, scheduler = optimizer[0][0], optimizer[1][0]["scheduler"]
    for window in rows.split(GLOBAL_BATCH * accumulate) * epochs:
        optimizer.zero_grad()
        with torch.autocast("cpu", half, enabled="mixed" in precision):
            loss = model.loss(window)
        loss.backward()
        if clip:
            clipping = nn.utils.clip_grad_norm_ if clip[0] == "norm" else nn.utils.clip_grad_value_
            clipping(list(model.parameters()), clip[1])
        optimizer.step()
        if scheduler:
            scheduler.step()
    return model.state_dict()


def assert_same_weights(model, expected, tolerance=1e-5, label=""):
    torch.testing.assert_close(
        whole(model.state_dict()), dict(expected), rtol=0, atol=tolerance, msg=lambda text: f"{label}: {text}"
    )
