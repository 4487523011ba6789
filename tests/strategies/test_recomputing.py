"""`activation_checkpointing` changes memory, and nothing else."""

import copy

import pytest
import torch
from strategy_kit import ROWS, Block, Net, ParallelNet, assert_same_weights, fit, make_trainer, plain_loop, ranks
from torch import nn

from fulmen.errors import MisconfigurationException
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
