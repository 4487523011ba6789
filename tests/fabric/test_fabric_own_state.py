"""`fabric.save` keeps gradients that wait for a step, and what each rank has of its own."""

import pytest
import torch
from fabric_kit import both_accelerators, fabric_for
from strategy_kit import on_ranks

from fulmen.errors import CheckpointError


def accumulate(fabric, first=0, save=None, load=None, plain=False):
    """One step over four batches whose gradients add up to 20. Returns the weight."""
    fabric.launch()
    model = torch.nn.Linear(1, 2, bias=False)
    torch.nn.init.zeros_(model.weight)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 1.0))
    state = {"model": model, "optimizer": optimizer}
    if load:
        fabric.load(load, state)
    offset = 2 * fabric.global_rank + 1 - fabric.world_size  # the ranks' mean is zero
    for index, value in list(enumerate([9.0, 9.0, 1.0, 1.0]))[first:]:
        with fabric.no_backward_sync(model, enabled=index < 3):
            loss = model(torch.tensor([[value + offset]], device=fabric.device)).sum()
            loss.backward() if plain else fabric.backward(loss)
        if save and index == 1:
            fabric.save(save, state)
    optimizer.step()
    fabric.save("stepped.ckpt", state)
    return fabric.load("stepped.ckpt")["model"]["weight"].flatten().tolist()


@pytest.mark.parametrize("plain", [False, True])
def test_a_save_between_accumulated_batches_keeps_their_gradients(plain):
    assert accumulate(fabric_for("auto", 1), save="half.ckpt", plain=plain) == [-20, -20]
    assert accumulate(fabric_for("auto", 1), 2, load="half.ckpt", plain=plain) == [-20, -20]
    with pytest.raises(CheckpointError, match="gradients that wait"):
        accumulate(fabric_for("auto", 1, precision="16-mixed"), 2, load="half.ckpt")
    if not plain:  # those that a step has used take no room
        assert torch.load("stepped.ckpt")["optimizer"].keys() == {"state", "param_groups"}


class Replay:
    def __init__(self, rows):
        self.rows = rows

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


def check_on_ranks(accelerator):
    names = ("ddp", "fsdp_shards", "ddp_sharded")
    for name in names:
        accumulate(fabric_for(name, 2, accelerator), save=name)
    for name, source in [*zip(names, names, strict=True), ("ddp", "fsdp_shards"), ("fsdp", "ddp")]:
        assert accumulate(fabric_for(name, 2, accelerator), 2, load=source) == [-20, -20]

    for name in ("fsdp_shards", "ddp"):
        (fabric := fabric_for(name, 2, accelerator)).launch()
        rank = fabric.global_rank
        rows = torch.full((3 + rank,), rank, device=fabric.device)
        fabric.save("own.ckpt", {"rows": rows, "parts": [Replay(rows), 7], "loss": rank + 0.5, "same": torch.ones(2)})
        state = {"rows": torch.zeros(1, device=fabric.device), "parts": [Replay(None), 0], "loss": 0}
        assert fabric.load("own.ckpt", state).keys() == {"same"}
        assert torch.equal(state["rows"], rows) and state["parts"][0].rows.tolist() == rows.tolist()
        assert (state["parts"][1], state["loss"]) == (7, rank + 0.5)

        norm = fabric.setup(torch.nn.BatchNorm1d(2))
        norm.running_mean.fill_(rank)
        fabric.save("norm.ckpt", {"norm": norm})
        norm.running_mean.fill_(5)
        fabric.load("norm.ckpt", {"norm": norm})
        assert norm.running_mean.tolist() == [rank, rank]


@both_accelerators
def test_each_rank_gets_its_own_gradients_and_values_back(accelerator):
    on_ranks(2, check_on_ranks, accelerator)
    for source in ("ddp", "fsdp_shards"):
        assert accumulate(fabric_for("auto", 1), 2, load=source) == [-20, -20]
    fabric = fabric_for("auto", 1)
    with pytest.raises(CheckpointError, match="other tensors under 'rows' for each of 2 ranks"):
        fabric.load("own.ckpt", {"rows": None})
    assert fabric.load("own.ckpt", state := {"loss": 0})["rows"].tolist() == [0, 0, 0]
    assert state == {"loss": 0.5}
    fabric.load("norm.ckpt", {"norm": (norm := torch.nn.BatchNorm1d(2))})
    assert norm.running_mean.tolist() == [0, 0]
