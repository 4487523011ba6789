"""A library that is too old is refused by name, and only where it would fail."""

import sys

import pytest
import torch
from split_kit import Tuned, language_model, make_batches
from strategy_kit import Net, batches_for, make_trainer, on_forked_ranks

import fulmen as L
from fulmen.errors import MisconfigurationException


def test_splitting_needs_a_newer_transformers_only_for_its_models(monkeypatch):
    model = Tuned()
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.6")

    def in_rank():
        with pytest.raises(MisconfigurationException, match=r"needs transformers 5\.3 or newer, but 4\.57\.6 is"):
            make_trainer("tensor_parallel", 2).fit(model, make_batches())
        trainer = make_trainer("tensor_parallel", 2)
        plain = Net()
        plain.tensor_parallel_plan = {"head": "colwise_gather_output"}
        trainer.fit(plain, batches_for(trainer))
        assert trainer.global_step == 5

    on_forked_ranks(2, in_rank)


def test_the_version_that_unties_empty_weights_is_refused(monkeypatch):
    language_model("qwen3").save_pretrained("tied")
    with torch.device("meta"):
        empty = language_model("qwen3")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.0.0")
    with pytest.raises(MisconfigurationException, match=r"Building a model empty needs transformers 5\.3"):
        L.load_weights(empty, "tied")
    L.load_weights(language_model("qwen3"), "tied")
