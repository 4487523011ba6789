"""Hooks and optimizers that read norms get those of one process, or are refused before the first update."""

import copy

import pytest
import torch
import torch.distributed as dist
from split_kit import on, strategy_for
from strategy_kit import ROWS, Net, assert_same_weights, fit, on_ranks, ranks
from torch import nn

import fulmen as L
from fulmen.distributed import rendezvous
from fulmen.errors import MisconfigurationException, RankError
from fulmen.parallel.coupling import couples_parameters
from fulmen.strategies import build_strategy, is_on_this_rank

PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
FEW_ROWS = ROWS[:24]


def named(name):
    return strategy_for(name, tensor_parallel_plan=PLAN) if name == "t" else strategy_for(name)


def gradients_of(module):
    return [parameter.grad for parameter in module.parameters() if parameter.grad is not None]


def clip_by_items(module):
    total = sum(gradient.norm().item() ** 2 for gradient in gradients_of(module)) ** 0.5
    for gradient in gradients_of(module):
        gradient.mul_(0.1 / total)


def clip_by_largest(module):
    largest = max(float(each.abs().max()) + float(each.abs().mean()) for each in gradients_of(module) if len(each) > 1)
    for gradient in gradients_of(module):
        gradient.div_(largest)


def damp_if_any_is_large(module):
    if any([bool((gradient > 0.3).any()) for gradient in gradients_of(module)]):  # noqa: C419
        for gradient in gradients_of(module):
            gradient.mul_(0.5)


def clip_on_the_device(module):
    total = sum(gradient.square().sum() for gradient in gradients_of(module)).sqrt()
    for gradient in gradients_of(module):
        gradient.div_(total)


def normalise_each(module):
    for parameter in module.parameters():
        if parameter.grad is not None:
            parameter.grad = parameter.grad / (parameter.grad.norm() + 1)
            parameter.grad.data.clamp_(-0.1, 0.1)


def halve_all(module):
    torch._foreach_mul_(gradients_of(module), 0.5)


def log_each(module):
    module.log_dict({str(index): gradient.norm() for index, gradient in enumerate(gradients_of(module))})


def read_own(module):
    for parameter in filter(is_on_this_rank, module.parameters()):
        parameter.grad.div_(parameter.grad.norm().item() + 1)


class Plain(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and closure()
        for group in self.param_groups:
            moved = [parameter for parameter in group["params"] if parameter.grad is not None]
            for parameter, rate in zip(moved, self.rates(moved), strict=True):
                parameter.add_(parameter.grad, alpha=-group["lr"] * rate)
        return loss

    def rates(self, moved):
        return [1] * len(moved)


class Layerwise(Plain):
    def rates(self, moved):
        return [(0.1 + parameter.norm().item()) / (1 + parameter.grad.norm().item()) for parameter in moved]


class Global(Plain):
    def rates(self, moved):
        return [1 / max(1, sum(self.squares(moved)) ** 0.5)] * len(moved)

    def squares(self, moved):
        return [parameter.grad.norm().item() ** 2 for parameter in moved]


class GlobalOverRanks(Global):
    def squares(self, moved):
        total = torch.tensor(sum(super().squares(moved)), device=moved[0].device)
        dist.all_reduce(total)
        return [total.item()]


class Reading(Net):
    def __init__(self, hook=None, kind=Plain):
        super().__init__()
        self.hook, self.kind = hook, kind

    def on_before_optimizer_step(self, optimizer):
        if self.hook:
            self.hook(self)

    def configure_optimizers(self):
        return self.kind(self.parameters())


class HookingIn(Reading):
    """It reads all weights after each step, and all gradients before it."""

    def configure_optimizers(self):
        self.optimizer = torch.optim.SGD(self.parameters(), 0.05)
        self.optimizer.register_step_post_hook(self.shrink)
        return self.optimizer

    def on_before_optimizer_step(self, optimizer):
        if not self.hook:
            self.hook = self.optimizer.register_step_pre_hook(lambda *_: clip_by_items(self))

    @torch.no_grad()
    def shrink(self, *_):
        total = sum(each.norm().item() for each in self.parameters())
        for each in self.parameters():
            each.mul_(20 / total)


def by_torch_alone(model):
    model = copy.deepcopy(model)
    optimizer = model.configure_optimizers()
    for rows in FEW_ROWS.split(12):
        optimizer.zero_grad()
        model.loss(rows).backward()
        model.on_before_optimizer_step(optimizer)
        optimizer.step()
    return model.state_dict()


def check_equal(model, name, accelerator, reference=None):
    expected = by_torch_alone(reference or model)
    fit(model, named(name), 2, FEW_ROWS, accelerator=accelerator)
    assert_same_weights(model, expected, label=f"{name} {model.hook} {model.kind}")


@pytest.mark.long(but_for=["cpu"])
@on(2)
@ranks(2)
def test_numbers_from_shards_are_those_of_the_full_tensors(accelerator):
    for name in ("fsdp", "t"):
        for hook in (clip_by_items, clip_by_largest, damp_if_any_is_large):
            check_equal(Reading(hook), name, accelerator)
        for kind in (Layerwise, Global):
            check_equal(Reading(kind=kind), name, accelerator)
    check_equal(Reading(clip_by_items), "fsdp_cpu_offload", accelerator)
    logging = Reading(lambda module: module.log("norm", module.first.weight.grad.norm()))
    logged = fit(logging, "fsdp", 2, ROWS[:12], accelerator=accelerator).callback_metrics["norm"]
    (plain := Net()).loss(ROWS[:12]).backward()
    assert logged.item() == pytest.approx(plain.first.weight.grad.norm().item())
    with pytest.raises(MisconfigurationException, match=r"item\(\), or call full_tensor"):
        fit(Reading(lambda module: module.head.weight.grad.tolist()), "fsdp", 2, accelerator=accelerator)


@pytest.mark.long(but_for=["cpu"])
@on(2)
@ranks(2)
def test_where_a_rank_has_only_some_gradients(accelerator):
    for hook in (normalise_each, halve_all, read_own):
        check_equal(Reading(hook), "p", accelerator)
    for hook in (clip_by_items, damp_if_any_is_large, clip_on_the_device, log_each):
        with pytest.raises(MisconfigurationException, match=r"gradient of blocks.*another stage.*grad_norm"):
            fit(Reading(hook), named("p"), 2, accelerator=accelerator)
    check_equal(Reading(clip_by_items), "ddp_sharded", accelerator)
    check_equal(HookingIn(), "ddp_sharded", accelerator)
    check_equal(Reading(kind=GlobalOverRanks), "ddp_sharded", accelerator, Reading(kind=Global))
    for name in ("ddp_sharded", "p"):
        check_equal(Reading(kind=Layerwise), name, accelerator)
        with pytest.raises(MisconfigurationException, match=r"Global takes statistics over all parameters.*'ddp'"):
            fit(Reading(kind=Global), named(name), 2, accelerator=accelerator)


def _read_in_a_loop_of_ones_own():
    model = Reading(clip_by_items)
    expected = by_torch_alone(model)
    fabric = L.Fabric(accelerator="cpu", strategy="fsdp", devices=2)
    fabric.launch()
    placed = fabric.setup_module(model)
    optimizer = fabric.setup_optimizers(Plain(placed.parameters()))
    for rows in FEW_ROWS.split(12):
        own = rows[fabric.global_rank :: 2]
        optimizer.zero_grad()
        fabric.backward(nn.functional.mse_loss(placed(own), own[:, 5:]))
        clip_by_items(placed)
        optimizer.step()
    assert_same_weights(model, expected)
    rendezvous.PATIENCE_SECONDS = 0.2
    if fabric.is_global_zero:
        clip_by_items(placed)  # the same lines as before, but called from another


def test_a_rank_that_reads_alone_is_refused():
    with pytest.raises(RankError, match=r"Line \d+, in <genexpr>, reads a number.*on all ranks"):
        on_ranks(2, _read_in_a_loop_of_ones_own)


class Noisy(Plain):
    def rates(self, moved):
        return torch.rand(len(moved)).tolist()


class Wrapping(torch.optim.Optimizer):
    """It clips over all groups, and has state from the start."""

    def __init__(self, parameters, limit):
        super().__init__([{"params": [each]} for each in parameters], {"lr": 0.0})
        self.limit, self.inner = limit, torch.optim.Adam(self.param_groups)
        for (parameter,) in (group["params"] for group in self.param_groups):
            self.state[parameter]["start"] = parameter.detach().clone()

    def step(self):
        parameters = [group["params"][0] for group in self.param_groups]
        for parameter in parameters:
            parameter.grad += parameter.detach() - self.state[parameter]["start"]
        if self.limit:
            nn.utils.clip_grad_norm_(parameters, self.limit)
        self.inner.step()


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_looking_for_coupling_leaves_no_trace(accelerator):
    from schedulefree import AdamWScheduleFree

    strategy = build_strategy(accelerator, devices=1)
    model = strategy.place(Net()).module
    for make, is_coupled in [
        (Global, True),
        (lambda parameters: Wrapping(parameters, 1.0), True),
        (lambda parameters: Wrapping(parameters, None), False),
        *((kind, False) for kind in (Layerwise, Noisy, AdamWScheduleFree)),
    ]:
        optimizer = make(model.parameters())
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step)
        before = copy.deepcopy((model.state_dict(), optimizer.state_dict(), torch.get_rng_state()))
        assert couples_parameters(optimizer, strategy.models) == is_coupled, optimizer
        torch.testing.assert_close(before[0], model.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(before[1]["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
        assert before[1]["param_groups"] == optimizer.state_dict()["param_groups"]
        assert torch.equal(before[2], torch.get_rng_state())
