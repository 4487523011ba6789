"""What CUDA, cuDNN and NCCL demand beyond the CPU. Pretend GPUs hold every other GPU test to the same rules."""

import copy
from datetime import timedelta

import pretend_cuda
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from split_kit import NAMES, Tuned, check_equal, strategy_for
from strategy_kit import QUIET, assert_same_weights, on_ranks, ranks
from torch import nn

import fulmen as L
from fulmen.errors import MisconfigurationException
from fulmen.strategies import FSDPStrategy, ModelParallelStrategy

SEQUENCES = list(torch.randn(3, 4, 6, 8, generator=torch.Generator().manual_seed(0)))


class Stack(L.LightningModule):
    tensor_parallel_plan = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}  # noqa: RUF012

    def __init__(self, block, *args, count=2):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(block(*args) for _ in range(count))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def training_step(self, x, batch_idx=0):
        return (self(x) - x.flip(-1)).float().square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.1)


def by_hand(model, batches=SEQUENCES, device="cpu"):
    model = copy.deepcopy(model).to(device)
    optimizer = model.configure_optimizers()
    for batch in batches:
        optimizer.zero_grad()
        model.training_step(batch.to(device)).backward()
        optimizer.step()
    return model.cpu().state_dict()


def fit(model, strategy, devices=2, batches=SEQUENCES, accelerator="cuda", **flags):
    trainer = L.Trainer(accelerator=accelerator, strategy=strategy, devices=devices, max_epochs=1, **QUIET, **flags)
    trainer.fit(model, batches)
    return trainer


def check(model, strategy, **flags):
    expected = by_hand(model)
    fit(model, strategy, **flags)
    assert_same_weights(model, expected, label=strategy)


class Recurrent(nn.Module):
    def __init__(self, kind, flattens):
        super().__init__()
        self.rnn, self.up, self.down = kind(8, 8, batch_first=True), nn.Linear(8, 12), nn.Linear(12, 8)
        self.flattens = flattens

    def forward(self, x):
        if self.flattens:
            self.rnn.flatten_parameters()
        return self.down(self.up(self.rnn(x)[0]).tanh())


class Repointed(nn.Linear):
    """As any library that moves weights into a buffer of its own."""

    def forward(self, x):
        with torch.no_grad():
            self.weight.set_(self.weight.clone())
        return super().forward(x).tanh()


@pytest.mark.gpu(count=2)
@ranks(2)
def test_recurrent_layers_learn():
    torch.backends.cudnn.allow_tf32 = False
    for strategy in ("fsdp", "tensor_parallel", "pipeline_parallel", "ddp_sharded"):
        check(model := Stack(Recurrent, nn.LSTM, False), strategy)
        assert "flatten_parameters" not in vars(model.blocks[0].rnn)
    check(Stack(Recurrent, nn.GRU, True), FSDPStrategy(auto_wrap_policy=set()))
    check(Stack(Repointed, 8, 8), FSDPStrategy(auto_wrap_policy={Repointed}))


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 64), nn.Linear(64, 8)

    def forward(self, x):
        return self.down(F.dropout(self.up(getattr(x, "values_", x)), 0.5))


class Opaque:
    def __init__(self, values):
        self.values_ = values


class CalledOddly(Stack):
    def forward(self, x):
        return self.blocks[1](Opaque(self.blocks[0](x=x)))


@pytest.mark.gpu
def test_recomputed_dropout_has_the_same_mask_however_its_block_is_called():
    models = []
    for recomputes in (False, True):
        fit(model := CalledOddly(Dropping), "auto", 1, activation_checkpointing=recomputes)
        models.append(model)
    assert_same_weights(models[1], models[0].state_dict(), tolerance=0)


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return self.layer(x).tanh()


class Distilling(Stack):
    def __init__(self, when):
        super().__init__(Small)
        self.when, self.teacher = when, nn.ModuleList(Small() for _ in range(2)).requires_grad_(False)

    def follow(self, index):
        for slow, fast in zip(self.teacher[index].parameters(), self.blocks[index].parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.5)

    def training_step(self, x, batch_idx=0):
        output, target = self(x), x
        for index in range(2) if self.when == "before" else ():
            self.follow(index)
        for index, block in enumerate(self.teacher):
            if self.when == "between":
                self.follow(index)
            target = block(target)
        return (output - target).square().mean()


@pytest.mark.gpu(count=2)
@ranks(2)
def test_a_teacher_that_the_step_updates_is_gathered_after_that():
    check(Distilling("before"), "fsdp")
    check(Distilling("between"), "fsdp")
    check(Distilling("before"), FSDPStrategy(forward_prefetch=True))
    check(Distilling("between"), FSDPStrategy(forward_prefetch=True))


@pytest.mark.gpu(count=2)
@ranks(2)
def test_ranks_on_other_gpus_than_their_local_rank():
    check(Stack(Small), "fsdp", devices=[1, 0])
    assert dist.group.WORLD.bound_device_id == torch.device("cuda", 1 - dist.get_rank())
    with pytest.raises(MisconfigurationException, match="process group is bound to cuda"):
        fit(Stack(Small), "ddp", devices=[0, 1])


def _with_backend(backend):
    strategy = ModelParallelStrategy(1, 1, False, backend, pipeline_parallel_size=2)
    check(Stack(Small), strategy)


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("backend", ["cuda:nccl", "cpu:gloo,cuda:nccl"])
def test_each_name_of_nccl_gathers_on_the_gpu(backend):
    on_ranks(2, _with_backend, backend)


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(count=4))])
@ranks(4)
def test_every_group_has_the_strategys_timeout(accelerator):
    hours = timedelta(hours=2)
    hybrid = FSDPStrategy(sharding_strategy="HYBRID_SHARD", device_mesh=(2, 2), timeout=hours)
    for strategy in (hybrid, ModelParallelStrategy(2, 1, pipeline_parallel_size=2, timeout=hours)):
        fit(Stack(Small), strategy, 4, SEQUENCES[:1], accelerator)
    groups = dist.distributed_c10d._world.pg_map
    assert {group._get_backend(group._device_types[0]).options._timeout for group in groups} == {hours}


class Gathering(L.LightningModule):
    """The head runs before or after a gather, and one rank has no loss."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 8)

    def training_step(self, x, batch_idx):
        if batch_idx:
            side = self.head(x).square().mean()
        everyone = self.all_gather(self.body(x), sync_grads=True)
        if not batch_idx:
            side = self.head(x).square().mean()
        return side + everyone.square().mean() if self.global_rank == 0 else None

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.gpu(count=2)
@ranks(2)
def test_a_gathers_gradient_and_ddps_buckets_come_in_one_order():
    expected = Gathering()
    optimizer = expected.configure_optimizers()
    for x in SEQUENCES:
        optimizer.zero_grad()
        (expected.head(x).square().mean() + expected.body(x).square().mean()).backward()
        optimizer.step()
    fit(model := Gathering(), L.strategies.DDPStrategy(bucket_cap_mb=1e-4))
    assert_same_weights(model, expected.state_dict())


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 1024), nn.Linear(1024, 16)

    def forward(self, x):
        heads = x.unflatten(2, (4, 4)).transpose(1, 2)
        x = x + F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.down(F.gelu(self.up(x)))


class Peaks(L.Callback):
    def on_train_start(self, trainer, module):
        self.peaks = []
        torch.cuda.reset_peak_memory_stats()

    def on_train_batch_end(self, *_):
        self.peaks.append(torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()


def _first_step_fits(count):
    for name in NAMES:
        for shape in ((1, 64, 16), (8, 32, 16)):
            batches, peaks = list(torch.ones(2, *shape).cumsum(2).sin()), Peaks()
            model = Stack(Wide, count=count if name == "pipeline_parallel" else 1)
            fit(model, name, count, batches, callbacks=[peaks])
            assert peaks.peaks[0] <= 1.25 * peaks.peaks[1], (name, shape, peaks.peaks)
            if pretend_cuda.is_on():  # the steps fit a card that is little larger than they need
                pretend_cuda.set_capacity(int(1.25 * peaks.peaks[1]))
                fit(model, name, count, batches)
                pretend_cuda.set_capacity(80 << 30)


@pytest.mark.gpu(count=4)
def test_the_first_steps_checks_take_little_memory():
    on_ranks(4, _first_step_fits, 4)


class Cancelling(nn.Module):
    """Its input's gradient is the small difference of large parts, so the order of their sum shows in a half type."""

    def __init__(self):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)
        with torch.no_grad():
            self.up.weight[6:] = 0.01 * self.up.weight[6:] - self.up.weight[:6]
            self.down.weight[:, 6:] = self.down.weight[:, :6]
            self.gate.weight.copy_(self.up.weight.roll(1, 0))
            self.gate.weight[6:] = -self.gate.weight[:6]

    def forward(self, x):
        return self.down(self.up(x) + self.gate(x))


@ranks(2)
def test_rounding_in_a_half_type_is_not_taken_for_a_wrong_plan():
    plan = {"blocks.*.gate": "colwise"}
    for precision in ("bf16-mixed", "bf16-true"):
        strategy = ModelParallelStrategy(1, 2, tensor_parallel_plan=plan)
        assert fit(Stack(Cancelling), strategy, accelerator="cpu", precision=precision).global_step == 3


@pytest.mark.gpu(count=2)
@ranks(2)
def test_a_pipeline_that_waits_for_the_device_after_each_part():
    check_equal(Tuned("gpt"), strategy_for("p"), 2, "cuda", profiler="simple")
