"""No sample is lost or repeated: streams that are not split, ranks of unequal length, resumed streams, iterators."""

import numpy as np
import pytest
import torch
from data_kit import SAMPLES, WORKERS, Noting, SaveAt, Stream, join_ranks, run
from kit import OneWeight, PerRank, Validated, batches, trainer
from strategy_kit import on_forked_ranks, ranks
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, get_worker_info, random_split
from torchmetrics import SumMetric

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.errors import MisconfigurationException


class Unsplit(IterableDataset):
    def __init__(self, count=8):
        self.count = count

    def __iter__(self):
        return iter(range(1, self.count + 1))


class UnsplitWithLength(Unsplit):
    def __len__(self):
        return self.count


class SplitAfter(IterableDataset):
    """Every copy begins with the same samples, and goes on with its own."""

    def __init__(self, *common, own=2):
        self.common, self.own = common, own

    def __iter__(self):
        copy = get_worker_info().id if get_worker_info() else torch.distributed.get_rank()
        return iter([*self.common, *[100 * (copy + 1)] * self.own])


class Summing(Noting):
    def validation_step(self, batch, batch_idx):
        self.log("sum", batch.sum(), reduce_fx="sum")

    def predict_step(self, batch):
        return batch


def validation_sum(data, **flags):
    return trainer(**flags).validate(Summing(), data, verbose=False)[0]["sum"]


@pytest.mark.parametrize("stream", [Unsplit(), UnsplitWithLength(), Unsplit(40)])
def test_a_stream_that_ignores_its_workers(stream):
    assert validation_sum(DataLoader(stream, 2, **WORKERS["two"])) == sum(stream)
    with pytest.raises(MisconfigurationException, match="2 workers of a DataLoader yield the same"):
        run(lambda: DataLoader(stream, 2, **WORKERS["two"]), max_epochs=1)


@pytest.mark.parametrize(("stream", "total"), [(SplitAfter(1, 2, 3), 612), (SplitAfter(7, 7, 7, own=0), 42)])
def test_workers_that_begin_alike_lose_nothing(stream, total):
    assert validation_sum(DataLoader(stream, **WORKERS["two"])) == total
    assert sum(run(lambda: DataLoader(stream, **WORKERS["two"]), max_epochs=1).of_epoch(0)) == total


class SplitOverWorkers(UnsplitWithLength):
    def __iter__(self):
        return iter(range(1, self.count + 1)[get_worker_info().id :: 2])


def test_each_workers_short_batch_counts_although_the_length_has_only_one():
    def make_loader():
        return DataLoader(SplitOverWorkers(10), 4, **WORKERS["two"])

    assert validation_sum(make_loader()) == 55
    assert sorted(run(make_loader, max_epochs=1, save_at=3).of_epoch(0)) == list(range(1, 11))
    assert run(make_loader, max_epochs=1, ckpt_path="saved.ckpt").of_epoch(0) == [10]


@ranks(2)
def test_a_stream_that_ignores_its_rank():
    join_ranks()
    ddp = {"strategy": "ddp", "devices": 2}
    for stream, size in [(Unsplit(), 1), (Unsplit(), 8), (UnsplitWithLength(7), 1), (Unsplit(41), 2)]:
        assert validation_sum(DataLoader(stream, size), **ddp) == sum(stream)
        predicted = trainer(**ddp).predict(Summing(), DataLoader(stream, size), gather_predictions=True)
        assert torch.cat(predicted).tolist() == list(stream)
        with pytest.raises(MisconfigurationException, match="All ranks get the same"):
            run(lambda stream=stream, size=size: DataLoader(stream, size), max_epochs=1)
    assert validation_sum(batches(1, 2, 3), **ddp) == 6
    assert validation_sum(DataLoader(Unsplit()), use_distributed_sampler=False, **ddp) == 72
    assert len(run(lambda: DataLoader(Unsplit()), use_distributed_sampler=False).of_epoch(0)) == 8

    for stream, total in [(SplitAfter(1, 2, 3), 612), (SplitAfter(*[7] * 40, own=0), 560)]:
        assert validation_sum(DataLoader(stream), **ddp) == total
        model = run(lambda stream=stream: DataLoader(stream), max_epochs=1)
        assert model.trainer.strategy.ranks.sum_on_host(sum(model.of_epoch(0))) == [total]


@ranks(2)
def test_ranks_do_not_split_different_data_sets():
    join_ranks()
    rank = torch.distributed.get_rank()
    ddp = {"strategy": "ddp", "devices": 2}

    def part(seed):
        return random_split(range(20), [10, 10], torch.Generator().manual_seed(seed))[0]

    assert validation_sum(DataLoader(part(0)), **ddp) == sum(part(0))
    assert validation_sum(DataLoader(part(rank)), use_distributed_sampler=False, **ddp) == sum(part(0)) + sum(part(1))
    for loader, words in [
        (DataLoader(part(rank)), "another subset on each rank"),
        (DataLoader(range(20), sampler=SubsetRandomSampler(part(rank).indices)), "another subset on each rank"),
        (DataLoader(range(4 + rank)), "4 samples on one rank and 5 on another"),
    ]:
        with pytest.raises(MisconfigurationException, match=words):
            trainer(**ddp).fit(OneWeight(), loader)
        with pytest.raises(MisconfigurationException, match=words):
            validation_sum(loader, **ddp)
    (fabric := L.Fabric(accelerator="cpu", **ddp)).launch()
    with pytest.raises(MisconfigurationException, match="another subset on each rank"):
        fabric.setup_dataloaders(DataLoader(part(rank), shuffle=True))


class Collective(OneWeight):
    """Its step has a collective, and its hook reads the step's outputs."""

    def __init__(self):
        super().__init__()
        self.seen, self.total = [], SumMetric()

    def training_step(self, batch, batch_idx):
        self.trainer.strategy.barrier()
        self.seen += batch.tolist()
        self.log("sum", batch.sum(), reduce_fx="sum", on_step=False, on_epoch=True)
        return {"loss": super().training_step(batch, batch_idx), "batch": batch}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.total.update(outputs["batch"])
        self.log("total", self.total, on_step=False, on_epoch=True)


class Manual(Collective):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        outputs = super().training_step(batch, batch_idx)
        self.manual_backward(outputs["loss"])
        self.optimizers().step()
        self.optimizers().zero_grad()
        return outputs


@ranks(2)
def test_the_rank_with_less_data_goes_on_with_weight_zero():
    join_ranks()
    rank = torch.distributed.get_rank()
    long, short = [1, 2, 3, 4, 5, 6, 7, 8], [10, 20, 30, 40]
    cases = [
        (Collective, {}, 1),
        (Collective, {"strategy": "fsdp"}, 1),
        (Collective, {"accumulate_grad_batches": 3}, 3),
        (Collective, {"micro_batch_size": 1}, 1),
        (Manual, {}, 1),
    ]
    for kind, flags, window in cases:
        windows = [long[start : start + window] + short[start : start + window] for start in range(0, 8, window)]
        for shares, data in [((short, long), PerRank(short, long)), ((long, short), batches(*(long, short)[rank]))]:
            fit = trainer(**{"strategy": "ddp", "devices": 2, "max_epochs": 2, **flags})
            fit.fit(model := kind(), data)
            assert model.applied == pytest.approx(2 * sum(map(np.mean, windows))), flags
            assert fit.global_step == 2 * len(windows)
            assert fit.callback_metrics["sum"] == fit.callback_metrics["total"] == 136
            assert kind is Manual or model.seen == shares[rank] * 2

    for step in (2, 6):
        flags = {"strategy": "ddp", "devices": 2}
        trainer(callbacks=[SaveAt(step)], **flags).fit(whole := Collective(), PerRank(short, long))
        trainer(**flags).fit(resumed := Collective(), PerRank(short, long), ckpt_path="saved.ckpt")
        assert (resumed.applied, resumed.seen) == (whole.applied, whole.seen[step:])

    model = OneWeight()
    model.norm = torch.nn.SyncBatchNorm(1, affine=False)
    with pytest.raises(MisconfigurationException, match=r"limit_train_batches .* is 4"):
        trainer(strategy="fsdp", devices=2).fit(model, PerRank(short, long))


@pytest.mark.long
@pytest.mark.gpu(count=2)
@ranks(2)
def test_so_it_does_on_gpus():
    for flags in ({}, {"cuda_graph": True}):
        fit = trainer(accelerator="cuda", strategy="ddp", devices=2, max_epochs=2, **flags)
        fit.fit(model := OneWeight(), PerRank([2] * 20, [4] * 16))
        assert model.applied == pytest.approx(2 * (16 * 3 + 4 * 2))


def test_a_stream_is_not_resumed_on_fewer_ranks(monkeypatch):
    def save():
        join_ranks()
        run(lambda: DataLoader(Stream(), 2), save_at=3, max_epochs=1)

    on_forked_ranks(2, save)
    with pytest.raises(MisconfigurationException, match=r"world size was 2 and is 1.*allow_inexact_resume"):
        run(lambda: DataLoader(Stream(), 2), ckpt_path="saved.ckpt")
    monkeypatch.setattr(Noting, "allow_inexact_resume", True)
    with pytest.warns(UserWarning, match="may repeat or leave out"):
        assert len(run(lambda: DataLoader(Stream(), 2), ckpt_path="saved.ckpt").of_epoch(0)) == 12


def test_a_stream_goes_on_under_a_batch_size_that_divides_its_position():
    whole = run(lambda: DataLoader(Stream(), 2), save_at=3, max_epochs=1)
    with pytest.warns(UserWarning, match="samples that it has not used"):
        assert run(lambda: DataLoader(Stream(), 3), ckpt_path="saved.ckpt").of_epoch(0) == whole.of_epoch(0)[6:]
    with pytest.raises(MisconfigurationException, match="batch size was 2 and is 4"):
        run(lambda: DataLoader(Stream(), 4), ckpt_path="saved.ckpt")


class Unseeded(IterableDataset):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(24).tolist())


class UnseededWithLength(Unseeded):
    def __len__(self):
        return 24


@pytest.mark.parametrize("stream", [Unseeded(), UnseededWithLength()])
def test_a_stream_with_an_unseeded_shuffle_is_not_resumed(stream):
    run(lambda: DataLoader(stream, 6), save_at=2, max_epochs=1)
    with pytest.raises(MisconfigurationException, match=r"another order.*Seed the data"):
        run(lambda: DataLoader(stream, 6), ckpt_path="saved.ckpt")


def test_a_sampler_with_an_unseeded_shuffle_goes_on_with_the_samples_that_are_left():
    def make_loader():
        return DataLoader(SAMPLES, 6, sampler=UnseededWithLength())

    before = run(make_loader, save_at=2, max_epochs=1).of_epoch(0)[:12]
    with pytest.warns(UserWarning, match="another order"):
        assert sorted(before + run(make_loader, ckpt_path="saved.ckpt").of_epoch(0)) == SAMPLES


def test_a_run_is_not_resumed_on_another_random_split(monkeypatch):
    def fit(seed, epochs, shares_data=True):
        train, val = random_split(torch.arange(20.0), [16, 4], torch.Generator().manual_seed(seed))
        run = trainer(max_epochs=epochs, callbacks=[ModelCheckpoint("saved")])
        run.fit(Validated(), DataLoader(train, 8), DataLoader(val if shares_data else torch.ones(4)), ckpt_path="last")
        return run.global_step

    assert [fit(0, 1), fit(0, 2)] == [2, 4]
    with pytest.raises(MisconfigurationException, match="other training and validation samples"):
        fit(1, 3)
    assert fit(1, 3, shares_data=False) == 6
    monkeypatch.setattr(Validated, "allow_inexact_resume", True)
    assert fit(2, 4) == 8


def test_fabric_does_not_resume_a_stream_in_another_order():
    fabric = L.Fabric(accelerator="cpu")
    saved, resumed = (fabric.setup_dataloaders(DataLoader(Unseeded(), 6)) for _ in range(2))
    next(iter(saved))
    resumed.load_state_dict(saved.state_dict())
    with pytest.raises(MisconfigurationException, match="another order"):
        list(resumed)
    resumed.allow_inexact_resume = True
    resumed.load_state_dict(saved.state_dict())
    assert len(list(resumed)) == 3


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 12}])
def test_a_generator_that_is_used_up_is_an_error_after_saving(limit):
    def fit(data, **arguments):
        saver = ModelCheckpoint("saved", every_n_train_steps=100)
        trainer(callbacks=[saver], **limit).fit(model := OneWeight(), data, **arguments)
        return model

    with pytest.raises(MisconfigurationException, match=r"used up after 4 batches.*interrupted\.ckpt"):
        fit(batch for batch in batches(1, 2, 3, 4))
    assert fit(batches(1, 2, 3, 4), ckpt_path="saved/interrupted.ckpt").applied == 30


def test_a_generator_of_random_draws_resumes_in_a_later_epoch():
    def draws():
        while True:
            yield torch.rand(2)

    whole = run(draws, save_at=4, limit_train_batches=3)
    assert run(draws, seed=1, ckpt_path="saved.ckpt", limit_train_batches=3).seen == whole.seen[4:]


def test_a_generator_ends_a_run_without_a_limit():
    trainer(max_epochs=-1).fit(model := OneWeight(), iter(batches(1, 2)))
    assert model.applied == 3


def test_a_generator_validates_whole_and_once():
    (fit := trainer()).fit(Summing(), batches(1), iter(batches(1, 2, 3, 4)))
    assert fit.callback_metrics["sum"] == 10
    with pytest.raises(MisconfigurationException, match="val data is an iterator and is used up"):
        trainer(max_epochs=2).fit(Summing(), batches(1), iter(batches(1, 2)))
