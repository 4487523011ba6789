"""A model that is split makes the host wait only in its first steps, and leaves nothing on the device."""

import pytest
import torch
from gpu_kit import Waits, allocated, opened_gpus
from split_kit import NAMES, Tuned, fit, make_batches
from strategy_kit import ranks


@pytest.mark.gpu(count=2)
@ranks(2)
def test_waits_and_memory():
    for name in NAMES:
        model, waits = Tuned("gpt"), Waits()
        batches = [{key: rows.pin_memory() for key, rows in each.items()} for each in make_batches(6, (8,))]
        trainer = fit(model, name, 2, "cuda", batches, callbacks=[waits], gradient_clip_val=1.0)
        assert {name: waits.of_batches["train", 0, 4]} == {name: []}
        assert opened_gpus() == [trainer.local_rank] and allocated() == 0, name
        assert all(type(each) is torch.nn.Parameter and each.is_cpu for each in model.parameters())
