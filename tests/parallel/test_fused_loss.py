"""Whatever is done with the logits under `fused_loss` gives what plain torch gives."""

import copy
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from breadth import breadth
from language_kit import Products, check_flags, in_small, padded_batches
from split_kit import VOCABULARY, Tuned, fit, on, trainer_for
from torch import nn
from torch.utils.checkpoint import checkpoint

import fulmen as L
from fulmen.errors import MisconfigurationException

WORDS, ROWS, LENGTH = 23, 4, 9
FUSED = {"fused_loss": True}


class Bigrams(nn.Module):
    def __init__(self, bias=True, tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(WORDS, 6)
        self.mix = nn.Linear(6, 6)
        self.head = nn.Linear(6, WORDS, bias=bias)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.mix(self.embedding(ids)).tanh())


def tokens(seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(WORDS, (ROWS, LENGTH), generator=generator)
    return ids, ids.roll(1, 0).masked_fill(torch.rand(ROWS, LENGTH, generator=generator) < 0.4, -100)


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)


def picked(logits, labels):
    return logits.gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context, gradient):
        return -gradient


class OwnKernel(torch.autograd.Function):
    @staticmethod
    def forward(context, logits):
        context.save_for_backward(logits)
        return logits.square().mean()

    @staticmethod
    def backward(context, gradient):
        (logits,) = context.saved_tensors
        return gradient * 2 * logits / logits.numel()


def changed_through_a_view(logits, labels):
    shifted = logits[:, :-1]
    doubled = logits * 2
    logits[:, 0] /= 3
    logits[..., 5] = -4.0
    return entropy(shifted, labels[:, 1:]) + entropy(doubled, labels)


def hooked_afterwards(logits, labels):
    loss = entropy(logits, labels)
    logits.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return loss


def with_gradient_penalty(logits, labels):
    loss = entropy((logits / 3).tanh(), labels)
    (gradient,) = torch.autograd.grad(loss, logits, create_graph=True)
    return loss + 100 * gradient.square().sum()


def twice_backward(logits, labels):
    loss = entropy(logits, labels)
    loss.backward(retain_graph=True)
    return loss * 3


def with_a_dimension_added_in_place(logits, labels):
    logits.unsqueeze_(0)
    return entropy(logits[0], labels)


LAZY = {
    "mean": entropy,
    "shifted": lambda x, y: F.cross_entropy(x[:, :-1].contiguous().view(-1, WORDS), y[:, 1:].reshape(-1)),
    "transposed": lambda x, y: nn.CrossEntropyLoss()(x[:, :-1].transpose(1, 2), y[:, 1:]),
    "time first": lambda x, y: entropy(x.transpose(0, 1)[2:], y.T[2:]),
    "summed": lambda x, y: entropy(x.double(), y, reduction="sum") / 7,
    "smoothed": lambda x, y: entropy(x, y, label_smoothing=0.2),
    "other ignored": lambda x, y: entropy(x, y.clamp(min=0), ignore_index=0),
    "capped": lambda x, y: entropy(torch.tanh(x / 0.7) * 0.7, y, label_smoothing=0.1),
    "scaled and biased": lambda x, y: entropy(3 * x + torch.arange(WORDS, device=x.device).sin()[None], y),
    "by token": lambda x, y: (entropy(x, y, reduction="none").view(ROWS, -1).sum(1) ** 2).mean(),
    "masked": lambda x, y: F.cross_entropy(x[y >= 0], y[y >= 0]),
    "last position": lambda x, y: F.cross_entropy(x[:, -1], y[:, -1].clamp(min=0)),
    "nll": lambda x, y: F.nll_loss(x.log_softmax(-1).flatten(0, 1), y.flatten()),
    "preference": lambda x, y: (
        -F.logsigmoid(torch.sub(*(picked(F.log_softmax(x, dim=-1), y) * (y >= 0)).sum(1).chunk(2))).mean()
    ),
    "row by row": lambda x, y: (picked(x, y) - torch.stack([torch.logsumexp(row, dim=-1) for row in x])).exp().mean(),
    "z-loss": lambda x, y: entropy(x, y) + x.logsumexp(-1, keepdim=True).square().mean(),
    "in halves": lambda x, y: sum(map(entropy, x.chunk(2), y.chunk(2))),
    "with accuracy": lambda x, y: entropy(x, y) * (1 + (x.detach().argmax(-1) == y).float().mean()),
    "twice backward": twice_backward,
    "no label": lambda x, y: entropy(x, torch.full_like(y, -100)),
    "dimension added": with_a_dimension_added_in_place,
}
COMPUTED = {
    "entropy bonus": lambda x, y: entropy(x, y) + (x.softmax(-1) * x.log_softmax(-1)).sum(-1).mean(),
    "class weights": lambda x, y: entropy(x, y, weight=torch.arange(WORDS, device=x.device) + 1.0),
    "soft labels": lambda x, y: F.cross_entropy(x.flatten(0, 1), x.detach().flip(0).flatten(0, 1).softmax(-1)),
    "some words": lambda x, y: entropy(x[..., :20], y.clamp(max=19)),
    "capped, then squared": lambda x, y: (x[y >= 0] / 2).tanh().square().mean(),
    "over positions": lambda x, y: x.logsumexp(1).mean(),
    "own kernel": lambda x, y: OwnKernel.apply(x * 2),
    "reversed": lambda x, y: entropy(Reversed.apply(x), y),
    "in place": changed_through_a_view,
    "hooked": hooked_afterwards,
    "penalty": with_gradient_penalty,
    "checkpointed": lambda x, y: checkpoint(entropy, x, y, use_reentrant=False),
    "reentrant": lambda x, y: checkpoint(entropy, x, y, use_reentrant=True),
}


def compare(loss_of, accelerator="cpu", precision=None, tolerance=1e-5, **options):
    """Returns the most rows of logits that were computed at once."""
    results = []
    for flags in ({}, FUSED):
        fabric = L.Fabric(accelerator=accelerator, devices=1, precision=precision, **flags)
        model = fabric.setup(Bigrams(**options))
        ids, labels = fabric.to_device(tokens())
        with in_small(), Products() as products:
            loss = loss_of(model(ids), labels)
            loss.backward()
        results.append([loss, *(each.grad for each in model.parameters())])
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance, equal_nan=True)
    return max((rows for rows, columns in products.shapes if columns == WORDS), default=0)


@on(1)
def test_the_usual_losses_need_only_a_chunk_of_logits(accelerator):
    for name, loss_of in LAZY.items():
        assert compare(loss_of, accelerator) <= 8, name
    assert compare(entropy, accelerator, bias=False, tied=True) <= 8


@on(1)
def test_any_other_use_is_right(accelerator):
    for loss_of in COMPUTED.values():
        compare(loss_of, accelerator)


@on(1)
def test_each_precision_gives_the_same_dtype_and_nearly_the_same_values(accelerator):
    halves = ["bf16-mixed", "bf16-true"] + ["16-mixed"] * (accelerator == "cuda")
    for name in ("capped", "preference", "z-loss"):
        assert compare(LAZY[name], accelerator, "64-true", tolerance=1e-6) <= 8  # Fabric hands out float32
        for precision in halves:
            assert compare(LAZY[name], accelerator, precision, tolerance=0.04) <= 8


def test_random_chains_of_operations():
    operations = [
        lambda x, y: (x[1:], y[1:]),
        lambda x, y: (x[..., ::2, :], y[..., ::2]),
        lambda x, y: (x.transpose(0, -2), y.transpose(0, -1)),
        lambda x, y: (x.reshape(-1, WORDS), y.reshape(-1)),
        lambda x, y: (x.unsqueeze(1), y.unsqueeze(1)),
        lambda x, y: (x.expand(2, *x.shape), y.expand(2, *y.shape)),
        lambda x, y: (x.clone().mul_(2), y),
        lambda x, y: (x.double(), y),
        lambda x, y: (x / 0.5, y),
        lambda x, y: (x.tanh(), y),
        lambda x, y: (x.log_softmax(-1), y),
        lambda x, y: (x[y != 3], y[y != 3]),
        lambda x, y: (torch.cat([x, x]), torch.cat([y, y])),
    ]
    ends = [entropy, LAZY["smoothed"], LAZY["z-loss"], lambda x, y: picked(x, y).sin().sum()]
    for seed in range(breadth(40, 400)):
        draw = random.Random(seed)
        chain = draw.choices(operations, k=draw.randint(1, 4))
        end = draw.choice(ends)

        def loss_of(logits, labels, chain=chain, end=end):
            for operation in chain:
                logits, labels = operation(logits, labels)
            return end(logits, labels)

        compare(loss_of, tolerance=1e-4)


@on(1)
def test_logits_that_are_read_after_an_update_have_their_own_values(accelerator):
    fabric = L.Fabric(accelerator=accelerator, devices=1, **FUSED)
    plain = Bigrams()
    model = fabric.setup(copy.deepcopy(plain))
    ids, labels = tokens()
    with in_small():
        logits = model(ids.to(fabric.device))
        kept = [logits.detach(), logits[:, -1].detach().clone(), logits.detach() * 2]
        entropy(logits, labels.to(fabric.device)).backward()
        torch.optim.SGD(model.parameters(), 1.0).step()
    expected = plain(ids).detach()
    torch.testing.assert_close(pickle.loads(pickle.dumps(kept[0])).cpu(), expected)
    torch.testing.assert_close(torch.tensor(kept[1].tolist()), expected[:, -1])
    torch.testing.assert_close(torch.from_numpy(kept[2].cpu().numpy()), 2 * expected)


def test_a_label_that_is_no_word_fails():
    for label in (WORDS, -1):
        with pytest.raises((RuntimeError, IndexError), match="out of bounds"), in_small():
            model = L.Fabric(accelerator="cpu", **FUSED).setup(Bigrams())
            entropy(model(tokens()[0]), torch.full((ROWS, LENGTH), label))


def test_the_flags_are_checked():
    with pytest.raises(MisconfigurationException, match="fused_loss='yes'"):
        L.Trainer(fused_loss="yes")
    with pytest.raises(MisconfigurationException, match="skip_padding=1"):
        L.Fabric(skip_padding=1)
    with pytest.raises(MisconfigurationException, match="fullgraph"):
        L.Trainer(fused_loss=True, compile={"fullgraph": True})
    with in_small() as notes:
        L.Fabric(accelerator="cpu", fused_loss=True, skip_padding=True).setup(nn.Linear(2, 2))
    assert "fused_loss changes nothing in Linear" in notes.text and "skip_padding changes nothing" in notes.text


def with_lora_head(family):
    import peft

    model = Tuned(family, weighs=False)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    model.lm = peft.get_peft_model(model.lm, config)
    return model


@on(1)
def test_a_hugging_face_loss_keeps_its_weight_in_an_accumulation(accelerator):
    for model in (Tuned("gemma2", weighs=False), Tuned("gpt", weighs=False), with_lora_head("llama")):
        said = check_flags(model, accelerator=accelerator, flags=FUSED, accumulate_grad_batches=2)
        assert said.count("in chunks") == 1 and "whole" not in said


class Evaluated(Tuned):
    def training_step(self, batch, batch_idx):
        return self.lm(**batch)  # with the logits in it

    def validation_step(self, batch, batch_idx):
        output = self.lm(**batch)
        self.log("loss", output.loss)
        self.log("accuracy", (output.logits[:, :-1].argmax(-1) == batch["labels"][:, 1:]).float().mean())


@on(1)
def test_evaluation_and_a_step_that_returns_the_logits_need_no_whole_logits(accelerator):
    batches = padded_batches(2)
    results = []
    for flags in ({}, FUSED):
        model = Evaluated("gemma2")
        with in_small(), Products() as products:
            fit(model, "auto", 1, accelerator, batches, **flags)
            results.append(trainer_for("auto", 1, accelerator, **flags).validate(model, batches, verbose=False))
    assert products.most_rows(VOCABULARY) == 8
    assert results[1][0] == pytest.approx(results[0][0], rel=1e-5)
