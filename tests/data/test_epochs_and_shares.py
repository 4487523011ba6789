"""What a data source is told of its epoch, and what each rank gets of it."""

from functools import partial

import kit
import lightning
import pytest
import torch
from data_kit import SAMPLES, WORKERS, Noting, Stream, join_ranks, loader, run
from strategy_kit import ranks
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler

import fulmen as L
from fulmen.errors import MisconfigurationException
from fulmen.utilities import CombinedLoader


class EpochNumbers(Stream):
    def __iter__(self):
        return iter([self.epoch])


@pytest.mark.parametrize("workers", ["none", "one", "persistent"])
def test_a_stream_is_told_its_epoch(workers):
    model = run(lambda: DataLoader(EpochNumbers(), **WORKERS[workers]))
    assert [set(model.of_epoch(epoch)) for epoch in range(3)] == [{0}, {1}, {2}]


def test_a_hugging_face_stream_is_whole_again_after_the_resumed_epoch():
    make_loader = partial(loader, "hugging face stream", is_stateful=True)
    run(make_loader, save_at=8)
    resumed = run(make_loader, ckpt_path="saved.ckpt")
    assert [len(resumed.of_epoch(epoch)) for epoch in range(3)] == [8, 24, 24]


class Adjustable(Dataset):
    value, length = 0, 1

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.value


class AdjustableStream(IterableDataset):
    def __iter__(self):
        return iter([getattr(self, "value", 0)] * getattr(self, "length", 1))


@pytest.mark.parametrize("workers", ["none", "one"])
@pytest.mark.parametrize("kind", [Adjustable, AdjustableStream])
def test_the_first_epochs_start_hook_reaches_the_data(kind, workers):
    def adjust(trainer, module):
        data.value, data.length = 10 * (trainer.current_epoch + 1), 2

    data, hook = kind(), L.callbacks.LambdaCallback(on_train_epoch_start=adjust)
    model = run(lambda: DataLoader(data, **WORKERS[workers]), callbacks=[hook], max_epochs=2)
    assert [model.of_epoch(epoch) for epoch in range(2)] == [[10, 10], [20, 20]]


@pytest.mark.parametrize("workers", ["none", "one"])
def test_start_hooks_that_draw_random_numbers_get_lightnings(workers):
    def drawn_under(package):
        class Module(package.LightningModule):
            def on_train_epoch_start(self):
                drawn.append(torch.rand(()).item())

            def training_step(self, batch, batch_idx):
                drawn.append((batch.tolist(), torch.rand(()).item()))

            def configure_optimizers(self):
                return torch.optim.SGD([torch.zeros((), requires_grad=True)])

        drawn = []
        torch.manual_seed(0)
        flags = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        package.Trainer(accelerator="cpu", max_epochs=2, **flags).fit(Module(), loader("shuffled", workers))
        return drawn

    assert drawn_under(L) == drawn_under(lightning)


def test_a_save_before_the_first_batch_resumes_exactly():
    saver = L.callbacks.LambdaCallback(on_train_epoch_start=lambda trainer, _: trainer.save_checkpoint("start.ckpt"))
    unbroken = run(partial(loader, "shuffled"), callbacks=[saver], max_epochs=1)
    assert run(partial(loader, "shuffled"), seed=9, ckpt_path="start.ckpt", max_epochs=1).seen == unbroken.seen


@pytest.mark.long(but_for=["none", "in buckets-one"])
@pytest.mark.parametrize(("workers", "step"), [("none", 5), ("one", 3), ("persistent", 18)])
@pytest.mark.parametrize("order", ["in buckets", "in lazy buckets", "in eager order", "by weight"])
def test_a_stateful_loader_resumes_a_random_sampler_without_state(order, workers, step):
    make_loader = partial(loader, f"stateful data {order}", workers, is_stateful=True)
    unbroken = run(make_loader, save_at=step, max_epochs=2)
    assert run(make_loader, seed=9, ckpt_path="saved.ckpt", max_epochs=2).seen == unbroken.seen[step:]


@pytest.mark.parametrize("samples", [10, 1000])
def test_draws_with_replacement_go_on_under_another_batch_size(samples):
    def draws(size):
        return lambda: DataLoader(range(samples), size, sampler=RandomSampler(range(samples), True, 400))

    run(draws(2), save_at=50, max_epochs=1)
    with pytest.warns(UserWarning, match="batch size was 2 and is 4"):
        assert len(run(draws(4), ckpt_path="saved.ckpt", max_epochs=1, save_at=75).of_epoch(0)) == 300
    with pytest.warns(UserWarning, match="batch size was 4 and is 5"):
        assert len(run(draws(5), ckpt_path="saved.ckpt", max_epochs=1).of_epoch(0)) == 200


def everyones(model, epoch=0):
    return [
        sample
        for turn in zip(*model.trainer.strategy.ranks.all_gather_object(model.of_epoch(epoch)), strict=True)
        for sample in turn
    ]


@ranks(2)
def test_shares():
    join_ranks()
    assert everyones(run(partial(loader, "backwards"))) == SAMPLES[::-1]
    orders = [everyones(run(partial(loader, "shuffled"), seed=seed)) for seed in (1, 2, 1)]
    assert orders[0] == orders[2] != orders[1]

    def seeded(seed):
        return lambda: DataLoader(SAMPLES, shuffle=True, generator=torch.Generator().manual_seed(seed))

    assert everyones(run(seeded(1), seed=5)) == everyones(run(seeded(1), seed=6)) != everyones(run(seeded(2), seed=5))


@pytest.mark.parametrize(("accumulate", "applied", "steps"), [(1, 8.0, 2), (3, 4.0, 1)])
def test_a_batch_that_is_none_is_skipped(accumulate, applied, steps):
    trainer, data = kit.trainer(accumulate_grad_batches=accumulate), [*kit.batches(2), None, *kit.batches(6)]
    with pytest.warns(UserWarning, match="is None, so it is skipped"):
        trainer.fit(model := kit.OneWeight(), DataLoader(data, None))
    assert (model.applied, trainer.global_step) == (applied, steps)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@ranks(2)
def test_a_batch_that_is_none_on_one_rank_has_no_weight(strategy):
    join_ranks()
    trainer = kit.trainer(strategy=strategy, devices=2)
    data = [None, torch.ones(1) * 4] if trainer.global_rank else kit.batches(2, 6)
    trainer.fit(model := kit.OneWeight(), data)
    assert model.applied == 2 + 5


class Patchy(Stream):
    def __init__(self, *empty):
        super().__init__()
        self.empty = empty

    def __iter__(self):
        return iter([] if self.epoch in self.empty else [self.epoch])


@pytest.mark.parametrize("empty", [0, 1])
def test_a_stream_may_have_an_empty_epoch(empty):
    with pytest.warns(UserWarning, match=f"no batches in epoch {empty}"):
        model = run(lambda: DataLoader(Patchy(empty)))
    assert [epoch for epoch, *_ in model.seen] == [epoch for epoch in range(3) if epoch != empty]


@pytest.mark.parametrize("epochs", [3, -1])
def test_a_stream_that_stays_empty_is_an_error(epochs):
    with pytest.raises(MisconfigurationException, match="gives no batches"):
        kit.trainer(max_epochs=epochs).fit(Noting(lambda: DataLoader(Patchy(*range(99)))))


def test_combined_loaders_have_a_count_each():
    class Module(kit.OneWeight):
        def validation_step(self, batch, batch_idx):
            pass

    trainer = kit.trainer(limit_val_batches=4)
    trainer.validate(Module(), CombinedLoader([DataLoader(range(3)), DataLoader(range(5))], "max_size"))
    assert trainer.num_val_batches == [3, 4]
