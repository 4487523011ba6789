"""`load_weights` gives what `from_pretrained` does, and `save_weights` writes what `save_pretrained` would."""

import copy
import http.server
import os
import pickle
import shutil
import threading
from pathlib import Path

import checks
import of_transformers
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from strategy_kit import make_trainer, on_forked_ranks, whole
from torch import nn
from weights_kit import TOKENS, Tuned, assert_same, empty, own_batches, pretrained, read, trained_plainly, with_lora

import fulmen as L
from fulmen.commands.main import main
from fulmen.errors import CheckpointError, MisconfigurationException
from fulmen.plugins.io import weight_files

ARCHITECTURES = {each.name: each for each in of_transformers.ARCHITECTURES}


def assert_same_folder(found, expected):
    torch.testing.assert_close(checks.tensors_in(Path(found)), checks.tensors_in(Path(expected)), rtol=0, atol=0)
    assert checks.configs_in(Path(found)) == checks.configs_in(Path(expected))


def logits(model):
    return model.eval()(TOKENS[0]).logits.detach()


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3", "gpt_neox", "vit", "llava", "t5"])
def test_converted_names_go_in_and_come_out(name):
    source = checks.with_weights(ARCHITECTURES[name]).model
    source.save_pretrained("source")
    torch.manual_seed(5)
    model = ARCHITECTURES[name].build()
    L.load_weights(model, "source")
    assert_same(model, source, 0)
    L.save_weights(model, "out")
    assert_same_folder("out", "source")


def test_a_rank_reads_only_its_own_experts_and_the_command_exports_them(monkeypatch):
    checks.with_weights(ARCHITECTURES["mixtral"]).model.save_pretrained("source")
    names, reading = [], weight_files._Reader.read
    monkeypatch.setattr(
        weight_files._Reader, "read", lambda self, *call: names.append(call[0].name) or reading(self, *call)
    )

    def in_rank():
        trainer, module = empty("expert_parallel", 2, "source")
        trainer.fit(module, own_batches(trainer.strategy))
        experts = {int(name.split(".experts.")[1][0]) for name in names if ".experts." in name}
        assert experts == {2 * trainer.global_rank, 2 * trainer.global_rank + 1}
        trainer.save_checkpoint("run.ckpt")
        L.save_weights(module.lm, f"out-{trainer.global_rank}", max_file_size="20KB")  # rank zero's path counts
        module.lm.save_pretrained("by the library")

    on_forked_ranks(2, in_rank)
    assert main(["export", "run.ckpt", "exported"]) == 0
    assert_same_folder("exported", "by the library")
    assert_same(read("out-0"), read("by the library"), 0)
    assert not os.path.exists("out-1")


def test_a_path_that_differs_by_rank_under_ddp():
    source = pretrained("source")

    def in_rank():
        trainer, module = empty("ddp", 2, source)
        trainer.fit(module, own_batches(trainer.strategy))
        L.save_weights(module.lm, f"out-{trainer.global_rank}")
        assert_same(read("out-0"), module.lm, 0)

    on_forked_ranks(2, in_rank)


def test_an_old_bert_with_other_heads():
    config = ARCHITECTURES["bert"].build().config
    transformers.BertForPreTraining(config).save_pretrained("source")
    tensors = load_file("source/model.safetensors")
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): each.normal_()
        for name, each in tensors.items()
    }
    save_file(old, "source/model.safetensors", {"format": "pt"})
    for kind in (transformers.BertForMaskedLM, transformers.BertModel):
        L.load_weights(model := kind(config), "source")
        assert_same(model, expected := kind.from_pretrained("source"), 0)
        L.save_weights(model, f"out{kind.__name__}")
        expected.save_pretrained(f"expected{kind.__name__}")
        assert_same_folder(f"out{kind.__name__}", f"expected{kind.__name__}")
    with pytest.raises(CheckpointError, match=r"Missing from it: classifier.weight, classifier.bias\. .*`new`\.$"):
        L.load_weights(transformers.BertForSequenceClassification(config), "source")
    config.num_hidden_layers = 1
    for kind in (transformers.BertForMaskedLM, transformers.BertModel):
        with pytest.raises(CheckpointError, match=r"Not in the module: .*encoder\.layer\.1"):
            L.load_weights(kind(config), "source")


def test_the_sources_generation_config_comes_out_with_the_users_changes():
    source = pretrained("source")
    transformers.GenerationConfig(eos_token_id=[2, 7], do_sample=True, temperature=0.6).save_pretrained(source)
    L.save_weights(Tuned(source).lm, "out")
    assert (
        checks.configs_in(Path("out"))["generation_config.json"]
        == checks.configs_in(Path(source))["generation_config.json"]
    )
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(source))
    model.generation_config.max_new_tokens = 3
    L.load_weights(model, source)
    assert (model.generation_config.max_new_tokens, model.generation_config.eos_token_id) == (3, [2, 7])


def edit(lm, how):
    if how == "resize":
        lm.resize_token_embeddings(41)
        lm.get_input_embeddings().weight.data[37:] = torch.linspace(0, 1, 16)
        lm.get_output_embeddings().weight.data[37:] = torch.linspace(0, 1, 16)
    elif how == "row":
        with torch.no_grad():
            lm.model.embed_tokens.weight[3] = lm.model.embed_tokens.weight.mean(0) + torch.ones(16)
    elif how == "zero":
        nn.init.zeros_(lm.model.layers[0].mlp.down_proj.weight)
        lm.model.layers[1].mlp.up_proj.weight.data.mul_(0.5)
    elif how == "assign":
        lm.model.norm.weight = nn.Parameter(torch.full((16,), 2.0))
        lm.model.layers[1].mlp.up_proj.weight = lm.model.layers[0].mlp.up_proj.weight
    elif how == "load":
        lm.model.norm.load_state_dict({"weight": torch.full((16,), 3.0)})
    else:
        config = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[3, 5])
        lm = peft.get_peft_model(lm, config)
        for name, parameter in lm.named_parameters():
            if "lora_" in name:  # their first values are random
                parameter.requires_grad_(False)
    return lm


class Edited(Tuned):
    def __init__(self, source, how):
        super().__init__(source)
        self.lm = edit(self.lm, how) if how else self.lm


def test_what_is_changed_after_loading_an_empty_model_lasts():
    sources = [pretrained("tied"), pretrained("untied", tied=False)]

    def in_rank():
        for turn, how in enumerate(["resize", "resize", "row", "zero", "assign", "load", "trainable tokens"]):
            source = sources[turn % 2]
            expected = trained_plainly(edit(read(source), how))
            for is_in_block in (True, False):
                trainer, module = empty("fsdp", 2, source, how if is_in_block else None, kind=Edited)
                if not is_in_block:
                    module = pickle.loads(pickle.dumps(copy.deepcopy(module)))
                    module.lm = edit(module.lm, how)
                assert module.lm.get_decoder().layers[1].self_attn.k_proj.weight.is_meta
                trainer.fit(module, own_batches(trainer.strategy))
                found = whole(module.lm.state_dict())
                wanted = {key: each for key, each in expected.state_dict().items() if "lora_A" not in key}
                torch.testing.assert_close(
                    {key: found[key] for key in wanted},
                    wanted,
                    rtol=0,
                    atol=2e-5,
                    msg=lambda text, how=how: f"{how}: {text}",
                )

    on_forked_ranks(2, in_rank)


def perturbed(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


ADAPTERS = {
    "new tokens": {},
    "new tokens that are trained": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "trainable tokens": {"trainable_token_indices": [37, 38]},
    "an unfrozen norm": {},
    "on embeddings": {"target_modules": ["embed_tokens", "q_proj"]},
    "on the head": {"target_modules": ["lm_head"]},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("case", ADAPTERS)
def test_an_adapter_and_its_merge_give_the_trained_models_outputs(case, tied):
    def base(seed):
        torch.manual_seed(seed)
        model = Tuned(source).lm if seed else read(source)
        if "tokens" in case:
            model.resize_token_embeddings(40, mean_resizing=False)
        return model

    source = pretrained("source", tied=tied)
    config = peft.LoraConfig(**{"target_modules": ["q_proj"]} | ADAPTERS[case])
    model = peft.get_peft_model(base(int(tied)), copy.deepcopy(config))
    model.model.model.norm.requires_grad_(case == "an unfrozen norm")
    expected = logits(perturbed(model))
    L.save_weights(model, "adapter")
    L.save_weights(model, "merged", merge=True)
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(base(2), "adapter")), expected)
    torch.testing.assert_close(logits(read("merged")), expected, rtol=0, atol=1e-5)

    model.save_pretrained("by peft")
    for folder in ("adapter",) if case == "an unfrozen norm" else ("adapter", "by peft"):
        L.load_weights(again := peft.get_peft_model(base(3), copy.deepcopy(config)), folder)
        torch.testing.assert_close(logits(again), expected)


def test_lora_on_packed_experts_is_merged():
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["gate_up_proj", "experts.down_proj"])
    for name in ("mixtral", "gpt_oss"):
        model = perturbed(peft.get_peft_model(ARCHITECTURES[name].build(), copy.deepcopy(config)))
        L.save_weights(model, name, merge=True)
        assert_same(read(name), model.merge_and_unload(), 1e-6)


def test_an_adapter_with_another_alpha_is_refused():
    source = pretrained("source")
    L.save_weights(with_lora(read(source), lora_alpha=32), "adapter")
    with pytest.raises(CheckpointError, match="lora_alpha=32, but the model's adapter has 2"):
        L.load_weights(with_lora(read(source), lora_alpha=2), "adapter")


def test_an_export_harms_neither_a_base_nor_the_users_files():
    source = pretrained("source")
    for model in (Tuned(source).lm, read(source)):
        with pytest.raises(MisconfigurationException, match="holds the base of this model"):
            L.save_weights(with_lora(model), source, merge=True)
    backup = Path(source, "model-00001-of-00002-backup.safetensors")
    backup.write_text("mine")
    L.save_weights(read(source), source)
    assert backup.read_text() == "mine"
    assert [file.name for file in Path(source).glob("model*") if file != backup] == ["model.safetensors"]

    os.mkdir("project")
    Path("project/config.json").write_text('{"lr": 0.1}')
    with pytest.raises(MisconfigurationException, match=r"config\.json that is not a model's"):
        L.save_weights(read(source), "project")
    assert os.listdir("project") == ["config.json"]


@pytest.mark.parametrize(("old_size", "new_size"), [("8KB", "1GB"), ("1GB", "8KB"), ("8KB", "8KB")])
def test_a_kill_at_any_point_leaves_the_old_model_or_the_new(old_size, new_size, monkeypatch):
    old, new = read(pretrained("old")), read(pretrained("new", seed=1, words=41))
    L.save_weights(old, "out", max_file_size=old_size)
    Path("out/notes.txt").write_text("mine")
    snapshots = []

    def noting(function):
        def after(*args, **kwargs):
            function(*args, **kwargs)
            snapshots.append(shutil.copytree("out", f"snapshot{len(snapshots)}", symlinks=True))

        return after

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, noting(getattr(os, name)))
        L.save_weights(new, "out", max_file_size=new_size)
    models = [read(folder) for folder in snapshots]
    for model in models:
        assert_same(model, old if model.config.vocab_size == 37 else new, 0)
    assert {model.config.vocab_size for model in models} == {37, 41}

    for folder in ("out", snapshots[len(snapshots) // 3], snapshots[len(snapshots) // 2]):
        L.save_weights(new, folder)
        assert sorted(os.listdir(folder)) == ["config.json", "generation_config.json", "model.safetensors", "notes.txt"]
        assert not any(file.is_symlink() for file in Path(folder).iterdir())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn])
def test_values_that_a_dtype_cannot_hold_are_an_error(dtype):
    large = nn.Linear(2, 2)
    large.weight.data[0, 0] = 1e5
    with pytest.raises(MisconfigurationException, match="weight has values too large"):
        L.save_weights(large, "narrow", dtype=dtype)
    L.save_weights(large, "wide")
    with pytest.raises(CheckpointError, match="weight has values too large"):
        L.load_weights(nn.Linear(2, 2).to(dtype), "wide")


def test_float8_without_its_scale_is_an_error():
    save_file(
        {"0.weight": torch.ones(2, 2).to(torch.float8_e4m3fn), "0.weight_scale_inv": torch.ones(1)}, "w.safetensors"
    )
    with pytest.raises(CheckpointError, match=r"wrong without 0\.weight_scale_inv"):
        L.load_weights(nn.Sequential(nn.Linear(2, 2, bias=False)), "w.safetensors", unused="*scale*")


def test_many_tensors_open_their_file_a_few_times(monkeypatch):
    L.save_weights(nn.ParameterList(torch.ones(3) for _ in range(500)), "many")
    opened, opening = [], weight_files._opened
    monkeypatch.setattr(weight_files, "_opened", lambda path: opened.append(path) or opening(path))
    L.load_weights(module := nn.ParameterList(torch.zeros(3) for _ in range(500)), "many")
    assert len(opened) == 2
    assert all(each.all() for each in module)


def test_a_diffusers_model_comes_out_for_from_pretrained():
    import of_diffusers

    model = of_diffusers.autoencoder()
    model.save_pretrained("pipeline/vae")
    L.load_weights(other := of_diffusers.autoencoder(), "pipeline", subfolder="vae")
    L.save_weights(other, "out", max_file_size="200KB")
    assert_same(type(model).from_pretrained("out"), model, 0)


@pytest.fixture
def hub(monkeypatch):
    """A hub on this machine that answers every request with `status`."""
    import huggingface_hub

    class Answering(http.server.BaseHTTPRequestHandler):
        status = 500

        def do_HEAD(self):
            self.send_error(self.status)

        def log_message(self, *_):
            pass

    server = http.server.HTTPServer(("127.0.0.1", 0), Answering)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    download = huggingface_hub.hf_hub_download
    options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        lambda *a, **k: download(*a, **k, **options, cache_dir=os.environ.get("TEST_CACHE", "cache")),
    )
    yield Answering
    server.shutdown()


def test_the_hubs_refusal_is_named(hub):
    hub.status = 403
    with pytest.raises(FileNotFoundError, match="403"):
        L.load_weights(nn.Linear(2, 2), "someone/model")


def test_ranks_whose_caches_differ_take_rank_zeros_revision(hub):
    hub.status = 403
    commits = ["a" * 40, "b" * 40]
    for rank, commit in enumerate(commits):
        repository = Path(f"cache{rank}/models--someone--model")
        for seed, each in enumerate(commits[: rank + 1]):
            L.save_weights(read(pretrained(f"source{seed}", seed=seed)), repository / "snapshots" / each)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)

    def in_rank():
        trainer = make_trainer("fsdp", 2)
        os.environ["TEST_CACHE"] = f"cache{trainer.global_rank}"
        with trainer.init_module(empty_init=True):
            module = Tuned("source0")
            L.load_weights(module.lm, "someone/model")
        trainer.fit(module, own_batches(trainer.strategy))
        return whole(module.lm.state_dict())

    expected = trained_plainly(read("source0")).state_dict()
    torch.testing.assert_close(on_forked_ranks(2, in_rank), expected, rtol=0, atol=2e-5)
