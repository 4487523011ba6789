"""Data sources of many kinds over the samples 0 to 23, and a run that notes what each rank was given."""

import json
import os
from pathlib import Path

import kit
import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)
from torchdata.stateful_dataloader import StatefulDataLoader

import fulmen as L
from fulmen.utilities import CombinedLoader

COUNT, BATCH = 24, 2
SAMPLES = list(range(COUNT))


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


class Stream(IterableDataset):
    """It splits itself over ranks and workers, and its order follows from the epoch."""

    def __init__(self):
        self.epoch, (self.rank, self.ranks) = 0, place()

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = torch.randperm(COUNT, generator=torch.Generator().manual_seed(self.epoch)).tolist()
        own, worker = order[self.rank :: self.ranks], get_worker_info()
        return iter(own[worker.id :: worker.num_workers] if worker else own)


class Stateful(list):
    """A map-style data set with state for a StatefulDataLoader to save."""

    def state_dict(self):
        return {"length": len(self)}

    def load_state_dict(self, state):
        assert state == self.state_dict()


class Buckets:
    """A batch sampler that makes its batches once, and shuffles them in each pass."""

    def __init__(self):
        self.batches = [SAMPLES[start : start + BATCH] for start in range(0, COUNT, BATCH)]

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return (self.batches[index] for index in torch.randperm(len(self)).tolist())


class LazyBuckets(Buckets):
    """It shuffles when its first batch is asked for, and draws again for each batch."""

    def __iter__(self):
        for batch in super().__iter__():
            yield batch[::-1] if torch.rand(()) < 0.5 else batch


class EagerOrder(list):
    """A sampler that shuffles as soon as its iterator is made."""

    def __iter__(self):
        return iter(torch.randperm(len(self)).tolist())


def values(rows):
    return torch.tensor([row["x"] for row in rows])


def hugging_face(streaming):
    import datasets
    from datasets.distributed import split_dataset_by_node

    files = [Path(f"rank{place()[0]}-{shard}.jsonl") for shard in range(4)]
    for shard, file in enumerate(files):
        file.write_text("".join(json.dumps({"x": x}) + "\n" for x in SAMPLES[shard::4]))
    kind = datasets.IterableDataset if streaming else datasets.Dataset
    datasets.disable_progress_bars()
    data = kind.from_generator(
        read_lines, gen_kwargs={"files": list(map(str, files))}, **{} if streaming else {"cache_dir": "cache"}
    )
    return split_dataset_by_node(data, *place()) if streaming else data


def read_lines(files):
    for file in files:
        yield from map(json.loads, Path(file).read_text().splitlines())


def own_generator():
    return torch.Generator().manual_seed(7 + place()[0])


def each_once(**generator):
    return WeightedRandomSampler(torch.arange(1.0, COUNT + 1), COUNT, replacement=False, **generator)


SOURCES = {
    "in order": lambda: {"dataset": SAMPLES},
    "shuffled": lambda: {"dataset": SAMPLES, "shuffle": True},
    "own generator": lambda: {"dataset": SAMPLES, "shuffle": True, "generator": own_generator()},
    "backwards": lambda: {"dataset": SAMPLES, "sampler": SAMPLES[::-1]},
    "subset sampler": lambda: {"dataset": SAMPLES, "sampler": SubsetRandomSampler(SAMPLES, own_generator())},
    "weighted": lambda: {"dataset": SAMPLES, "sampler": each_once()},
    "weighted with a generator": lambda: {"dataset": SAMPLES, "sampler": each_once(generator=own_generator())},
    "distributed sampler": lambda: {"dataset": SAMPLES, "sampler": DistributedSampler(SAMPLES, *place()[::-1])},
    "batch sampler": lambda: {"dataset": SAMPLES, "batch_sampler": BatchSampler(RandomSampler(SAMPLES), BATCH, False)},
    "buckets": lambda: {"dataset": SAMPLES, "batch_sampler": Buckets()},
    "stateful data": lambda: {"dataset": Stateful(SAMPLES), "shuffle": True},
    "stateful data in buckets": lambda: {"dataset": Stateful(SAMPLES), "batch_sampler": Buckets()},
    "stateful data in lazy buckets": lambda: {"dataset": Stateful(SAMPLES), "batch_sampler": LazyBuckets()},
    "stateful data in eager order": lambda: {"dataset": Stateful(SAMPLES), "sampler": EagerOrder(SAMPLES)},
    "stateful data by weight": lambda: {"dataset": Stateful(SAMPLES), "sampler": each_once()},
    "stream": lambda: {"dataset": Stream()},
    "hugging face": lambda: {"dataset": hugging_face(False), "shuffle": True, "collate_fn": values},
    "hugging face stream": lambda: {"dataset": hugging_face(True), "collate_fn": values},
}
WORKERS = {
    "none": {},
    "one": {"num_workers": 1, "multiprocessing_context": "fork"},
    "two": {"num_workers": 2, "multiprocessing_context": "fork"},
    "persistent": {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True},
}


def loader(source, workers="none", is_stateful=False, combined=None):
    arguments = SOURCES[source]() | WORKERS[workers]
    arguments |= {} if "batch_sampler" in arguments else {"batch_size": BATCH}
    main = (StatefulDataLoader if is_stateful else DataLoader)(**arguments)
    if combined is None:
        return main
    other = DataLoader(range(100, 100 + {"shorter": 8, "longer": 2 * COUNT}[combined]), BATCH, shuffle=True)
    return CombinedLoader([main, other], "max_size_cycle")


class Noting(L.LightningModule):
    """`seen` has this rank's batches, each after its epoch and with a random number of the step's."""

    def __init__(self, make_loader=None):
        super().__init__()
        self.weight, self.make_loader, self.seen = torch.nn.Parameter(torch.zeros(())), make_loader, []

    def train_dataloader(self):
        return self.make_loader()

    def training_step(self, batch, batch_idx):
        parts = [part.tolist() for part in (batch if isinstance(batch, list) else [batch])]
        self.seen.append((self.current_epoch, parts, torch.rand(()).item()))
        return self.weight * 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def of_epoch(self, epoch):
        return [sample for at, (first, *_), _ in self.seen if at == epoch for sample in first]


def run(make_loader, seed=0, ckpt_path=None, save_at=None, **flags):
    """Train in this process, as one of the ranks if there are any. `save_at` writes `saved.ckpt` after that step."""
    torch.manual_seed(seed + place()[0])
    saver = SaveAt(save_at)
    ranks = {"strategy": "ddp", "devices": place()[1]} if place()[1] > 1 else {}
    trainer = kit.trainer(**{"max_epochs": 3, "callbacks": [saver], **ranks, **flags})
    trainer.fit(model := Noting(make_loader), ckpt_path=ckpt_path)
    return model


class SaveAt(L.callbacks.Checkpoint):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            trainer.save_checkpoint("saved.ckpt")


def join_ranks():
    """So that `place` knows the ranks before the first Trainer."""
    from fulmen.strategies import build_strategy

    build_strategy("cpu", "ddp", int(os.environ["WORLD_SIZE"])).setup_environment()
