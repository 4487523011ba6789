"""Resumed from any point, a run ends with the same bits as the unbroken one."""

import pytest
import torch
from breadth import breadth
from hypothesis import given, settings
from hypothesis import strategies as st
from resume_kit import LOADERS, QUIET, Model, assert_identical, assert_resumes_exactly, train
from torch.utils.data import DataLoader, Dataset

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.strategies import DDPStrategy


@pytest.mark.long(but_for=["shuffled", "stream with workers", "stateful", "several"])
@pytest.mark.parametrize("data", LOADERS)
def test_every_kind_of_data_from_every_point(data, tmp_path):
    every = breadth(2, 1) if "workers" in data else 1  # every other point still has each kind of point
    assert_resumes_exactly(tmp_path, lambda points: points[::every], data=data)


@pytest.mark.long(but_for=["accumulate_grad", "16-mixed", "manual"])
@pytest.mark.parametrize(
    "flags",
    [
        {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5},
        {"val_check_interval": 2},
        {"val_check_interval": 3, "check_val_every_n_epoch": None, "accumulate_grad_batches": 2},
        {"check_val_every_n_epoch": 2, "max_epochs": 3},
        {"precision": "16-mixed"},
        {"manual": True},
        {"max_steps": 7},
        {"limit_train_batches": 3, "reload_dataloaders_every_n_epochs": 2, "max_epochs": 3, "data": "own generator"},
        {"patience": 2, "max_epochs": 9},
        {"patience": 2, "val_check_interval": 2},
    ],
    ids=str,
)
def test_every_kind_of_flag_from_every_point(flags, tmp_path):
    assert_resumes_exactly(tmp_path, **flags)


@pytest.mark.long
@settings(max_examples=breadth(8, 100))
@given(
    flags=st.fixed_dictionaries(
        {
            "data": st.sampled_from([name for name in LOADERS if "workers" not in name]),
            "accumulate_grad_batches": st.integers(1, 3),
            "val_check_interval": st.sampled_from([1.0, 1, 2, 3]),
            "limit_train_batches": st.sampled_from([None, 3, 4]),
            "max_steps": st.sampled_from([-1, 4, 5]),
            "precision": st.sampled_from(["32", "16-mixed", "bf16-mixed"]),
            "reload_dataloaders_every_n_epochs": st.integers(0, 2),
            "max_epochs": st.integers(2, 3),
        }
    ),
    places=st.lists(st.integers(0, 99), min_size=2, max_size=2),
)
def test_drawn_flags_and_points(tmp_path_factory, flags, places):
    def choose(points):
        return [points[place % len(points)] for place in places]

    assert_resumes_exactly(tmp_path_factory.mktemp("run"), choose, **flags)


def ranks(count, **flags):
    return {"devices": count, "strategy": "ddp_fork", **flags}


@pytest.mark.long(but_for=["accumulate", "stream"])
@pytest.mark.parametrize(
    "flags",
    [
        ranks(2, accumulate_grad_batches=2),
        ranks(3, data="several"),
        ranks(2, data="stream", val_check_interval=2),
        ranks(2, manual=True),
    ],
    ids=str,
)
def test_several_ranks(flags, tmp_path):
    assert_resumes_exactly(tmp_path, lambda points: points[:: breadth(5, 1)], **flags)


@pytest.mark.parametrize("first_limit", [{"max_steps": 3}, {"max_steps": 5}, {"max_epochs": 1}], ids=str)
def test_raising_the_limit_equals_never_having_had_it(first_limit, tmp_path):
    expected = train(tmp_path / "unbroken", val_check_interval=2)
    train(tmp_path / "broken", val_check_interval=2, save_last=True, **first_limit)
    resumed = train(tmp_path / "broken", "last", val_check_interval=2)

    assert_identical(resumed, expected)


class Counted(Dataset):
    def __init__(self, count):
        self.count, self.loaded = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.loaded.append(index)
        return index


class Collector(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch, batch_idx):
        self.seen += self.all_gather(batch).flatten().tolist()
        return self.weight * batch.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


def collect(data, batch_size, ckpt_path=None, devices=1, sampler=None, **flags):
    model = Collector()
    saver = ModelCheckpoint("saved", every_n_train_steps=1, save_last=True, save_top_k=0)
    strategy = DDPStrategy(start_method="fork") if devices > 1 else "auto"
    trainer = L.Trainer(
        max_epochs=1, logger=False, callbacks=[saver], devices=devices, strategy=strategy, **QUIET, **flags
    )
    trainer.fit(model, DataLoader(data, batch_size, shuffle=sampler is None, sampler=sampler), ckpt_path=ckpt_path)
    return model.seen


def test_consumed_samples_are_neither_trained_on_nor_loaded_again():
    before, data = collect(Counted(80), 10, max_steps=3), Counted(80)
    after = collect(data, 10, "last")

    assert sorted(before + after) == list(range(80))
    assert data.loaded == after


@pytest.mark.parametrize(
    ("first", "second", "change"),
    [
        ((2, 4), (1, 4), "world size was 2 and is 1"),
        ((1, 4), (1, 6), "batch size was 4 and is 6"),
        ((1, 4), (2, 3), ""),
    ],
)
def test_another_layout_goes_on_with_the_unused_samples(first, second, change, recwarn):
    before = collect(Counted(48), first[1], devices=first[0], max_steps=3)
    after = collect(Counted(48), second[1], "last", devices=second[0])

    assert sorted(before + after) == list(range(48))
    if second[0] == 1:
        (warning,) = [str(each.message) for each in recwarn if "cannot be exactly" in str(each.message)]
        assert change in warning


class WithoutLength:
    def __iter__(self):
        return iter(range(48))


def test_a_batch_that_was_only_fetched_ahead_is_not_left_out_under_another_batch_size():
    before = collect(Counted(48), 4, sampler=WithoutLength(), max_steps=3)
    with pytest.warns(UserWarning, match="batch size was 4 and is 6"):
        after = collect(Counted(48), 6, "last", sampler=WithoutLength())

    assert before + after == list(range(48))


def test_a_longer_data_set_is_named_and_nothing_is_repeated():
    before = collect(Counted(40), 4, max_steps=3)
    with pytest.warns(UserWarning, match="number of samples was 40 and is 48"):
        after = collect(Counted(48), 4, "last")

    assert sorted(before + after) == list(range(48))


def test_a_checkpoint_saved_after_fit_and_test_resumes_where_training_stopped(tmp_path):
    def trainer(**flags):
        return L.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, **QUIET, **flags)

    L.seed_everything(1)
    trainer().fit(unbroken := Model())
    L.seed_everything(1)
    (first := trainer(max_steps=7)).fit(model := Model())
    first.validate(model, verbose=False)
    first.save_checkpoint("after.ckpt")
    trainer().fit(resumed := Model(), ckpt_path="after.ckpt")

    assert_identical(resumed.state_dict(), unbroken.state_dict())
