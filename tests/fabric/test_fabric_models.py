"""What a set-up model and optimizer do, also in loops that take their steps in an odd order."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from breadth import breadth
from fabric_kit import (
    ON_RANKS,
    Model,
    assert_close,
    both_accelerators,
    by_torch_alone,
    fabric_for,
    loss_of,
    own_rows,
    sgd,
)
from strategy_kit import GLOBAL_BATCH, ROWS, Net, plain_loop, ranks, whole
from torch import nn

from fulmen.errors import MisconfigurationException

BATCHES = ROWS.split(GLOBAL_BATCH)


class Plain:
    """A Fabric that does nothing, as the reference for a loop."""

    def setup(self, *objects):
        return objects if len(objects) > 1 else objects[0]

    def backward(self, loss, **kwargs):
        loss.backward(**kwargs)


def adversaries(fabric, rows_of):
    """Two trained models and a frozen one. The critic has two passes before its first backward, and then is frozen."""
    maker, critic, teacher = Model(1), Model(2), Model(3).requires_grad_(False)
    maker, maker_optimizer = fabric.setup(maker, sgd(maker))
    critic, critic_optimizer = fabric.setup(critic, sgd(critic))
    teacher = fabric.setup(teacher)
    for x in (rows_of(batch)[:, :5] for batch in BATCHES):
        made = x + maker(x)
        real, fake = critic(x), critic(made.detach())
        fabric.backward(F.softplus(-real).mean())
        fabric.backward(F.softplus(fake).mean())
        critic_optimizer.step()
        critic_optimizer.zero_grad()
        critic.requires_grad_(False)
        fabric.backward((F.softplus(-critic(made)) + (teacher(made) - teacher(x)) ** 2).mean())
        critic.requires_grad_(True)
        maker_optimizer.step()
        maker_optimizer.zero_grad()
    return maker, critic


class Odd(Model):
    """It has parameters that no wrapper of torch averages, and one that is never used."""

    def __init__(self):
        super().__init__()
        self.scale, self.table = nn.Parameter(torch.tensor(1.5)), nn.Embedding(4, 1, sparse=True)

    def forward(self, x):
        return super().forward(x) * self.scale + self.table((x[:, 0] > 0).long())


def with_plain_backward(fabric, rows_of):
    model = Odd()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.05))
    for batch in BATCHES:
        loss_of(model, rows_of(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [model]


def past_forward(fabric, rows_of, backward=None):
    model = Model()
    for part in (model.blocks, model.head, model.first.bias):
        part.requires_grad_(False)
    model, optimizer = fabric.setup(model, sgd(model))
    for batch in BATCHES:
        (backward or fabric.backward)(model.project(rows_of(batch)[:, :5]).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    return [model]


def past_both(fabric, rows_of):
    return past_forward(fabric, rows_of, torch.Tensor.backward)


def unfrozen_later(fabric, rows_of):
    model = fabric.setup(Model().requires_grad_(False))
    model(rows_of(BATCHES[0])[:, :5])
    optimizer = sgd(model.requires_grad_(True))
    optimizer = optimizer if isinstance(fabric, Plain) else fabric.setup_optimizers(optimizer)
    for batch in BATCHES:
        fabric.backward(loss_of(model, rows_of(batch)))
        optimizer.step()
        optimizer.zero_grad()
    return [model]


@pytest.mark.long(but_for=["cuda"])
@both_accelerators
@ranks(2)
def test_odd_loops_equal_torch_alone(accelerator):
    every = 1 if accelerator == "cpu" else breadth(3, 1)
    for place, loop in enumerate((adversaries, with_plain_backward, past_forward, past_both, unfrozen_later)):
        expected = loop(Plain(), lambda batch: batch)
        for name in ON_RANKS[place % every :: every]:
            if (name, loop) == ("own", with_plain_backward):  # its one bucket takes no sparse gradient
                continue
            fabric = fabric_for(name, 2, accelerator)
            for model, reference in zip(
                loop(fabric, lambda batch, f=fabric: own_rows(f, batch)), expected, strict=True
            ):
                assert_close(model, reference, label=f"{loop.__name__} under {name}")


@ranks(2)
def test_an_optimizer_made_before_sharding_trains_the_shards():
    for name in ("fsdp", "model_parallel"):
        fabric, model = fabric_for(name), Model()
        optimizer = sgd(model)
        model = fabric.setup_module(model)
        optimizer = fabric.setup_optimizers(optimizer)
        for batch in BATCHES:
            fabric.backward(loss_of(model, own_rows(fabric, batch)))
            optimizer.step()
            optimizer.zero_grad()
        assert_close(model, by_torch_alone()[0], label=name)

    fabric = fabric_for("fsdp")
    with fabric.init_module(empty_init=True):
        model = Model()
    assert model.first.weight.is_meta
    model, optimizer = fabric.setup(model, sgd(model))
    assert optimizer.param_groups[0]["params"][0] is model.first.weight and not model.first.weight.is_meta


@pytest.mark.long
@ranks(2)
def test_a_compiled_model_and_a_lightning_module():
    for name in ("ddp", "fsdp"):
        fabric, graphs = fabric_for(name), []
        model = torch.compile(Model(), backend=lambda graph, inputs, graphs=graphs: graphs.append(graph) or graph)
        model, optimizer = fabric.setup(model, sgd(model))
        module = Net()
        module, own = fabric.setup(module, module.configure_optimizers())
        assert module.fabric is fabric and module.optimizers() is own and module.global_rank == fabric.global_rank
        for index, batch in enumerate(BATCHES):
            fabric.backward(loss_of(model, own_rows(fabric, batch)))
            module.manual_backward(module.training_step(own_rows(fabric, batch), index))
            for each in (optimizer, own):
                each.step()
                each.zero_grad()
        assert graphs
        assert_close(model, by_torch_alone()[0], label=name)
        torch.testing.assert_close(whole(module.state_dict()), dict(plain_loop(Net())))


@pytest.mark.long(but_for=["cpu"])
@both_accelerators
@ranks(2)
def test_generate_works_under_every_strategy(accelerator):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    original = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes)).eval()
    prompt, how = torch.tensor([[3, 4, 5]]), {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    expected = original.generate(prompt, **how)
    for name in ("ddp", "ddp_sharded", "fsdp"):
        fabric = fabric_for(name, 2, accelerator)
        model = fabric.setup(copy.deepcopy(original))
        if name == "fsdp" or fabric.global_rank == 0:
            assert torch.equal(model.generate(fabric.to_device(prompt), **how).cpu(), expected)
        fabric.backward(model(input_ids=fabric.to_device(prompt), labels=fabric.to_device(prompt)).loss)


def test_a_set_up_model_stands_for_the_original():
    original = Model()
    fabric = fabric_for("auto", 1, precision="bf16-mixed")
    model = fabric.setup(original)
    model.dropout, model.extra = 0.5, nn.Linear(1, 1)
    assert model.module is original and original.dropout == 0.5 and "extra.weight" in original.state_dict()
    assert model.eval() is model and not original.training and not model.training
    assert model.state_dict().keys() == original.state_dict().keys() and "project" in dir(model)
    assert model(ROWS[:, :5], shift=1.0).dtype == torch.float32
    exact = model.project(ROWS[:, :5])
    model.mark_forward_method(model.project)
    assert torch.equal(
        model.project(ROWS[:, :5]), (ROWS[:, :5].bfloat16() @ original.first.weight.T.bfloat16()).float()
    )
    assert torch.equal(exact, original.project(ROWS[:, :5]))

    twin = copy.deepcopy(model)
    assert twin.module is not original and torch.equal(twin(ROWS[:, :5]), model(ROWS[:, :5]))
    torch.save(model, file := io.BytesIO())
    assert type(torch.load(io.BytesIO(file.getvalue()), weights_only=False)) is Model

    watched = weakref.ref(original)
    del model, original, exact
    gc.collect()
    assert watched() is None


def test_a_set_up_optimizer_stands_for_the_original():
    fabric, model = fabric_for("auto", 1), Model()
    model, optimizer = fabric.setup(model, original := torch.optim.Adam(model.parameters(), 0.1))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    fabric.backward(loss_of(model, ROWS))
    optimizer.step()
    scheduler.step()
    assert isinstance(optimizer, torch.optim.Adam) and original.param_groups[0]["lr"] == 0.05
    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0]["lr"] = 7.0
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups is original.param_groups and original.param_groups[0]["lr"] == 7.0
    assert type(copy.deepcopy(optimizer)) is torch.optim.Adam

    model, search = fabric.setup(model := Model(), torch.optim.LBFGS(model.parameters(), max_iter=5))

    def closure():
        search.zero_grad()
        fabric.backward(loss := loss_of(model, ROWS))
        return loss

    assert search.step(closure) > loss_of(model, ROWS)


def test_a_scaler_serves_several_optimizers_a_fused_one_and_an_overflow():
    fabric, model = fabric_for("auto", 1, precision="16-mixed"), Model()
    fabric.strategy.precision.scaler._init_scale = 256.0
    fabric.strategy.precision.scaler.set_growth_interval(1)
    parts = (model.first.parameters(), [*model.blocks.parameters(), *model.head.parameters()])
    model, *optimizers = fabric.setup(
        model, *(torch.optim.SGD(each, 0.05, momentum=0.9, weight_decay=0.01, fused=True) for each in parts)
    )
    for batch, factor in [*((each, 1) for each in BATCHES), (ROWS, 1e30)]:
        fabric.backward(loss_of(model, batch) * factor)
        for optimizer in optimizers:
            fabric.clip_gradients(model, optimizer, max_norm=1e3)
            optimizer.step()
            optimizer.zero_grad()
    assert_close(model, by_torch_alone("16-mixed")[0], 2e-3)

    loss_of(model, ROWS).backward()
    fabric.strategy.precision.state_dict()
    with pytest.raises(MisconfigurationException, match=r"fabric\.backward"):
        optimizers[0].step()


def test_misuse_is_named():
    fabric, model = fabric_for("auto", 1), Model()
    wrapped, optimizer = fabric.setup(model, sgd(model))
    fabric.backward(loss_of(wrapped, ROWS) * torch.nan)
    for error, words, action in [
        (RuntimeError, r"Call fabric\.setup .* fabric\.launch", lambda: fabric_for("ddp").setup(Model())),
        (RuntimeError, "inside the function", lambda: fabric_for("ddp_spawn").barrier()),
        (ValueError, "launch.train", lambda: fabric_for("ddp_spawn").launch()),
        (TypeError, "first argument", lambda: fabric.launch(lambda: None)),
        (ValueError, "only once", lambda: fabric.setup(wrapped)),
        (ValueError, "only once", lambda: fabric.setup_optimizers(optimizer)),
        (TypeError, "call of its own", lambda: fabric.setup(Model(), Model())),
        (TypeError, "setup returned", lambda: fabric.no_backward_sync(model)),
        (ValueError, "either clip_val or max_norm", lambda: fabric.clip_gradients(wrapped, optimizer)),
        (RuntimeError, "non-finite", lambda: fabric.clip_gradients(wrapped, optimizer, max_norm=1)),
        (AttributeError, "no method", lambda: wrapped.mark_forward_method("absent")),
        (ValueError, "meta device", lambda: fabric.setup_optimizers(sgd(Model().to("meta")))),
    ]:
        with pytest.raises(error, match=words):
            action()
