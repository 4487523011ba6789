"""Batches that are indexed whole are those that torch's loader stacks from samples."""

import contextlib
from unittest import mock

import kit
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate, random_split
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from fulmen import Fabric
from fulmen.data.source import END, Source
from fulmen.strategies import SingleDeviceStrategy

COUNT = 7


@contextlib.contextmanager
def counting_usual_fetches():
    with mock.patch.object(_MapDatasetFetcher, "fetch", autospec=True, side_effect=_MapDatasetFetcher.fetch) as fetch:
        yield fetch


def compare(loader):
    """Returns how many of the batches were fetched sample by sample."""
    torch.manual_seed(0)
    expected, drawn = list(loader), torch.rand(())
    torch.manual_seed(0)
    (source := Source(loader, True, SingleDeviceStrategy())).open()
    with counting_usual_fetches() as usual:
        found = [source.fetch() for _ in expected]
        assert source.fetch() is END and torch.rand(()) == drawn
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)
    assert repr(found) == repr(expected)  # also classes and gradients
    return usual.call_count


@st.composite
def tensors(draw):
    shape = [COUNT, *draw(st.lists(st.integers(1, 3), max_size=4))]
    order = draw(st.permutations(range(len(shape))) | st.just(range(len(shape))))
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.uint16, torch.cfloat]))
    values = torch.arange(np.prod(shape)).remainder(11).to(dtype).reshape([shape[dim] for dim in order])
    return values.permute(np.argsort(order).tolist())


@st.composite
def data_sets(draw):
    dataset = draw(tensors() | st.lists(tensors(), min_size=1, max_size=3).map(lambda each: TensorDataset(*each)))
    for kind in draw(st.lists(st.sampled_from([list, tuple, np.array, torch.tensor]), max_size=2)):
        lowest = draw(st.sampled_from([0, 0, -len(dataset)]))
        dataset = Subset(dataset, kind(draw(st.lists(st.integers(lowest, len(dataset) - 1), min_size=1, max_size=9))))
    return dataset


@settings(max_examples=150)
@given(data_sets(), st.integers(1, 8), st.booleans(), st.booleans())
def test_property_batches_have_the_same_bits_and_strides(dataset, size, shuffles, drops):
    compare(DataLoader(dataset, size, shuffles, drop_last=drops))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_and_their_subsets_are_indexed_whole(device):
    rows = kit.rows(COUNT).to(device)
    both = TensorDataset(rows[:, :4], rows[:, 4].long(), rows.reshape(COUNT, 1, 5, 1))
    subsets = (
        random_split(both, [5, 2])[0],
        Subset(Subset(rows, np.arange(1, 6)), range(3)),
        Subset(both, torch.arange(4)),
    )
    for dataset in (rows, both, *subsets):
        assert compare(DataLoader(dataset, 3, shuffle=True)) == 0


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return [2 * each for each in super().__getitem__(index)]


class OwnLoader(DataLoader):
    pass


def test_any_doubt_takes_the_usual_way(monkeypatch):
    rows, patched = kit.rows(COUNT), TensorDataset(kit.rows(COUNT))
    patched.__getitems__ = lambda indices: [-rows[index] for index in indices]
    for loader in (
        DataLoader(Doubled(rows), COUNT),
        DataLoader(Subset(Doubled(rows), [1, 2]), COUNT),
        DataLoader(Subset(patched, [1, 2]), COUNT),
        DataLoader(rows.clone().requires_grad_(), COUNT),
        DataLoader(rows, COUNT, collate_fn=lambda samples: -default_collate(samples)),
        DataLoader(rows, None, sampler=[[0, 1]]),
        DataLoader(rows, batch_sampler=[[[0, 1], [2, 3]]]),
        OwnLoader(rows, COUNT),
    ):
        assert compare(loader) == 1
    with mock.patch.dict(default_collate_fn_map, {torch.Tensor: lambda samples, **_: torch.cat(samples)}):
        assert compare(DataLoader(rows, COUNT)) == 1
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda self, index: -self.tensors[0][index])
    assert compare(DataLoader(TensorDataset(rows), COUNT)) == 1


@pytest.mark.parametrize("indices", [[0, COUNT], [-COUNT - 1]])
def test_a_bad_index_raises_torchs_error(indices):
    with pytest.raises(IndexError, match="out of bounds for dimension 0 with size 7"):
        kit.trainer().fit(kit.OneWeight(), DataLoader(Subset(kit.rows(COUNT), indices), 2))


def test_changes_between_steps_are_seen_and_batches_are_copies():
    subset, seen = Subset(TensorDataset(torch.arange(10.0)), list(range(10))), []
    changes = [
        lambda: subset.dataset.tensors[0].add_(10),
        lambda: subset.indices.reverse(),
        lambda: setattr(subset.dataset, "tensors", (-subset.dataset.tensors[0],)),
        lambda: setattr(subset, "dataset", Doubled(*subset.dataset.tensors)),
        lambda: None,
    ]

    class Changing(kit.OneWeight):
        def training_step(self, batch, batch_idx):
            seen.append(batch[0].tolist())
            batch[0].zero_()
            changes[batch_idx]()

    with counting_usual_fetches() as usual:
        kit.trainer().fit(Changing(), DataLoader(subset, 2))
    assert seen == [[0, 1], [12, 13], [15, 14], [-13, -12], [-22, -20]] and usual.call_count == 1


def test_fabric_indexes_whole_batches_too():
    loader = DataLoader(random_split(TensorDataset(kit.rows(COUNT)), [5, 2])[0], 2, shuffle=True)
    torch.manual_seed(0)
    expected = list(loader)
    torch.manual_seed(0)
    with counting_usual_fetches() as usual:
        found = list(Fabric(accelerator="cpu").setup_dataloaders(loader))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not usual.called
