"""Weights in and out of modules that know nothing of Hugging Face."""

import copy
import json
import os
import random
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from strategy_kit import Net, assert_same_weights, batches_for, make_trainer, plain_loop, ranks, whole
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import fulmen as L
from fulmen.distributed import rendezvous
from fulmen.errors import CheckpointError, MisconfigurationException
from fulmen.strategies import build_strategy
from fulmen.weights.checksums import checksums


def in_folder(folder):
    """What a reader finds that goes by the single file, and else by the index."""
    if (single := Path(folder, "model.safetensors")).exists():
        return load_file(single)
    places = json.loads(Path(folder, "model.safetensors.index.json").read_text())["weight_map"]
    return {name: load_file(Path(folder, file))[name] for name, file in places.items()}


@ranks(4)
def test_property_any_placement_is_read_written_and_summed_by_shares():
    (strategy := build_strategy("cpu", "ddp", 4)).setup_environment()
    meshes = [init_device_mesh("cpu", shape) for shape in ((4,), (2, 2))]
    draw = random.Random(int(os.environ.get("FULMEN_SEED", 0)))
    for number in range(4 * int(os.environ.get("FULMEN_DRAWS", 1))):
        torch.manual_seed(number)
        values, module = {}, nn.ParameterDict()
        for name in "abcdef":
            shape = [draw.randint(1, 7) for _ in range(draw.randint(0, 3))]
            values[name] = torch.randn(shape).to(draw.choice([torch.float32, torch.bfloat16, torch.float64]))
            mesh, choices = draw.choice(meshes), [Replicate(), *map(Shard, range(len(shape)))]
            placements = [draw.choice(choices) for _ in range(mesh.ndim)]
            module[name] = nn.Parameter(distribute_tensor(torch.zeros(shape), mesh, placements))
        strategy.ranks.on_rank_zero(lambda: save_file(values, "in.safetensors"))  # noqa: B023
        L.load_weights(module, "in.safetensors")
        expected = {name: value.float() for name, value in values.items()}
        torch.testing.assert_close(whole(module.state_dict()), expected, rtol=0, atol=0)
        L.save_weights(module, "out", max_file_size=draw.choice([1, 200, 10**6]))
        torch.testing.assert_close(in_folder("out"), expected, rtol=0, atol=0)
        assert checksums(dict(module), strategy.ranks.all_gather_object) == checksums(expected)


def test_checksums_tell_values_and_their_order():
    values = torch.randn(4400, 1000, generator=torch.Generator().manual_seed(0))
    nudged = values.clone()
    nudged[-1, -1] = nudged[-1, -1].nextafter(torch.tensor(9.0))
    variants = [values, nudged, -values, values.flip(0), values.flip(1), values.roll(4194, 0)]
    assert len({checksums({"": each})[""] for each in variants}) == len(variants)
    assert checksums({"": values.T.contiguous().T}) == checksums({"": values})


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64, torch.bool])
def test_checksums_are_the_same_on_a_gpu(dtype):
    values = {str(shape): torch.randn(shape).to(dtype) for shape in ((), (5,), (3, 7), (2, 3, 4))}
    assert checksums({name: each.cuda() for name, each in values.items()}) == checksums(values)


class Tables(nn.Module):
    """Its constructor computes buffers that no file holds, in several ways."""

    def __init__(self):
        super().__init__()
        self.weight, self.gain = nn.Parameter(torch.randn(5, 4) * 3), nn.Parameter(torch.tensor(2.0))
        waves = torch.zeros(5, 4)
        waves[:, ::2] = torch.arange(5.0, device=self.weight.device)[:, None].sin()
        self.register_buffer("waves", waves[None], persistent=False)
        self.register_buffer("mask", torch.ones(4, 4, dtype=torch.bool).tril(), persistent=False)
        self.mask.fill_diagonal_(False)
        self.register_buffer("scale", nn.init.constant_(torch.empty(2), 0.5) * torch.tensor([1, 3]), persistent=False)
        self.register_buffer("seen", torch.randint(9, (3,)))
        self.order = torch.arange(4).flip(0)


def tables():
    return nn.Sequential(first := Tables(), copy.deepcopy(first))


@ranks(2)
def test_buffers_that_no_file_holds_are_as_in_an_ordinary_build():
    torch.manual_seed(0)
    expected = tables()
    for name in ("fsdp", "ddp"):
        (strategy := build_strategy("cpu", name, 2)).setup_environment()
        L.save_weights(expected, "source")
        with strategy.tensor_init_context(empty_init=True):
            module = tables()
        L.load_weights(module, "source")
        assert module[0].weight.is_meta == (name == "fsdp")
        strategy.place(module)
        assert_same_weights(module, expected.state_dict(), 0)
        torch.testing.assert_close(dict(module.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)
        assert module[1].order.tolist() == [3, 2, 1, 0]
        strategy.teardown()

    with torch.device("meta"):
        module = tables()
    L.load_weights(module, "source")
    (strategy := build_strategy("cpu", "fsdp", 2)).setup_environment()
    with pytest.raises(MisconfigurationException, match=r"0.waves is on the meta device, and nothing gave it values"):
        strategy.place(module)


class Exporting(Net):
    def on_train_batch_end(self, *_):
        L.save_weights(self, "latest", max_file_size=300)


@ranks(2)
def test_saving_in_a_hook_and_on_too_few_ranks():
    rendezvous.PATIENCE_SECONDS = 0.2
    trainer = make_trainer("fsdp", 2)
    with trainer.init_module(empty_init=True):
        model = Exporting()
    with pytest.raises(MisconfigurationException, match=r"first\.weight has no values yet"):
        L.save_weights(model, "early")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rendezvous, "PATIENCE_SECONDS", 20)
        save_file(Net(seed=1).state_dict(), source := f"{trainer.global_rank}.safetensors")
        L.load_weights(model, source)
        trainer.fit(model, batches_for(trainer))
        torch.testing.assert_close(in_folder("latest"), dict(plain_loop(Net(seed=1))))
        with pytest.raises(MisconfigurationException, match="is a file"):  # rank zero's error, on both
            L.save_weights(model, "0.safetensors")
    if dist.get_rank() == 0:
        with pytest.raises(MisconfigurationException, match="Not all ranks called save_weights"):
            L.save_weights(model, "alone")
        L.save_weights(Net(), "whole")
        assert_same_weights(Net(), in_folder("whole"), 0)


@pytest.mark.parametrize(("before", "after"), [(300, 300), (300, 10**6), (10**6, 300), (10**6, 10**6), (None, 300)])
def test_wherever_a_save_stops_the_folder_holds_the_old_or_the_new_weights(before, after, monkeypatch):
    old, new = Net(seed=1).state_dict(), Net(seed=2).state_dict()
    if before:
        L.save_weights(Net(seed=1), "out", max_file_size=before)
        Path("out/tokenizer.json").write_text("{}")
    seen = []

    def watched(change):
        def change_and_look(*args, **kwargs):
            change(*args, **kwargs)
            found = in_folder("out")
            seen.extend(each is new for each in (old, new) if all(torch.equal(found[key], each[key]) for key in each))
            calls.append(change)

        return change_and_look

    calls = []
    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "remove"):
            patch.setattr(os, name, watched(getattr(os, name)))
        L.save_weights(Net(seed=2), "out", max_file_size=after)
    assert len(seen) == len(calls) and seen == sorted(seen) and seen[-1]
    stored = [name for file in Path("out").glob("*.safetensors") for name in load_file(file)]
    assert sorted(stored) == sorted(new) and Path("out/tokenizer.json").exists() == bool(before)
    assert not list(Path().rglob(".*"))


def test_a_save_that_fails_leaves_nothing():
    (model := Net()).head.bias.data.fill_(1e6)
    with pytest.raises(MisconfigurationException, match=r"head\.bias has values too large"):
        L.save_weights(model, "out", dtype=torch.float16, max_file_size=100)
    for options in ({"dtype": "bf16"}, {"max_file_size": 0}, {"max_file_size": "big"}):
        with pytest.raises(MisconfigurationException, match=f"{next(iter(options))}=.* is not valid"):
            L.save_weights(model, "out", **options)
    assert not os.listdir()


def test_a_mismatch_names_every_kind_of_fault_and_loads_nothing():
    state = Net(seed=1).state_dict() | {"spare": torch.ones(1), "head.weight": torch.ones(2, 7)}
    state["head.bias"] = torch.ones(1, dtype=torch.int8)
    del state["first.bias"]
    save_file(state, "w.safetensors")
    expected = (
        r"(?s)Missing from it: first.bias.*module: spare.*head.weight has the shape \(2, 7\).*bias holds integers"
    )
    with pytest.raises(CheckpointError, match=expected):
        L.load_weights(model := Net(), "w.safetensors")
    assert_same_weights(model, Net().state_dict(), 0)

    with pytest.raises(MisconfigurationException, match="new='haed' matches nothing"):
        L.load_weights(model, "w.safetensors", new="haed")
    L.load_weights(model, "w.safetensors", new=["head", "f*.bias"], unused="spare")
    own = {name: value for name, value in Net().state_dict().items() if name.startswith(("head", "first.b"))}
    assert_same_weights(model, Net(seed=1).state_dict() | own, 0)

    L.save_weights(torch.compile(Net(seed=3)), "out")
    L.load_weights(outer := nn.Sequential(Net()), "out", rename="0.{}".format)
    assert_same_weights(outer[0], Net(seed=3).state_dict(), 0)


def test_tied_weights_need_one_value():
    def tied():
        model = Net()
        model.blocks[1].up.weight = model.blocks[0].up.weight
        return model

    L.save_weights(Net(), "untied")
    with pytest.raises(CheckpointError, match=r"blocks.0.up.weight and blocks.1.up.weight differ there"):
        L.load_weights(tied(), "untied")
    with pytest.raises(MisconfigurationException, match=r"blocks.1.up.weight is in `new`, but is tied"):
        L.load_weights(tied(), "untied", new="blocks.1")
    save_file({name: value + 1 for name, value in tied().state_dict().items()}, "twice.safetensors")
    L.load_weights(model := tied(), "twice.safetensors")
    assert_same_weights(model, load_file("twice.safetensors"), 0)
    assert model.blocks[1].up.weight is model.blocks[0].up.weight


def test_damaged_and_absent_files_are_named():
    L.save_weights(Net(), "out", max_file_size=1000)
    first, *_, last = sorted(Path("out").glob("*.safetensors"))
    os.truncate(last, last.stat().st_size - 1)
    with pytest.raises(CheckpointError, match=f"{last.name} is cut short"):
        L.load_weights(Net(), "out")
    first.unlink()
    with pytest.raises(FileNotFoundError, match=f"{first.name} is missing"):
        L.load_weights(Net(), "out")
    for text, message in (("{", "cut short"), ('{"weight_map": {"a": "../b.safetensors"}}', "beside it")):
        Path("out/model.safetensors.index.json").write_text(text)
        with pytest.raises(CheckpointError, match=message):
            L.load_weights(Net(), "out")
    for source, message in (("./absent", "no weights at"), (".", "holds no .safetensors file")):
        with pytest.raises(FileNotFoundError, match=message):
            L.load_weights(Net(), source)


def test_a_hub_name_is_found_in_the_hubs_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    Path("models--some--net/refs").mkdir(parents=True)
    for seed, revision in enumerate(("main", "v2"), 1):
        Path("models--some--net/refs", revision).write_text(commit := str(seed) * 40)
        L.save_weights(Net(seed=seed), f"models--some--net/snapshots/{commit}", max_file_size=300)
    for seed, revision in enumerate((None, "v2"), 1):
        L.load_weights(model := Net(), "some/net", revision=revision)
        assert_same_weights(model, Net(seed=seed).state_dict(), 0)
    with pytest.raises(FileNotFoundError, match="some/other is no local file or folder"):
        L.load_weights(Net(), "some/other")
