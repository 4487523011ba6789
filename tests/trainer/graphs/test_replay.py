"""A run that replays graphs equals the eager run, bit for bit."""

import dataclasses
import gc
import multiprocessing
import random
import weakref
from collections import namedtuple

import gpt
import kit
import pytest
import torch
import torchmetrics
from graph_kit import CountingCUDA, Net, assert_same, fit, replayed_like_eager
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, Subset

import fulmen as L
from fulmen.callbacks import LambdaCallback, ModelCheckpoint

pytestmark = pytest.mark.gpu


def test_all_but_the_first_steps_are_replayed_and_equal_a_plain_loop():
    class Plain(Net):
        def train_dataloader(self):
            return list(kit.rows(80).split(4))

        def scheduler(self, optimizer):
            return schedulers.StepLR(optimizer, 7, 0.5)

        def optimizer(self):
            return AdamW(self.parameters(), 2**-6)

    run = fit(Plain, cuda_graph=True, max_epochs=1, limit_val_batches=0, gradient_clip_val=0.5)
    assert run.counts == {"captures": 1, "replays": 16}

    device, module = run.trainer.strategy.root_device, kit.seeded(Plain)
    optimizer = AdamW(module.to(device).parameters(), 2**-6, fused=True)
    scheduler = module.scheduler(optimizer)
    for batch in module.train_dataloader():
        optimizer.zero_grad()
        module.loss(batch.to(device)).backward()
        nn.utils.clip_grad_norm_(module.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
    kit.assert_same_weights(module.cpu(), run.module)


@pytest.mark.parametrize(
    "flags",
    [
        {"val_check_interval": 5},
        {"precision": "bf16-mixed", "gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"},
        {"precision": "16-mixed", "gradient_clip_val": 0.1},
        {"precision": "64-true"},
        {"precision": "bf16-true"},
        {"accumulate_grad_batches": 4, "max_epochs": 6, "val_check_interval": 7},
        {"accumulate_grad_batches": 2, "precision": "16-mixed"},
        {"profiler": "simple"},
    ],
    ids=str,
)
def test_flags(flags):
    replayed_like_eager(**flags)


@pytest.mark.long(but_for=["32-true-Adam", "16-mixed-momentum", "32-true-a tensor"])
@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [
        (lambda ps: Adam(ps, 0.01, amsgrad=True, weight_decay=0.1), lambda o: schedulers.CosineAnnealingLR(o, 30)),
        (lambda ps: SGD(ps, 0.1), lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step))),
        (
            lambda ps: SGD([{"params": ps[:2], "lr": 0.05}, {"params": ps[2:]}], 0.01, momentum=0.9, nesterov=True),
            lambda o: schedulers.OneCycleLR(o, [0.1, 0.02], total_steps=40, cycle_momentum=False),
        ),
        (lambda ps: AdamW(ps, torch.tensor(0.01, device=ps[0].device), fused=True), lambda o: schedulers.StepLR(o, 3)),
        (lambda ps: AdamW(ps[2:], 0.01), lambda o: schedulers.StepLR(o, 9)),
    ],
    ids=["Adam", "SGD", "momentum", "a tensor as the rate", "some parameters"],
)
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_optimizers_and_schedulers(optimizer, scheduler, precision):
    class Module(Net):
        def optimizer(self):
            return optimizer(list(self.parameters()))

        def scheduler(self, built):
            return scheduler(built)

    graphed, _ = replayed_like_eager(Module, precision=precision)
    assert graphed.counts["captures"] <= 2


def test_the_optimizer_keeps_the_settings_that_the_user_gave():
    seen = []

    def note(trainer, *_):
        group = trainer.optimizers[0].param_groups[0]
        seen.append((type(group["lr"]), group["fused"], group["capturable"]))

    fit(cuda_graph=True, callbacks=lambda: [LambdaCallback(on_train_batch_end=note)])
    assert set(seen) == {(float, None, False)}


def test_steps_that_overflow_are_skipped_along_with_the_scheduler():
    class Overflowing(Net):
        def train_dataloader(self):
            return [batch * (1e4 if index in (9, 10, 15) else 1) for index, batch in enumerate(kit.rows(80).split(4))]

    graphed, _ = replayed_like_eager(Overflowing, precision="16-mixed")
    assert graphed.trainer.lr_scheduler_configs[0].scheduler.last_epoch <= 40 - 6


def test_another_optimizer_is_captured_as_it_is():
    class SignDescent(torch.optim.Optimizer):
        def step(self, closure):
            closure()
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter.data.add_(parameter.grad.sign(), alpha=-group["lr"])

    class Module(Net):
        def configure_optimizers(self):
            optimizer = SignDescent(self.parameters(), {"lr": 0.01})
            return [optimizer], [schedulers.ExponentialLR(optimizer, 0.5)]

    graphed, _ = replayed_like_eager(Module)
    assert graphed.counts["captures"] == 2


class Weighted(Net):
    weighs_on_device = False

    def training_step(self, batch, batch_idx):
        weight = (batch[:, 0] > 0).sum() if self.weighs_on_device else len(batch)
        return {"loss": super().training_step(batch, batch_idx), "loss_weight": weight, "first": batch[0]}


@pytest.mark.long(but_for=["[0]", "[1]", "[2]", "[3]"])
@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_shapes_windows_and_weights(seed):
    draw = random.Random(seed)
    sizes = [4, *draw.choices([4, 4, 4, 3, 1], k=draw.randint(2, 6))]
    accumulate, weighs, validates_every = 1 + seed % 4, (None, "host", "device")[seed % 3], draw.randint(2, 9)

    class Module(Weighted if weighs else Net):
        weighs_on_device = weighs == "device"

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) if len(batch) > 1 else None

        def train_dataloader(self):
            return [batch.clone() for batch in kit.rows(sum(sizes)).split(sizes)]  # aligned, as after a transfer

    flags = {"val_check_interval": validates_every, "check_val_every_n_epoch": None}
    replayed_like_eager(Module, least=1, accumulate_grad_batches=accumulate, max_epochs=8, **flags)


def test_shapes_beyond_the_cache_run_eagerly():
    class ManyShapes(Net):
        def train_dataloader(self):
            return [kit.rows(size) for size in range(2, 13)]

    graphed, _ = replayed_like_eager(ManyShapes, max_epochs=6, limit_val_batches=0)
    assert graphed.counts["captures"] == 8
    assert len(graphed.warnings) == 1 and "further ones run eagerly" in graphed.warnings[0]
    assert "11 shapes, such as [2, 5], [3, 5], [4, 5]. Pad them" in graphed.warnings[0]


def test_the_warning_names_accumulation_if_that_fills_the_cache():
    class ThreeShapes(Net):
        def train_dataloader(self):
            return [kit.rows(size) for size in (2, 3, 4) for _ in range(3)]

    (warning,) = fit(ThreeShapes, cuda_graph=True, accumulate_grad_batches=3, max_epochs=3).warnings
    assert "3 shapes" in warning and "Under accumulate_grad_batches" in warning


Pair = namedtuple("Pair", "rows task")


@dataclasses.dataclass(frozen=True)
class Sample:
    pair: Pair
    extra: dict


def test_each_value_of_a_plain_part_of_the_batch_gets_its_graph():
    class Tasks(Net):
        def train_dataloader(self):
            rows = kit.rows(72).split(4)
            return [
                Sample(Pair(each, "ab"[index % 2]), {"same": each, "none": None}) for index, each in enumerate(rows)
            ]

        def training_step(self, batch, batch_idx):
            factor = {"a": 1.0, "b": 3.0}[batch.pair.task]
            return super().training_step(batch.pair.rows + batch.extra["same"], batch_idx) * factor

    graphed, _ = replayed_like_eager(Tasks)
    assert graphed.counts["captures"] == 2


def test_hooks_see_what_the_step_wrote_into_the_batch():
    class InPlace(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch.clamp_(-1, 1), batch_idx)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("most", batch.abs().max())

    replayed_like_eager(InPlace)


def test_a_step_may_write_through_data_reshape_its_batch_and_ask_for_its_gradient():
    class Physical(Net):
        def train_dataloader(self):
            return DataLoader(kit.rows(90), 5)

        def training_step(self, batch, batch_idx):
            batch.data.clamp_(-1, 1)
            (slope,) = torch.autograd.grad(self.loss(batch.requires_grad_()), batch, create_graph=True)
            return self.loss(batch) + slope.square().sum()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("most", batch.abs().max())

    class Turning(Physical):
        on_train_batch_end = L.LightningModule.on_train_batch_end

        def training_step(self, batch, batch_idx):
            return self.loss(batch.t_())

    replayed_like_eager(Physical)
    graphed, eager = (fit(Turning, has_witness=False, cuda_graph=flag) for flag in (True, False))
    assert graphed.counts["replays"]
    assert_same(graphed, eager)


def test_a_hook_may_keep_a_gradient():
    class Comparing(Net):
        earlier = 0.0

        def on_train_batch_end(self, outputs, batch, batch_idx):
            gradient = self.net[0].weight.grad
            self.log("turn", (gradient - self.earlier).norm())
            self.earlier = gradient

    replayed_like_eager(Comparing)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_mode_of_a_scripted_layer_is_followed():
    class Scripted(Net):
        def __init__(self):
            super().__init__()
            self.net[3] = torch.jit.script(self.dropout)

        def on_train_epoch_end(self):
            self.net[3].eval()

    graphed, _ = replayed_like_eager(Scripted)
    assert graphed.counts["captures"] == 2


def test_a_model_from_a_library_is_captured_once():
    transformers = pytest.importorskip("transformers")

    class Language(Net):
        def __init__(self):
            super().__init__()
            sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
            config = transformers.GPT2Config(**sizes, attn_implementation="eager", bos_token_id=0, eos_token_id=0)
            self.net, self.tokens = transformers.GPT2LMHeadModel(config), 0

        def train_dataloader(self):
            return DataLoader(torch.randint(32, (32, 8)), 4)

        def training_step(self, batch, batch_idx):
            return self.net(batch, labels=batch).loss

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.tokens += batch.numel()

    graphed, _ = replayed_like_eager(Language, limit_val_batches=0)
    assert graphed.counts["captures"] == 1


def test_hooks_inside_the_step_are_captured_with_it():
    class Hooked(Net):
        def on_before_optimizer_step(self, optimizer):
            self.log("norm", self.net[0].weight.grad.norm())

        def on_before_zero_grad(self, optimizer):
            if self.net[0].bias.grad is not None:
                self.log("before", self.net[0].bias.grad.sum())

        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none=False)

        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
            with torch.no_grad():
                self.net[0].weight.mul_(1 - 0.01 * epoch)

    def noise(trainer, module):
        module.net[0].bias.grad.add_(torch.randn(8, device=module.device))

    replayed_like_eager(Hooked, callbacks=lambda: [LambdaCallback(on_after_backward=noise)])


SETTINGS = {"factor": 1.0}
OFFSET = 0.0


def set_global(module):
    global OFFSET
    OFFSET = 1.0


class Options:
    value = 1.0


class Gained(nn.Linear):
    gain = 1.0

    def forward(self, inputs):
        return super().forward(inputs) * self.gain


class Changing(Net):
    shift = 0.0

    def __init__(self):
        super().__init__()
        global OFFSET
        OFFSET, SETTINGS["factor"] = 0.0, 1.0
        self.save_hyperparameters({"power": 1})
        self.terms, self.tasks, self.main_weight, self.w1 = [1.0], ["main"], 1.0, 1.0
        self.limit, self.prefix, self.shared = 5.0, "", multiprocessing.RawValue("d", 1.0)
        self.pool, self.target = Subset(kit.rows(9), [0]), Options()
        self.weak, self.net[4] = weakref.proxy(self.target), Gained(8, 1)
        self.net[4].weight.boost, Gained.gain = 1.0, 1.0
        if hasattr(Options, "late"):
            del Options.late
        self.register_buffer("gain", torch.ones(()))

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch + OFFSET + self.shift, batch_idx) ** self.hparams.power
        weight = sum(getattr(self, f"{task}_weight") for task in self.tasks)
        weight *= getattr(self, f"w{len(self.tasks)}") * getattr(Options, "late", 1.0) * self.net[4].weight.boost
        weight *= len(self.pool) * self.pool.indices[0] + self.shared.value * self.weak.value
        return loss * self.gain * sum(self.terms) * SETTINGS["factor"] * weight

    def log(self, name, *args, **kwargs):
        super().log(self.prefix + name, *args, **kwargs)

    def clip_gradients(self, optimizer):
        nn.utils.clip_grad_norm_(self.parameters(), self.limit)


CHANGES = {
    "an attribute": lambda module: setattr(module, "scale", 2.0),
    "an attribute of the class": lambda module: setattr(module, "shift", 0.5),
    "an attribute with a built name": lambda module: setattr(module, "main_weight", 3.0),
    "an attribute with a numbered name": lambda module: setattr(module, "w1", 3.0),
    "a new attribute of a class": lambda module: setattr(Options, "late", 3.0),
    "an attribute of a layer's class": lambda module: setattr(Gained, "gain", 3.0),
    "an attribute of a weight": lambda module: setattr(module.net[4].weight, "boost", 3.0),
    "what an overridden log reads": lambda module: setattr(module, "prefix", "later_"),
    "what overridden clipping reads": lambda module: setattr(module, "limit", 0.01),
    "a data set": lambda module: setattr(module.pool, "indices", [2, 3]),
    "shared memory": lambda module: setattr(module.shared, "value", 2.0),
    "what a weak reference leads to": lambda module: setattr(module.target, "value", 2.0),
    "a hyperparameter": lambda module: setattr(module.hparams, "power", 2),
    "a list": lambda module: module.terms.append(1.0),
    "a global": set_global,
    "a global dict": lambda module: SETTINGS.update(factor=2.0),
    "a layer's setting": lambda module: setattr(module.dropout, "p", 0.6),
    "a layer": lambda module: module.net.__setitem__(2, nn.ReLU()),
    "the mode": lambda module: module.net[1].eval(),
    "requires_grad": lambda module: module.net[0].requires_grad_(False),
    "a buffer": lambda module: setattr(module, "gain", module.gain * 2),
    "a weight's memory": lambda module: setattr(module.net[0].weight, "data", module.net[0].weight.data / 2),
    "a forward hook": lambda module: module.net[0].register_forward_hook(lambda layer, args, out: out * 2),
    "a gradient hook": lambda module: module.net[0].weight.register_hook(torch.neg),
    "an optimizer setting": lambda module: module.optimizers().param_groups[0].update(weight_decay=0.5),
    "the optimizer's state": lambda module: module.optimizers().state.clear(),
    "the optimizer": lambda module: module.trainer.strategy.setup_optimizers(module.trainer),
    "a flag": lambda module: setattr(module.trainer, "gradient_clip_val", None),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_steps_is_captured_again(change):
    def at_ten(trainer, module, batch, batch_idx):
        if trainer.global_step == 10:
            change(module)

    callbacks = lambda: [LambdaCallback(on_train_batch_start=at_ten)]  # noqa: E731
    graphed, _ = replayed_like_eager(Changing, callbacks=callbacks, max_epochs=1, gradient_clip_val=5)
    assert graphed.counts["captures"] == 2


def test_the_epoch_may_be_used():
    class ByEpoch(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (1 + self.current_epoch)

    graphed, _ = replayed_like_eager(ByEpoch, max_epochs=3)
    assert graphed.counts["captures"] == 3


def test_changes_that_the_step_cannot_see_cost_no_capture():
    class Busy(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("gain", torch.ones(()))
            self.seen, self.losses, self.options = 0, [], Options()

        def training_step(self, batch, batch_idx):
            self.log("losses", getattr(self.options, "seen_nowhere", 1.0) * len(vars(self.options)))
            return super().training_step(batch, batch_idx) * self.gain * len(self.trainer.train_dataloader.dataset)

        def on_train_batch_start(self, batch, batch_idx):
            self.gain.fill_(1 / (1 + self.global_step))
            self.scale = float(len(batch))
            self.optimizers().param_groups[0]["lr"] = 0.001 * (batch_idx % 5)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.seen += 1
            self.losses.append(outputs["loss"])

    graphed, _ = replayed_like_eager(Busy)
    assert graphed.counts["captures"] == 1


def test_a_cache_that_the_first_step_fills_is_no_obstacle():
    class Cached(Net):
        mask = None

        def training_step(self, batch, batch_idx):
            if self.mask is None:
                self.mask = torch.tensor([1.0, 0.0, 1.0, 1.0, 1.0], device=self.device)
            return super().training_step(batch * self.mask, batch_idx)

    replayed_like_eager(Cached)


def test_torchmetrics_objects_are_updated_after_each_replay():
    class Measured(Net):
        def __init__(self):
            super().__init__()
            self.error, self.mean = torchmetrics.MeanSquaredError(), torchmetrics.MeanMetric()
            self.rank = torchmetrics.SpearmanCorrCoef()  # keeps what it is given
            kinds = (torchmetrics.Precision, torchmetrics.Recall)
            self.both = torchmetrics.MetricCollection([kind("binary") for kind in kinds], prefix="epoch")
            self.at_once = self.both.clone(prefix="step")

        def training_step(self, batch, batch_idx):
            guess, truth = self.net(batch[:, :4])[:, 0], batch[:, 4]
            self.error(guess, truth)
            self.log("error", self.error, on_step=True, on_epoch=True)
            self.log("mean", self.mean(guess))
            self.rank.update(guess.detach(), truth)
            self.both.update(guess > 0, truth > 0)
            self.log_dict({"rank": self.rank}, on_step=False, on_epoch=True)
            self.log_dict(self.both, on_step=False, on_epoch=True)
            self.log_dict(self.at_once(guess > 0, truth > 0))
            return (guess - truth).square().mean()

    graphed, eager = replayed_like_eager(Measured)
    assert graphed.counts["captures"] == 1 and graphed.module.mean.compute() == eager.module.mean.compute()


@pytest.mark.parametrize("flags", [{}, {"precision": "16-mixed", "accumulate_grad_batches": 3}], ids=str)
def test_a_resumed_run_has_the_same_bits(flags):
    class Module(Weighted):
        weighs_on_device = True

    class SaveAt(L.callbacks.Checkpoint):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if (trainer.current_epoch, batch_idx) == (1, 4):
                trainer.save_checkpoint("middle.ckpt")

    flags = {"cuda_graph": True, "max_epochs": 3, "callbacks": lambda: [SaveAt()], **flags}
    whole = fit(Module, **flags)
    resumed = fit(Module, ckpt_path="middle.ckpt", **flags)
    assert resumed.counts["replays"] >= 8
    for name in ("logs", "outputs", "gradients"):
        whole.results[name] = whole.results[name][-len(resumed.results[name]) :]
    assert_same(whole, resumed)


def test_checkpoints_go_back_and_forth_between_graphs_and_a_default_optimizer():
    def train(epochs, start, **flags):
        saver = ModelCheckpoint(f"run{epochs}", save_last=True)
        trainer = kit.trainer(accelerator=CountingCUDA(), devices=1, max_epochs=epochs, callbacks=[saver], **flags)
        trainer.fit(module := kit.seeded(), DataLoader(kit.rows(40), 4), ckpt_path=start)
        return module, saver.last_model_path, trainer.accelerator.counts["replays"]

    _, first, _ = train(1, None)
    _, second, replays = train(2, first, cuda_graph=True)
    mixed, _, _ = train(3, second)
    assert replays == 6
    kit.assert_same_weights(mixed, train(3, None)[0], tolerance=1e-6)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu(real="Triton"))])
def test_together_with_compile(backend):
    torch.compiler.reset()
    graphed, _ = replayed_like_eager(compile={"backend": backend}, limit_val_batches=0)
    assert graphed.counts["captures"] == 1


def test_a_compiled_step_with_breaks_and_metrics():
    class Broken(Net):
        def __init__(self):
            super().__init__()
            self.memory, self.error = nn.GRU(5, 5), torchmetrics.MeanSquaredError()

        def training_step(self, batch, batch_idx):
            loss = super().training_step(self.memory(batch)[0], batch_idx)
            self.error(batch[:, 0], batch[:, 1])
            self.log("error", self.error, on_epoch=True)
            return loss * (1 + self.current_epoch)

    torch.compiler.reset()
    replayed_like_eager(Broken, compile={"backend": "eager"}, limit_val_batches=0)


def test_the_example_gpt_is_captured():
    text = gpt.Text(gpt.__file__, context=8, batch_size=4)
    flags = {"max_steps": 12, "gradient_clip_val": 1.0, "limit_val_batches": 0, "devices": 1}
    (trainer := kit.trainer(accelerator=CountingCUDA(), cuda_graph=True, **flags)).fit(gpt.GPT(16, 1, 2, 8), text)
    assert trainer.accelerator.counts == {"captures": 1, "replays": 8} and trainer.callback_metrics["loss"] < 6


def test_graphs_end_with_the_run():
    replays = []

    class Watched(CountingCUDA):
        def graphs(self, device):
            graphs = super().graphs(device)
            capture = graphs.capture
            graphs.capture = lambda function: (replays.append(weakref.ref(each := capture(function))), each)[1]
            return graphs

    run = fit(accelerator=Watched, cuda_graph=True)
    gc.collect()
    assert run.counts["replays"] and [each() for each in replays] == [None]
