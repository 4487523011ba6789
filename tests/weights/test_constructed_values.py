"""Under `empty_init`, a module gets the values that its constructor meant."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import save_file
from strategy_kit import on_ranks, whole
from torch import nn

import fulmen as L
from fulmen.errors import MisconfigurationException
from fulmen.strategies import build_strategy
from fulmen.weights.built_buffers import on_meta_device
from fulmen.weights.meta_init import Materialiser, children_first

SEVENS = {"weight": torch.full((4, 4), 7.0), "bias": torch.full((4,), 7.0)}


class Constructed(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.scaled, self.cut, self.turned = (nn.Linear(64, 64) for _ in range(4))
        nn.init.normal_(self.small.weight, std=0.002)
        self.scaled.weight.data.mul_(0.01)
        with torch.no_grad():
            self.scaled.bias[:2] = 5
        nn.init.trunc_normal_(self.cut.weight, std=1.0, a=-0.5, b=0.5)
        nn.init.orthogonal_(self.turned.weight)
        self.loaded, self.student, self.teacher = (nn.Linear(4, 4) for _ in range(3))
        self.loaded.load_state_dict(SEVENS)
        self.teacher.load_state_dict(self.student.state_dict())
        self.twin = copy.deepcopy(self.student)
        self.gate, self.noise = nn.Parameter(torch.zeros(4)), nn.Parameter(3 * torch.randn(64, 64) ** 2)
        self.assigned = nn.Linear(2, 2)
        self.assigned.weight.data = torch.eye(2)
        self.zeroed, self.given = nn.Linear(2, 2), nn.Embedding(4, 4)
        self.zeroed.weight = nn.Parameter(torch.zeros(2, 2))
        self.zeroed.bias.data = torch.ones(2)
        self.given.weight.data = SEVENS["weight"]
        self.register_buffer("order", torch.randperm(8))
        self.register_buffer("inverse", self.order.argsort())
        self.register_buffer("start", self.student.bias.detach().clone())


def check_values(state):
    assert state["small.weight"].std().item() == pytest.approx(0.002, rel=0.1)
    assert state["scaled.weight"].abs().max().item() == pytest.approx(0.01 / 8, rel=0.1)
    assert state["scaled.bias"][:2].tolist() == [5, 5] and 0 < state["scaled.bias"][2:].abs().max() <= 1 / 8
    assert 0.45 < state["cut.weight"].abs().max() <= 0.5
    torch.testing.assert_close(state["turned.weight"] @ state["turned.weight"].T, torch.eye(64), atol=1e-4, rtol=0)
    assert (state["loaded.weight"] == 7).all() and (state["loaded.bias"] == 7).all()
    assert torch.equal(state["teacher.weight"], state["student.weight"]) and state["student.weight"].std() > 0
    assert torch.equal(state["twin.weight"], state["student.weight"])
    assert torch.equal(state["start"], state["student.bias"])
    assert not state["gate"].any() and state["noise"].mean().item() == pytest.approx(3, rel=0.15)
    assert torch.equal(state["assigned.weight"], torch.eye(2))
    assert not state["zeroed.weight"].any() and state["zeroed.bias"].tolist() == [1, 1]
    assert (state["given.weight"] == 7).all()
    assert state["order"][state["inverse"]].tolist() == list(range(8)) != state["order"].tolist()


def filled(module):
    materialise = Materialiser(torch.device("cpu"))
    for path, each in children_first(module):
        materialise(path, each)
    return module.state_dict()


def test_what_the_constructor_did_lasts_also_in_a_copy_for_a_spawned_rank():
    torch.manual_seed(0)
    with on_meta_device():
        module = Constructed()
    assert all(parameter.is_meta for parameter in module.parameters())
    check_values(filled(pickle.loads(pickle.dumps(module))))
    torch.testing.assert_close(filled(copy.deepcopy(module)), filled(module), rtol=0, atol=0)


def check_placed(accelerator):
    for name in ("fsdp", "ddp"):
        (strategy := build_strategy(accelerator, name, 2)).setup_environment()
        torch.manual_seed(strategy.global_rank)
        with strategy.tensor_init_context(empty_init=True):
            module = Constructed()
        strategy.place(module)
        check_values({name: value.cpu() for name, value in whole(module.state_dict()).items()})
        strategy.teardown()


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(count=2))])
def test_what_the_constructor_did_lasts_on_ranks(accelerator):
    on_ranks(2, check_placed, accelerator)


def test_reset_parameters_fills_what_the_constructor_only_made():
    class Deferred(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.bias = nn.Parameter(torch.empty(2)), nn.Parameter(torch.zeros(2))
            self.gain, self.shift = nn.Parameter(torch.ones(2)), nn.Parameter(torch.arange(2.0))

        def reset_parameters(self):
            for parameter in (self.weight, self.bias):
                nn.init.constant_(parameter, 3)

    with on_meta_device():
        module = Deferred()
    assert [value.tolist() for value in filled(module).values()] == [[3, 3], [3, 3], [1, 1], [0, 1]]


def test_a_copy_of_weights_that_are_read_later_is_refused():
    save_file(SEVENS, "sevens.safetensors")
    with on_meta_device():
        student, teacher = nn.Linear(4, 4), nn.Linear(4, 4)
        L.load_weights(student, "sevens.safetensors")
        teacher.load_state_dict(student.state_dict())
    with pytest.raises(MisconfigurationException, match=r"weight is copied from weight.*Call load_weights for it too"):
        filled(teacher)


@pytest.mark.long
def test_a_hugging_face_model_gets_its_own_initialisation_and_then_the_users():
    from transformers import GPT2Config, GPT2LMHeadModel

    def build():
        model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=64, n_layer=2, n_head=2, initializer_range=0.003))
        model.transformer.wpe.weight.data.mul_(10)
        return model

    with on_meta_device():
        model = build()
    state, expected = filled(model), build().state_dict()
    assert model.lm_head.weight is model.transformer.wte.weight
    for name, values in expected.items():
        assert state[name].square().mean().item() == pytest.approx(values.square().mean().item(), rel=0.2), name
