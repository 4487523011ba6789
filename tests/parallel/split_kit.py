"""Small language models with an ordinary step, and strategies by the initials of their dimensions."""

import copy
import functools

import pytest
import torch
from strategy_kit import QUIET, _call_wrapped, assert_same_weights, on_forked_ranks, on_ranks
from torch import nn

import fulmen as L
from fulmen.strategies import ModelParallelStrategy

NAMES = ("tensor_parallel", "pipeline_parallel", "context_parallel")
FAMILIES = ("llama", "mistral", "qwen3", "gemma2", "gpt")
VOCABULARY, ROWS = 37, 8


def on(count, long=None):
    """On both accelerators, of which `long` runs only in the long run."""
    marks = {"cpu": [], "cuda": [pytest.mark.gpu(count=count)]}
    cases = [pytest.param(name, marks=[*own, *[pytest.mark.long] * (name == long)]) for name, own in marks.items()]
    return pytest.mark.parametrize("accelerator", cases)


def in_ranks(count):
    """As `ranks`. On the CPU they are forked, so that transformers is imported only once."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**arguments):
            if arguments.get("accelerator") == "cuda":
                return on_ranks(count, _call_wrapped, launch, arguments)
            _import_models()
            return on_forked_ranks(count, lambda: test(**arguments))

        return launch

    return decorate


@functools.cache
def _import_models():
    for family in FAMILIES:
        Tuned(family, lora=family == "llama").loss(make_batches()[0])


def make_batches(count=3, lengths=(11, 8, 13), pads=True):
    """Lengths change from batch to batch and do not divide, and rows are padded by different amounts."""
    generator, batches = torch.Generator().manual_seed(0), []
    for index in range(count):
        length = lengths[index % len(lengths)]
        ids = torch.randint(1, VOCABULARY, (ROWS, length), generator=generator)
        mask = torch.arange(length) < torch.randint(4 if pads else length, length + 1, (ROWS, 1), generator=generator)
        batches.append({"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)})
    return batches


def language_model(family, **options):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "head_dim": 4, "pad_token_id": 0}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY, "initializer_range": 0.2}
    sizes |= {"tie_word_embeddings": family in ("gemma2", "qwen3"), "bos_token_id": 1, "eos_token_id": 2}
    sizes |= {"sliding_window": 5} if family in ("mistral", "gemma2") else {}
    config = transformers.AutoConfig.for_model(family, **sizes | options)
    return transformers.AutoModelForCausalLM.from_config(config)


class Tuned(L.LightningModule):
    def __init__(self, family="llama", lora=False, weighs=True, adam=False, seed=0, **options):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        if family == "gpt":
            from gpt import GPT

            self.lm = GPT(16, 3, 4, 16)
        else:
            self.lm = language_model(family, **options)
        if lora:
            import peft

            self.lm = peft.get_peft_model(
                self.lm, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
            )

    def loss(self, batch):
        if self.hparams.family != "gpt":
            return self.lm(**batch).loss
        logits = self.lm(batch["input_ids"])[:, :-1]
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), batch["labels"][:, 1:].flatten())

    def training_step(self, batch, batch_idx):
        self.log("train_loss", loss := self.loss(batch))
        return {"loss": loss, "loss_weight": (batch["labels"][:, 1:] != -100).sum()} if self.hparams.weighs else loss

    def configure_optimizers(self):
        if self.hparams.adam:
            return torch.optim.AdamW(self.parameters(), 0.01, eps=1e-4)
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9, weight_decay=0.01)


def strategy_for(name, **options):
    """`"tp"` is tensor parallel times pipeline parallel, 2 each. `e` is experts, `d` FSDP, and `r` replicas."""
    if not isinstance(name, str) or name in ("dp", "ddp") or not set(name) <= set("tpcedr"):
        return name
    size = {initial: 2 ** name.count(initial) for initial in "tpcedr"}
    return ModelParallelStrategy(
        size["d"] * size["r"],
        size["t"],
        pipeline_parallel_size=size["p"],
        context_parallel_size=size["c"],
        expert_parallel_size=size["e"],
        sharding_strategy="NO_SHARD" if "r" in name else "FULL_SHARD",
        **options,
    )


def trainer_for(name, devices=2, accelerator="cpu", **flags):
    flags = {"max_epochs": 1, **QUIET, **flags}
    return L.Trainer(strategy=strategy_for(name), devices=devices, accelerator=accelerator, **flags)


def share(strategy, batches):
    split = strategy.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
    return [{key: rows[split["rank"] :: split["num_replicas"]] for key, rows in each.items()} for each in batches]


def fit(model, name, devices=2, accelerator="cpu", batches=None, ckpt_path=None, **flags):
    trainer = trainer_for(name, devices, accelerator, **flags)
    trainer.fit(model, share(trainer.strategy, batches or make_batches()), ckpt_path=ckpt_path)
    return trainer


def plain_loop(model, batches=None, clip=None, accumulate=1):
    """The model as torch alone trains it, and its losses."""
    model, batches, losses = copy.deepcopy(model), batches or make_batches(), []
    optimizer = model.configure_optimizers()
    for start in range(0, len(batches), accumulate):
        window = batches[start : start + accumulate]
        tokens = [(batch["labels"][:, 1:] != -100).sum() for batch in window]
        optimizer.zero_grad()
        for batch, count in zip(window, tokens, strict=True):
            (loss := model.loss(batch)).mul(count / sum(tokens)).backward()
            losses.append(loss.item())
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return model, losses


def check_equal(model, name, devices=2, accelerator="cpu", clip=0.5, accumulate=1, batches=None, **flags):
    expected, _ = plain_loop(model, batches, clip, accumulate)
    flags |= {"gradient_clip_val": clip, "accumulate_grad_batches": accumulate}
    trainer = fit(model, name, devices, accelerator, batches, **flags)
    assert_same_weights(model, expected.state_dict(), label=f"{name} {dict(model.hparams)} {flags}")
    return trainer
