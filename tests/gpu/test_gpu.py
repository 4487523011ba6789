"""Precisions, strategies, resuming and transfers on a CUDA device, as far as one card allows."""

import copy
import re
from pathlib import Path

import graph_kit
import kit
import pytest
import torch
import torch.distributed as dist
from strategy_kit import GLOBAL_BATCH, QUIET, ROWS, Net, assert_same_weights, batches_for, ranks, whole
from torch.utils._python_dispatch import TorchDispatchMode

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.errors import CudaGraphError
from fulmen.plugins import AsyncCheckpointIO
from fulmen.plugins.transfer import move_batch
from fulmen.strategies import DataParallelStrategy, DDPShardedStrategy, DDPStrategy, ModelParallelStrategy

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda", 0)
DTYPES = {"32": torch.float32, "64": torch.float64, "16": torch.float16, "bf16": torch.bfloat16}


def plain_loop(model, precision="32-true"):
    """The weights that torch alone gives on the global batches, clipping their gradients."""
    bits, kind = precision.split("-")
    dtype = DTYPES[bits] if kind == "true" else torch.float32
    model = copy.deepcopy(model).to(CUDA, dtype)
    optimizer = model.configure_optimizers()
    scaler = torch.amp.GradScaler(CUDA.type, enabled=precision == "16-mixed")
    for batch in ROWS.split(GLOBAL_BATCH):
        optimizer.zero_grad()
        with torch.autocast(CUDA.type, DTYPES[bits] if kind == "mixed" else None, enabled=kind == "mixed"):
            loss = model.loss(batch.to(dtype).to(CUDA))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
    return model.cpu().state_dict()


def check_against_plain_loop(tolerance, precision="32-true", **flags):
    expected = plain_loop(model := Net(), precision)
    trainer = L.Trainer(
        **QUIET, **flags, accelerator=CUDA.type, max_epochs=1, precision=precision, gradient_clip_val=0.5
    )
    trainer.fit(model, batches_for(trainer))
    trained = {name: tensor.cpu() for name, tensor in whole(model.state_dict()).items()}
    torch.testing.assert_close(trained, dict(expected), rtol=0, atol=tolerance)
    assert trainer.validate(model, batches_for(trainer), verbose=False)[0]["loss"] > 0
    trainer.save_checkpoint("end.ckpt")
    assert_same_weights(Net.load_from_checkpoint("end.ckpt", map_location="cpu").to(model.dtype), trained, 1e-6)


@pytest.mark.parametrize("precision", ["32-true", "64-true", "16-true", "bf16-true", "16-mixed", "bf16-mixed"])
def test_every_precision_equals_a_plain_loop(precision):
    check_against_plain_loop(0, precision, devices=1)


def test_two_replicas_on_one_card():
    check_against_plain_loop(1e-5, strategy=DataParallelStrategy(parallel_devices=[CUDA] * 2))


@ranks(1)
def test_every_strategy_over_nccl_on_one_rank():
    for strategy in ("ddp", "ddp_sharded", "fsdp", ModelParallelStrategy(1, 1)):
        check_against_plain_loop(1e-5, strategy=strategy, devices=1)
    for precision in ("16-mixed", "bf16-mixed"):
        check_against_plain_loop(0, precision, strategy="ddp", devices=1)
        check_against_plain_loop(2e-2, precision, strategy="fsdp", devices=1)
    assert dist.get_backend() == "nccl"


@ranks(2)
def test_two_ranks_over_gloo_on_one_card():
    for kind in (DDPStrategy, DDPShardedStrategy):
        check_against_plain_loop(1e-5, strategy=kind(parallel_devices=[CUDA] * 2, process_group_backend="gloo"))
    with pytest.raises(CudaGraphError, match="through the host"):
        L.Trainer(strategy=DDPStrategy(parallel_devices=[CUDA] * 2, process_group_backend="gloo"), cuda_graph=True)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_resumed_run_has_the_same_bits(precision, is_async):
    def train(start=None):
        saver = ModelCheckpoint("points", "{step}", every_n_train_steps=5, save_top_k=-1)
        flags = {"precision": precision, "accumulate_grad_batches": 2, "max_epochs": 2, "deterministic": True}
        plugins = [AsyncCheckpointIO()] * is_async
        trainer = kit.trainer(accelerator=CUDA.type, devices=1, callbacks=[saver], plugins=plugins, **flags)
        L.seed_everything(1 if start else 0, verbose=False)
        trainer.fit(module := graph_kit.Net(), ckpt_path=start)
        return module.state_dict(), trainer.optimizers[0].state_dict()["state"], trainer.callback_metrics

    expected = train()
    for step in (5, 10, 15):
        torch.testing.assert_close(train(f"points/step={step}.ckpt"), expected, rtol=0, atol=0)


def test_a_learning_rate_on_the_device_is_there_again_after_a_resume():
    class Module(graph_kit.Net):
        def optimizer(self):
            return torch.optim.RMSprop(self.parameters(), torch.tensor(0.01, device=self.device), capturable=True)

    run, _ = graph_kit.replayed_like_eager(Module, max_epochs=1)
    run.trainer.save_checkpoint("end.ckpt")
    resumed = graph_kit.fit(Module, cuda_graph=True, ckpt_path="end.ckpt")
    assert resumed.counts["replays"] and resumed.results["rates"][0].is_cuda


@ranks(1)
def test_offloaded_gradients_take_a_weight_and_a_scale_from_the_device():
    class Weighted(Net):
        def training_step(self, rows, batch_idx):
            return {"loss": self.loss(rows), "loss_weight": torch.ones_like(rows[:, 0]).sum()}

    expected = plain_loop(model := Weighted(), "16-mixed")
    flags = {"strategy": "fsdp_cpu_offload", "precision": "16-mixed", "gradient_clip_val": 0.5}
    trainer = kit.trainer(accelerator=CUDA.type, devices=1, **flags)
    trainer.fit(model, batches_for(trainer))
    assert_same_weights(model, expected, 2e-2)


@pytest.mark.parametrize("is_pinned", [False, True])
def test_large_batches_are_copied_on_a_stream_of_their_own(is_pinned):
    class Streams(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            used[func] = torch.cuda.current_stream()
            return func(*args, **(kwargs or {}))

    for size, is_aside in ((4, False), (1 << 20, True)):
        batch, used = torch.rand(size, pin_memory=is_pinned), {}
        with Streams():
            moved = move_batch(batch, CUDA)
        assert (used[torch.ops.aten._to_copy.default] != torch.cuda.current_stream()) == is_aside
        assert moved.is_cuda and moved.cpu().equal(batch)


@pytest.mark.parametrize("cuda_graph", [True, False])
def test_only_a_run_under_cuda_graph_takes_over_batches_that_are_on_the_device(cuda_graph, monkeypatch):
    class Resident(graph_kit.Net):
        def train_dataloader(self):
            return list(kit.rows(12).to(CUDA).split(4))

    looked_up, default_stream = [], torch.cuda.default_stream
    monkeypatch.setattr(torch.cuda, "default_stream", lambda *args: looked_up.append(args) or default_stream(*args))
    graph_kit.fit(Resident, cuda_graph=cuda_graph, max_epochs=1, limit_val_batches=0)
    assert len(looked_up) == 3 * cuda_graph
    move_batch(torch.ones(1, device=CUDA), CUDA)
    assert len(looked_up) == 3 * cuda_graph


@pytest.mark.gpu(real="work that is still queued while the host goes on")
@pytest.mark.parametrize("is_pinned", [False, True])
def test_batches_that_are_copied_ahead_arrive_whole_while_the_device_is_behind(is_pinned):
    batches = [torch.full((1 << 20,), float(index)) for index in range(24)]
    busy, seen = torch.randn(4096, 4096, device=CUDA), []
    for batch in [batch.pin_memory() for batch in batches] if is_pinned else batches:
        (moved,) = move_batch([batch], CUDA)
        first = moved[-1].clone()
        torch.mm(busy, busy)
        seen.append(torch.stack([first, moved.min(), moved.max()]))
    assert torch.stack(seen).tolist() == [[index] * 3 for index in range(24)]


@pytest.mark.parametrize(
    ("factor", "because"),
    [
        (lambda loss: loss.tolist(), "reads a tensor's value"),
        (lambda loss: loss.cpu().numpy().item(), "reads a tensor's value"),
        (lambda loss: torch.tensor(1.0, device=loss.device), "wait for the device|copies a tensor from the host"),
        (lambda loss: torch.rand(()), "random numbers on the host"),
        (lambda loss: torch.linalg.inv(loss.reshape(1, 1))[0, 0], "wait for the device"),
    ],
)
def test_what_only_a_gpu_shows_is_found_before_a_capture(factor, because):
    class Module(graph_kit.Net):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            return loss * factor(loss.detach())

    with pytest.raises(CudaGraphError, match=f"(?s)({because}).*lambda loss"):
        graph_kit.fit(Module, cuda_graph=True)
    auto = graph_kit.fit(Module, cuda_graph="auto")
    graph_kit.assert_same(auto, graph_kit.fit(Module))


def test_a_capture_beside_a_loader_that_pins_memory():
    class Pinned(graph_kit.Net):
        def train_dataloader(self):
            return torch.utils.data.DataLoader(kit.rows(400), 4, num_workers=2, pin_memory=True)

    graph_kit.replayed_like_eager(Pinned, max_epochs=1)


@pytest.mark.gpu(real="Triton")
def test_the_gpt_learns_compiled_and_captured(capfd, caplog):
    import gpt

    gpt.main(["--cuda-graph", "--compile", "--precision", "bf16-mixed", "--steps", "200"])
    losses = [float(loss) for loss in re.findall(r"validation loss (\S+)", capfd.readouterr().out)]
    assert losses[-1] < losses[0] - 0.2 and "runs as a CUDA graph" in caplog.text
    assert list(Path("lightning_logs").rglob("*.ckpt"))
