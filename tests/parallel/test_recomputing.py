"""`activation_checkpointing` changes memory, and nothing else."""

import copy
import random
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from strategy_kit import ROWS, Block, Net, ParallelNet, assert_same_weights, fit, make_trainer, plain_loop, ranks
from torch import nn

from fulmen.errors import MisconfigurationException
from fulmen.integrations.replacing import replacing
from fulmen.strategies import FSDPStrategy, ModelParallelStrategy, build_strategy

ACCELERATORS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(count=2))]
CALLS = []


def counted(model):
    for block in model.blocks:
        block.up.register_forward_hook(lambda *_: CALLS.append(1))
    CALLS.clear()
    return model


def check(model, strategy, devices, policy, passes=1, **flags):
    expected = plain_loop(Net())
    fit(counted(model), strategy, devices, activation_checkpointing=policy, **flags)
    assert len(CALLS) == 5 * 2 * 2 * passes, strategy  # steps, blocks, and once more for backward
    assert_same_weights(model.cpu(), expected, label=strategy)
    assert not any("forward" in vars(each) for each in model.modules())


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_in_one_process(accelerator):
    for policy in (True, {Block}, Block, lambda module: isinstance(module, Block)):
        check(Net(), "auto", 1, policy, accelerator=accelerator)
    check(Net(), "dp", 2, True, passes=2, accelerator=accelerator)


class Thawing(Net):
    def on_train_batch_start(self, batch, batch_idx):
        self.idle.requires_grad_(batch_idx == 2)  # DDP is built anew for that


@pytest.mark.parametrize("accelerator", ACCELERATORS)
@ranks(2)
def test_on_ranks(accelerator):
    for strategy in ("ddp", "ddp_sharded", "fsdp"):
        check(Net(), strategy, 2, True, accelerator=accelerator)
    check(ParallelNet(), ModelParallelStrategy(1, 2), 2, True, accelerator=accelerator)
    model = counted(Thawing())
    model.idle = nn.Linear(1, 1)
    fit(model, "ddp_find_unused_parameters_true", 2, activation_checkpointing=True, accelerator=accelerator)
    assert len(CALLS) == 20


def test_dropout_and_batch_statistics_are_as_without_it():
    def run(policy):
        model = Net()
        for block in model.blocks:
            block.norm = nn.Sequential(nn.BatchNorm1d(7), nn.Dropout())
        fit(model, "auto", 1, activation_checkpointing=policy)
        return model

    assert_same_weights(run(True), run(None).state_dict(), tolerance=0)


def test_a_placed_model_keeps_only_the_blocks_inputs():
    def saved_numbers(policy):
        placed, sizes = build_strategy("cpu", activation_checkpointing=policy).place(Net().blocks[0:2]), []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.numel()) or each, lambda it: it):
            placed.module[1](placed.module[0](torch.ones(100, 7, requires_grad=True)))
        return sum(sizes)

    assert saved_numbers(True) == 2 * 700 < saved_numbers(None) / 3


def test_a_copy_made_during_the_run_uses_its_own_weights():
    placed = build_strategy("cpu", activation_checkpointing=True).place(Net())
    twin = copy.deepcopy(placed.module)
    twin.loss(ROWS).backward()
    assert all(p.grad is not None for p in twin.parameters()) and all(
        p.grad is None for p in placed.module.parameters()
    )


def test_a_cache_of_keys_and_values_is_refused():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes))
    tokens = torch.arange(8).view(2, 4)
    expected = torch.autograd.grad(model(tokens, labels=tokens).loss, list(model.parameters()))
    build_strategy("cpu", activation_checkpointing=True).place(model)
    found = torch.autograd.grad(model(tokens, labels=tokens, use_cache=False).loss, list(model.parameters()))
    torch.testing.assert_close(found, expected)
    with pytest.raises(MisconfigurationException, match="use_cache=False"):
        model(tokens, labels=tokens).loss.backward()


def test_bad_policies():
    with pytest.raises(MisconfigurationException, match="activation_checkpointing='Block' is not valid"):
        make_trainer("auto", 1, activation_checkpointing="Block")
    with pytest.raises(MisconfigurationException, match="in one place"):
        make_trainer(FSDPStrategy(activation_checkpointing_policy={Block}), 2, activation_checkpointing=True)
    with pytest.raises(MisconfigurationException, match="matches no submodule"):
        fit(Net(), "auto", 1, activation_checkpointing={nn.LSTM})
    with pytest.raises(MisconfigurationException, match="repeated blocks"):
        build_strategy("cpu", activation_checkpointing=True).place(Block())


class Tunable(Block):
    def __init__(self):
        super().__init__()
        self.gain, self.gains, self.config, self.calls = 1.0, {"up": 1.0}, SimpleNamespace(gain=1.0), 0
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x, extra):
        self.calls += 1
        noise = random.random() + np.random.rand() + torch.rand((), generator=self.generator).item()
        gain = self.gain * self.gains["up"] * self.config.gain * extra["gain"] * (1 + self.training) * self.calls
        return super().forward(x * gain * noise)


class TwoPasses(Net):
    """`change` is a context that holds for the first of them."""

    def __init__(self, change):
        super().__init__()
        self.change, self.blocks = change, nn.ModuleList([Tunable(), Tunable()])
        self.extra = {"gain": 0.1}
        random.seed(0)
        np.random.seed(0)

    def hidden(self, rows):
        x = self.first(rows[:, :5])
        with self.change(self):
            changed = self.blocks[0](x, self.extra)
        return self.blocks[1](changed + self.blocks[0](x, extra=self.extra), self.extra)


@contextmanager
def hooked(model):
    with model.blocks[0].up.register_forward_hook(lambda *call: call[-1] * 2):
        yield


@contextmanager
def frozen(model):
    model.blocks[0].up.weight.requires_grad_(False)
    yield
    model.blocks[0].up.weight.requires_grad_(True)


CHANGES = {
    "attribute": lambda model: replacing(vars(model.blocks[0]), gain=2.0),
    "dict": lambda model: replacing(model.blocks[0].gains, up=2.0),
    "config": lambda model: replacing(vars(model.blocks[0].config), gain=2.0),
    "argument": lambda model: replacing(model.extra, gain=0.2),
    "mode": lambda model: replacing(vars(model.blocks[0]), training=False),
    "layer": lambda model: replacing(model.blocks[0]._modules, norm=nn.Identity()),
    "weight": lambda model: replacing(model.blocks[0].up._parameters, bias=torch.ones(12, device=model.device)),
    "hook": hooked,
    "frozen": frozen,
}


def check_two_passes(change, strategy, devices, accelerator):
    expected = plain_loop(TwoPasses(CHANGES[change]), rows=ROWS[:24])
    model = TwoPasses(CHANGES[change])
    fit(model, strategy, devices, ROWS[:24], activation_checkpointing=True, accelerator=accelerator)
    assert_same_weights(model, expected, label=f"{strategy} {change}")
    assert (model.blocks[0].calls, model.blocks[0].gain, model.blocks[0].training) == (4, 1, True)


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_a_block_runs_again_as_it_was_in_its_first_pass(accelerator):
    for change in CHANGES:
        check_two_passes(change, "auto", 1, accelerator)


@pytest.mark.parametrize("accelerator", ACCELERATORS)
@ranks(2)
def test_also_on_ranks(accelerator):
    for change in ("attribute", "hook"):
        for strategy in ("ddp", "fsdp"):
            check_two_passes(change, strategy, 2, accelerator)


def test_adapters_that_are_switched_between_passes():
    peft = pytest.importorskip("peft")

    def gradients(policy):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=["up"], init_lora_weights=False)
        model = peft.get_peft_model(nn.Sequential(Block(), Block()), config)
        model.add_adapter("other", config)
        build_strategy("cpu", activation_checkpointing=policy).place(model)
        x = torch.randn(4, 7)
        first = model(x)
        model.set_adapter("other")
        second = model(x)
        with model.disable_adapter():
            loss = (first * second * model(first)).sum()
        model.base_model.set_adapter(["default", "other"])
        loss.backward()
        return {name: weight.grad for name, weight in model.named_parameters() if "lora" in name}

    torch.testing.assert_close(gradients(True), gradients(None), rtol=0, atol=0)


class Starting(nn.Module):
    """It finishes its layers in its first call."""

    def __init__(self, start):
        super().__init__()
        self.start, self.has_started = start, False
        self.layers = nn.Sequential(
            nn.LazyLinear(7), nn.LazyBatchNorm1d(), nn.utils.parametrizations.weight_norm(nn.Linear(7, 7))
        )
        self.gain, self.recurrent = nn.Parameter(torch.ones(7)), nn.GRU(7, 7)

    def forward(self, x):
        if not self.has_started:
            self.gain.data.copy_(self.start(self.gain.data, x.detach()))
            self.has_started = True
        return self.recurrent(self.layers(x * self.gain))[0]


def test_what_a_block_does_in_its_first_call_is_done_once():
    def gradients(start, policy):
        torch.manual_seed(0)
        model = nn.Sequential(Starting(start))
        build_strategy("cpu", activation_checkpointing=policy).place(model)
        for _ in range(2):
            model(torch.randn(5, 7)).square().sum().backward()
        return model.state_dict(), [weight.grad for weight in model.parameters()]

    def from_data(gain, x):
        return 1 / x.std(0)

    torch.testing.assert_close(gradients(from_data, {Starting}), gradients(from_data, None), rtol=0, atol=0)
    with pytest.raises(MisconfigurationException, match=r"Starting changes its weights in its first call.*no_grad"):
        gradients(lambda gain, x: gain / 2, {Starting})


def test_a_weight_that_is_changed_before_backward_is_refused():
    model = build_strategy("cpu", activation_checkpointing=True).place(Net()).module
    loss = model.loss(ROWS)
    with torch.no_grad():
        model.blocks[1].up.weight.mul_(2)
    with pytest.raises(MisconfigurationException, match=r"weight of Block was changed in place.*after backward"):
        loss.backward()
