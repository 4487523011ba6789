"""What a run shows and logs by itself, and its advice on the flags for language models."""

import csv
import itertools
from pathlib import Path
from unittest import mock

import pytest
import torch
from kit import Regression, rows
from language_kit import in_small, padded_batches
from split_kit import Tuned, on

import fulmen as L
from fulmen.callbacks import TQDMProgressBar
from fulmen.loggers import CSVLogger


class Norms(L.Callback):
    def __init__(self):
        self.norms = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.norms.append(float(torch.nn.utils.get_total_norm([each.grad for each in module.parameters()])))


def logged(model, data, accelerator="cpu", callbacks=(), **flags):
    """The logger's rows, and what the bar shows in the end."""
    bar = TQDMProgressBar()
    logger = CSVLogger("logs")
    flags |= {"max_epochs": 1, "log_every_n_steps": 1, "enable_checkpointing": False, "enable_model_summary": False}
    trainer = L.Trainer(accelerator=accelerator, devices=1, logger=logger, callbacks=[bar, *callbacks], **flags)
    trainer.fit(model, data)
    assert not {"tokens_per_second", "peak_memory_gb"} & trainer.callback_metrics.keys()
    with Path(logger.log_dir, "metrics.csv").open() as file:
        return list(csv.DictReader(file)), bar.get_metrics(trainer, model)


@on(1)
def test_tokens_a_second_the_peak_of_memory_and_the_norm(accelerator):
    batches = padded_batches(3)
    norms = Norms()
    clock = mock.Mock(perf_counter=itertools.count(step=0.5).__next__)
    with mock.patch("fulmen.trainer.metrics.statistics.time", clock):
        table, shown = logged(Tuned(), batches, accelerator, [norms], gradient_clip_val=0.1)
    tokens = [int(batch["attention_mask"].sum()) for batch in batches]
    assert float(table[0]["tokens_per_second"]) == 2 * tokens[0]
    assert shown["tokens_per_second"] == round(2 * sum(tokens) / 3)
    assert [float(row["grad_norm"]) for row in table] == pytest.approx(norms.norms)
    if accelerator == "cpu":
        assert shown["grad_norm"] == pytest.approx(norms.norms[-1]) and "peak_memory_gb" not in shown
    else:  # the bar has no logged value to read the norm with
        assert 0 < float(table[-1]["peak_memory_gb"]) == shown["peak_memory_gb"] and "grad_norm" not in shown


def test_other_models_get_none_and_a_logged_name_wins():
    class Logging(Regression):
        def on_before_optimizer_step(self, optimizer):
            self.log("grad_norm", 7.0, prog_bar=True)

    table, shown = logged(Logging(), torch.utils.data.DataLoader(rows(4), 2), gradient_clip_val=0.1)
    assert table[0]["grad_norm"] == "7.0" and shown["grad_norm"] == 7
    assert "tokens_per_second" not in table[0] and "tokens_per_second" not in shown


def test_a_run_says_once_which_flag_would_spare_it_the_most():
    ids = torch.ones(8, 64, dtype=torch.long)
    mask = (torch.arange(64) < 16).expand(8, 64).long()

    def advice(mask, words, front_door, **flags):
        batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
        module = Tuned(vocab_size=words, num_hidden_layers=1)
        with in_small() as notes, mock.patch("fulmen.parallel.language_costs._FEWEST_BYTES", 2**20):
            if front_door == "Fabric":
                model = L.Fabric(accelerator="cpu", **flags).setup(module.lm)
                model(**batch), model(**batch)
            else:
                L.Trainer(accelerator="cpu", barebones=True, max_epochs=1, **flags).fit(module, [batch] * 2)
        return notes.text.count("With fused_loss=True"), notes.text.count("75% of the first batch is padding")

    for front_door in ("Trainer", "Fabric"):
        assert advice(mask, 500, front_door) == (1, 1)
        assert advice(ids, 37, front_door) == (0, 0)
        assert advice(mask, 500, front_door, fused_loss=True, skip_padding=True) == (0, 0)
