"""Whatever a replay would get wrong is found first: `True` raises with the user's line, `"auto"` runs eagerly."""

import functools
import itertools
import random
import re
import time
import warnings

import kit
import numpy as np
import pytest
import torch
import torchmetrics
from graph_kit import Net, assert_same, fit, replayed_like_eager
from torch import nn
from torch.utils.checkpoint import checkpoint

import fulmen as L
from fulmen.callbacks import LambdaCallback
from fulmen.errors import CudaGraphError, MisconfigurationException
from fulmen.trainer.graphs import cases

REFUSED = {}
HISTORY = []


def refused(because, **flags):
    """The line that the message has to show is marked `# here`."""

    def register(kind):
        REFUSED[kind.__name__] = kind, because, flags
        return kind

    return register


class Scaled(Net):
    """Multiplies its loss by `factor`."""

    def __init__(self):
        super().__init__()
        HISTORY.clear()
        self.count, self.losses, self.average = 0, [], None
        self.draws, self.cycle, self.table = np.random.default_rng(0), itertools.cycle([1, 2]), np.ones(3)
        self.error = torchmetrics.MeanSquaredError()

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return loss * self.factor(loss.detach(), index=batch_idx)

    def factor(self, loss, index):
        return 1.0


@refused("reads a tensor's value")
class Item(Scaled):
    def factor(self, loss, index):
        return 1 / loss.item()  # here


@refused("reads a tensor's value")
class Branch(Scaled):
    def factor(self, loss, index):
        return 0.5 if loss > 100 else 1.0  # here


@refused("depends on a tensor's values")
class Mask(Scaled):
    def factor(self, loss, index):
        return self.net[0].bias[self.net[0].bias > 0].sum()  # here


@refused("uses batch_idx")
class BatchIndex(Scaled):
    def factor(self, loss, index):
        return 2.0 if 0.1 * index > 1.5 else 1.0  # here


@refused("uses batch_idx")
class BatchIndexInAHook(Net):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        if batch_idx != 12:  # here
            optimizer.zero_grad()


@refused("uses global_step")
class GlobalStep(Scaled):
    def factor(self, loss, index):
        return 2.0 if self.global_step > 20 else 1.0  # here


@refused("uses global_step")
class WarmUpByHand(Net):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        optimizer.param_groups[0]["lr"] = 0.01 * min(1, self.trainer.global_step / 10)  # here


@refused("uses callback_metrics")
class EarlierMetrics(Scaled):
    def factor(self, loss, index):
        return self.trainer.callback_metrics.get("val", 1.0)  # here


@refused("random numbers on the host, from random")
class PythonRandom(Scaled):
    def factor(self, loss, index):
        return 2.0 if random.random() < 0.01 else 1.0  # here


@refused("random numbers on the host, from np.random")
class NumpyRandom(Scaled):
    def factor(self, loss, index):
        return 2.0 if np.random.rand() < 0.01 else 1.0  # here


@refused("random numbers on the host, from self.draws")
class OwnRandom(Scaled):
    def factor(self, loss, index):
        return 2.0 if self.draws.random() < 0.01 else 1.0  # here


@refused("a random generator of its own")
class OwnTorchGenerator(Scaled):
    def on_train_start(self):
        self.generator = torch.Generator(self.device).manual_seed(0)

    def factor(self, loss, index):
        return torch.rand((), generator=self.generator, device=self.device)  # here


@refused("uses time, which is a clock")
class Clock(Scaled):
    def factor(self, loss, index):
        return 2.0 if time.time() < 0 else 1.0  # here


@refused("uses self.cycle, which is a clock, a file or an iterator")
class SecondLoader(Scaled):
    def factor(self, loss, index):
        return next(self.cycle)  # here


@refused("uses log_metrics")
class DirectLogging(Scaled):
    def factor(self, loss, index):
        self.logger.log_metrics({"scale": self.scale})  # here
        return 1.0


@refused("uses manual_seed")
class Seeding(Scaled):
    def factor(self, loss, index):
        torch.manual_seed(1)  # here
        return 1.0


@refused("in torch.distributions.*validate_args=False")
class Validating(Scaled):
    def factor(self, loss, index):
        return torch.distributions.Normal(loss, loss, validate_args=True).mean  # here


@refused("random numbers in the backward pass")
class RecomputedDropout(Net):
    def training_step(self, batch, batch_idx):  # here
        return checkpoint(self.net, batch[:, :4], use_reentrant=False).mean()


@refused("changes self.count on the host")
class Counter(Scaled):
    def factor(self, loss, index):
        factor = 2.0 if self.count > 20 else 1.0
        self.count += 1  # here
        return factor


@refused("changes self.losses on the host")
class Appending(Scaled):
    def factor(self, loss, index):
        self.losses.append(loss)  # here
        return 1.0


@refused("self.losses")
class AppendingAndClearing(Appending):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.losses.clear()  # here


@refused("changes HISTORY on the host")
class AppendingToAGlobal(Scaled):
    def factor(self, loss, index):
        HISTORY.append(1)  # here
        return 1.0


@refused("changes self.average on the host")
class Rebinding(Scaled):
    def factor(self, loss, index):
        self.average = loss if self.average is None else 0.9 * self.average + 0.1 * loss  # here
        return 1 / self.average


@refused("changes self.table on the host")
class HostArray(Scaled):
    def factor(self, loss, index):
        self.table[0] += 1  # here
        return 1.0


@refused("changes self.count on the host")
class CountingHook(Scaled):
    def on_after_backward(self):
        self.count += 1  # here


class NormWatcher(L.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.log("norm", float(module.net[0].bias.grad.norm()))  # here


@refused("reads a tensor's value", callbacks=lambda: [NormWatcher()])
class ReadingCallback(Net):
    pass


def anneal(trainer, module, batch, batch_idx):
    module.scale = 1 / (1 + batch_idx)  # here


@refused(
    "depends on self.scale, which changes too often", callbacks=lambda: [LambdaCallback(on_train_batch_start=anneal)]
)
class Annealed(Net):
    pass


@refused("depends on self.dropout.training, which changes too often")
class Flickering(Net):
    def on_train_batch_start(self, batch, batch_idx):
        self.dropout.train(batch_idx % 2 == 0)  # here


@refused(r"optimizer.param_groups\[0\]\['betas'\].*cycle_momentum=False")
class OneCycle(Net):
    def scheduler(self, optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=40)

    def configure_optimizers(self):  # here
        return super().configure_optimizers()


@refused(r"\['lr'\].*LearningRateMonitor")
class LoggingTheRate(Scaled):
    def factor(self, loss, index):
        self.log("lr", self.optimizers().param_groups[0]["lr"])  # here
        return 1.0


@refused("no tensor on the device keeps changing .such as 'file")
class FileNames(Net):
    def train_dataloader(self):
        return [(batch, [f"file{index}"]) for index, batch in enumerate(kit.rows(72).split(4))]

    def training_step(self, batch, batch_idx):  # here
        return super().training_step(batch[0], batch_idx)


@refused("the batch holds a ndarray")
class Arrays(FileNames):
    def train_dataloader(self):
        return [(batch, np.ones(2)) for batch in kit.rows(72).split(4)]


@refused("reshapes, adds, replaces or removes items of the batch")
class Popping(FileNames):
    def train_dataloader(self):
        return [[batch, batch + 1] for batch in kit.rows(72).split(4)]

    def training_step(self, batch, batch_idx):  # here
        return self.loss(batch.pop())


@refused("result or state of a torchmetrics object")
class MetricInTheLoss(Scaled):
    def factor(self, loss, index):
        return self.error(loss[None], loss[None] + 1)  # here


class Hidden:
    """State that no guard can see, as that of a C extension would be."""

    def __init__(self, values):
        self.take = functools.lru_cache(0)(functools.partial(next, iter(values)))
        del self.take.__wrapped__


@refused("the arguments of aten.mul.Tensor differ from step to step")
class HiddenCounter(Net):
    def __init__(self):
        super().__init__()
        self.hidden = Hidden(range(1, 99))

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * self.hidden.take()  # here


@refused("works on another tensor in each step")
class HiddenTensors(Net):
    def on_train_start(self):
        self.hidden = Hidden([torch.rand((), device=self.device) for _ in range(99)])

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * self.hidden.take()  # here


@refused("sparse")
class Sparse(Net):
    def __init__(self):
        super().__init__()
        self.rows_of = nn.Embedding(2, 5, sparse=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.125)

    def training_step(self, batch, batch_idx):  # here
        return self.loss(batch + self.rows_of((batch[:, 0] > 0).long()))


@pytest.mark.parametrize(("kind", "because", "flags"), REFUSED.values(), ids=REFUSED)
@pytest.mark.gpu
def test_true_raises_and_auto_trains_eagerly(kind, because, flags):
    with pytest.raises(CudaGraphError, match=because) as raised:
        fit(kind, cuda_graph=True, **flags)
    assert f'File "{__file__}", line ' in str(raised.value) and str(raised.value).endswith("# here")

    auto = fit(kind, cuda_graph="auto", **flags)
    assert not auto.counts["captures"]
    assert len(auto.warnings) == 1 and re.search(f"{because}.*goes on without graphs", auto.warnings[0])
    is_found_before_any_step = because.startswith(("uses", "the batch holds"))  # the optimizer is then left alone
    assert_same(auto, fit(kind, fused=not is_found_before_any_step, **flags))


class Late(Net):
    def __init__(self):
        super().__init__()
        self.hidden = Hidden([1.0] * 6 + [2.0] * 99)

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * self.hidden.take()


@pytest.mark.gpu
def test_long_runs_are_checked_again_at_growing_intervals(monkeypatch):
    monkeypatch.setattr(cases, "FIRST_CHECK", 4)
    graphed, _ = replayed_like_eager()
    assert graphed.counts == {"captures": 1, "replays": 4 + 8 + 16 + 1}

    with pytest.raises(CudaGraphError, match="up to 8 replayed steps before it may be wrong"):
        fit(Late, cuda_graph=True)
    auto = fit(Late, cuda_graph="auto")
    assert auto.counts["replays"] == 12 and len(auto.warnings) == 1 and "may be wrong" in auto.warnings[0]


@pytest.mark.long(but_for=["Counter"])
@pytest.mark.parametrize("kind", [Item, GlobalStep, Counter, PythonRandom])
@pytest.mark.gpu
def test_compiling_hides_no_obstacle(kind):
    torch.compiler.reset()
    with pytest.raises(CudaGraphError, match=f"(?s){REFUSED[kind.__name__][1]}.*# here"):
        fit(kind, cuda_graph=True, compile={"backend": "eager"}, limit_val_batches=0)


@pytest.mark.gpu
def test_a_profiler_that_has_ended_fails_no_check(monkeypatch):
    monkeypatch.setattr(cases, "FIRST_CHECK", 4)
    assert fit(cuda_graph=True, profiler="pytorch").counts["replays"] >= 20


@pytest.mark.gpu
def test_an_obstacle_in_the_last_step_is_told_too():
    with pytest.raises(CudaGraphError, match="reads a tensor's value"):
        fit(Item, cuda_graph=True, max_steps=2)


class Uncapturable(torch.autograd.Function):
    """Raises at one call of its backward pass, the one inside the capture."""

    @staticmethod
    def forward(context, loss, fails):
        context.fails = fails
        return loss.clone()

    @staticmethod
    def backward(context, gradient):
        if context.fails:
            raise RuntimeError("not while capturing")
        return gradient, None


class FailsInCapture(Net):
    failing_call = 0

    def __init__(self):
        super().__init__()
        self.hidden = Hidden(call == self.failing_call for call in itertools.count(1))

    def training_step(self, batch, batch_idx):
        return Uncapturable.apply(super().training_step(batch, batch_idx), self.hidden.take())


@pytest.mark.parametrize(("accumulate", "call"), [(1, 5), (4, 11)])
@pytest.mark.gpu
def test_a_capture_that_raises_loses_nothing(accumulate, call):
    failing = type("Failing", (FailsInCapture,), {"failing_call": call})
    flags = {"accumulate_grad_batches": accumulate}
    auto = fit(failing, cuda_graph="auto", **flags)
    assert len(auto.warnings) == 1 and "capturing it raised RuntimeError('not while capturing')" in auto.warnings[0]
    assert_same(auto, fit(FailsInCapture, **flags))


@pytest.mark.gpu
def test_a_capture_that_cannot_be_undone_raises_under_auto_too():
    failing = type("Failing", (FailsInCapture,), {"failing_call": 5})
    with pytest.raises(CudaGraphError, match=r"not while capturing.*cuda_graph=False"):
        fit(failing, cuda_graph="auto", precision="16-mixed")


@pytest.mark.parametrize(
    ("flags", "because"),
    [
        ({"accelerator": "cpu"}, "runs on 'cpu'"),
        ({"strategy": "fsdp", "devices": 2}, "sharded model"),
        ({"strategy": "ddp_sharded", "devices": 2}, "sharded optimizer"),
        ({"strategy": "dp", "devices": 2}, "replicas"),
        ({"strategy": "ddp_find_unused_parameters_true", "devices": 2}, "which parameters were unused"),
        ({"detect_anomaly": True}, "detect_anomaly"),
        ({"compile": {"mode": "reduce-overhead"}}, "graphs of its own"),
    ],
    ids=str,
)
@pytest.mark.gpu(count=2)
def test_flags_that_rule_graphs_out_raise_at_once(flags, because):
    with pytest.raises(CudaGraphError, match=because):
        kit.trainer(**{"accelerator": "cuda", "devices": 1, **flags}, cuda_graph=True)


@pytest.mark.parametrize("value", ["true", "on", 2, None])
def test_other_values_of_the_flag_are_refused(value):
    with pytest.raises(MisconfigurationException, match="Use one of: True, 'auto', False"):
        kit.trainer(cuda_graph=value)


def test_auto_on_the_cpu_says_so_once_and_changes_nothing():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (trainer := kit.trainer(cuda_graph="auto", max_epochs=2)).fit(auto := kit.seeded())
        trainer.validate(auto, verbose=False)
    assert [("runs on 'cpu'" in str(each.message), each.filename) for each in caught] == [(True, __file__)]
    kit.trainer(max_epochs=2).fit(eager := kit.seeded())
    kit.assert_same_weights(auto, eager)


@pytest.mark.gpu
def test_manual_optimization_is_refused():
    class Manual(Net):
        automatic_optimization = False

        def configure_optimizers(self):
            return self.optimizer()

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    with pytest.raises(CudaGraphError, match="manual optimization"):
        fit(Manual, cuda_graph=True)
    auto = fit(Manual, cuda_graph="auto")
    assert len(auto.warnings) == 1
    assert_same(auto, fit(Manual))
