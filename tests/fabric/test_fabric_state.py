"""Saving and loading: under any strategy, and with the same bits afterwards."""

import os
import random

import pytest
import torch
from breadth import breadth
from fabric_kit import Model, assert_close, both_accelerators, fabric_for, loss_of, own_rows, weights
from strategy_kit import ROWS, on_ranks, ranks
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from fulmen.errors import CheckpointError, MisconfigurationException


class Noisy(Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return ROWS[index] + 0.01 * random.random() + 0.01 * torch.rand(())


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS[torch.randperm(14)])


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "workers": lambda: DataLoader(Noisy(), 4, shuffle=True, num_workers=1, multiprocessing_context="fork"),
    "stream": lambda: DataLoader(Stream(), 4),
}


def run(fabric, data="shuffled", save_at=(), resume=None, epochs=3):
    fabric.launch()
    model = Model(seed=5 if resume else 0, dropout=0.2)
    fabric.seed_everything(9 if resume else fabric.strategy.topology.index("data_parallel"), verbose=False)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.01))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
    loader = fabric.setup_dataloaders(LOADERS[data]())
    state = {"nets": {"model": model}, "training": [optimizer, scheduler], "loader": loader, "step": 0, "epoch": 0}
    state["random"] = fabric.random_state
    if resume:
        assert fabric.load(resume, state) == {}
    while state["epoch"] < epochs:
        for rows in loader:
            fabric.backward(loss_of(model, rows))
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            state["step"] += 1
            if state["step"] in save_at:
                fabric.save(f"step{state['step']}.ckpt", state)
        state["epoch"] += 1
        if save_at and state["epoch"] == 1:
            fabric.save("epoch.ckpt", state)
    return model


def check_resume(make, data, steps, epochs=3):
    unbroken = run(make(), data, steps, epochs=epochs)
    for path in ("epoch.ckpt", *(f"step{step}.ckpt" for step in steps)):
        assert_close(run(make(), data, resume=path, epochs=epochs), unbroken, 0, path)


@pytest.mark.parametrize(("data", "precision"), [("shuffled", "16-mixed"), ("workers", "32"), ("stream", "32")])
def test_a_loop_resumes_with_the_same_bits(data, precision):
    check_resume(lambda: fabric_for("auto", 1, precision=precision), data, (1, 4, 6, 8))


@pytest.mark.long(but_for=["cpu"])
@both_accelerators
@ranks(2)
def test_ranks_resume_with_the_same_bits(accelerator):
    for name in ("ddp", "ddp_sharded", "fsdp", "fsdp_shards", "model_parallel"):
        steps = (2, 3, 5) if name == "ddp" else breadth((5,), (2, 3, 5))  # the loader's part is the same under all
        check_resume(lambda name=name: fabric_for(name, 2, accelerator), "shuffled", steps, 3 if name == "ddp" else 2)


def two_steps(name, devices, load=None, save=None):
    fabric, model = fabric_for(name, devices), Model(seed=bool(load))
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4))
    state = {"model": model, "optimizer": optimizer}
    if load:
        fabric.load(load, state)
    for batch in ROWS[:24].split(12):
        fabric.backward(loss_of(model, own_rows(fabric, batch)))
        optimizer.step()
        optimizer.zero_grad()
    if save:
        fabric.save(save, state)
    return weights(model)


KINDS = ("ddp", "ddp_sharded", "fsdp", "fsdp_shards", "model_parallel")


def save_and_load_all(expected):
    for name in KINDS:
        two_steps(name, 2, save=name)
    for place, name in enumerate(KINDS):
        for source in breadth((KINDS[place - 1], "fsdp_shards" if place < 3 else "one"), ("one", *KINDS)):
            torch.testing.assert_close(two_steps(name, 2, load=source), expected, rtol=0, atol=1e-5)


@pytest.mark.long
def test_a_checkpoint_loads_under_any_other_strategy():
    two_steps("auto", 1, save="one")
    expected = two_steps("auto", 1, load="one")
    on_ranks(2, save_and_load_all, expected)
    for source in KINDS:
        torch.testing.assert_close(two_steps("dp", 2, load=source), expected, rtol=0, atol=1e-5)
    assert torch.load("fsdp").keys() == {"model", "optimizer"} and os.path.isdir("fsdp_shards")


def read_a_part(count):
    fabric = fabric_for("ddp", 2)
    fabric.launch()
    fabric.seed_everything(fabric.global_rank, verbose=False)
    loader = fabric.setup_dataloaders(DataLoader(range(24), 2, shuffle=True))
    seen = []
    for batch in loader:
        if len(seen := [*seen, batch]) == count:
            break
    fabric.save("part.ckpt", {"loader": loader})
    return fabric.all_gather(torch.cat(seen)).flatten().tolist()


def test_fewer_ranks_go_on_with_the_samples_that_are_left():
    seen, fabric = on_ranks(2, read_a_part, 2), fabric_for("auto", 1)
    loader = fabric.setup_dataloaders(DataLoader(range(24), 3, shuffle=True))
    fabric.load("part.ckpt", {"loader": loader})
    assert sorted(seen + torch.cat(list(loader)).tolist()) == list(range(24))
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(24))


def test_each_pass_has_another_epoch_unless_the_loop_sets_it():
    sampler = DistributedSampler(range(8), 1, 0)
    loader = fabric_for("auto", 1).setup_dataloaders(DataLoader(range(8), 8, sampler=sampler))
    epochs = []
    for own in (None, None, 7, None):
        if own:
            loader.sampler.set_epoch(own)
        assert len(list(loader)) == len(loader) == 1
        epochs.append(sampler.epoch)
    assert epochs == [0, 1, 7, 8]


@pytest.mark.parametrize("lonely", [0, 1])
@ranks(2)
def test_saving_on_one_rank_is_an_error(lonely):
    fabric = fabric_for("ddp")
    fabric.launch()
    if fabric.global_rank == lonely:
        with pytest.raises(MisconfigurationException, match=r"Not all ranks called fabric\.save"):
            fabric.save("alone.ckpt", {"step": 1})
    fabric.barrier()
    assert not os.path.exists("alone.ckpt")
    fabric.barrier()
    fabric.save(f"together{fabric.global_rank}.ckpt", {"step": 1})
    assert fabric.load("together0.ckpt") == {"step": 1}


class Foreign:
    pass


def test_filters_remainders_and_refusals():
    fabric = fabric_for("auto", 1)
    model, temperature = fabric.setup(Model()), torch.nn.Parameter(torch.tensor(2.0))
    state = {"model": model, "temperature": temperature, "notes": {"best": 0.5}}
    fabric.save("head.ckpt", state, filter={"model": lambda name, value: name.startswith("head")})
    assert list(torch.load("head.ckpt")["model"]) == ["head.weight", "head.bias"]

    other, held = fabric.setup(Model(seed=1)), torch.nn.Parameter(torch.tensor(0.0))
    assert fabric.load("head.ckpt", {"model": other, "temperature": held}, strict=False) == {"notes": {"best": 0.5}}
    assert torch.equal(other.head.weight, model.head.weight) and held == 2
    with pytest.raises(RuntimeError, match=r"first\.weight"):
        fabric.load("head.ckpt", {"model": other})
    with pytest.raises(KeyError, match="Did you mean 'notes'"):
        fabric.load("head.ckpt", {"note": 1})

    torch.save(model.state_dict(), "raw.pt")
    fabric.load_raw("raw.pt", other)
    assert_close(other, model, 0)

    fabric.save("foreign.ckpt", {"object": Foreign()})
    with pytest.raises(CheckpointError, match="weights_only=False"):
        fabric.load("foreign.ckpt")
    with pytest.raises(Exception, match="lambda"):
        fabric.save("foreign.ckpt", {"object": lambda: None})
    assert isinstance(fabric.load("foreign.ckpt", weights_only=False)["object"], Foreign)
