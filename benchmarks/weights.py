"""Memory around pretrained weights, on CPU ranks over gloo. Linux only.

    python benchmarks/weights.py [files] [estimates]

Files: how much the resident memory of each of 4 ranks grows while a Llama of 0.5 GB is loaded and exported under FSDP.
Estimates: `estimate` against the growth of resident memory in real runs, and what an estimate for a 7B model costs.
"""

import argparse
import ctypes
import logging
import re
import resource
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

import fulmen as L
from fulmen.plugins import LightningEnvironment
from fulmen.strategies.launchers.spawn import SpawnLauncher

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False, "enable_checkpointing": False}
GROWTH_TARGET, ERROR_TARGET = 0.40, 0.10
M_MMAP_THRESHOLD, M_PERTURB = -3, -6


def sizes(width, layers, words):
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size")
    return dict(zip(names, (width, width * 11 // 4, width // 64, layers, words), strict=True))


TINY, SMALL, HALF_A_GB, SEVEN_B = sizes(64, 2, 64), sizes(512, 8, 8000), sizes(1024, 9, 6000), {}


class Llama(L.LightningModule):
    def __init__(self, config, source=None):
        super().__init__()
        self.lm = LlamaForCausalLM(LlamaConfig(**config))
        if source:
            L.load_weights(self.lm, source)

    def training_step(self, tokens, batch_idx):
        return self.lm(tokens, labels=tokens, use_cache=False).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def resident(name="VmRSS"):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")
    return resident()


def on_ranks(count, function, *args):
    environment = LightningEnvironment()
    environment.set_world_size(count)
    return SpawnLauncher("fork", count, environment).launch(function, *args)


def trainer_for(strategy, devices, **flags):
    return L.Trainer(
        accelerator="cpu", strategy=strategy, devices=devices, use_distributed_sampler=False, **QUIET, **flags
    )


def write_source(config, folder):
    L.save_weights(Llama(config).lm, folder, max_file_size="200MB")


def load_and_export(config, folder):
    """The most that any rank grows by while loading, while exporting, and over both."""
    trainer, start = trainer_for("fsdp", 4, max_steps=0), reset_peak()
    with trainer.init_module(empty_init=True):
        model = Llama(config, f"{folder}/in")
    trainer.fit(model, [torch.zeros(1, 8, dtype=torch.long)])
    loading = resident("VmHWM") - start
    loaded = reset_peak()
    L.save_weights(model.lm, f"{folder}/out", max_file_size="50MB")
    growths = (loading, resident("VmHWM") - loaded, max(loading, resident("VmHWM") - start))
    return [max(trainer.strategy.ranks.all_gather_object(each)) for each in growths]


def after_warming_up(function, first, second):
    function(*first)  # which imports, and maps torch's code into memory
    return function(*second)


def report_files():
    with tempfile.TemporaryDirectory() as warm, tempfile.TemporaryDirectory() as folder:
        for config, place in ((TINY, warm), (HALF_A_GB, folder)):
            on_ranks(1, write_source, config, f"{place}/in")
        growths = on_ranks(4, after_warming_up, load_and_export, (TINY, warm), (HALF_A_GB, folder))
        given, written = (
            {name: each for file in Path(folder, part).glob("*.safetensors") for name, each in load_file(file).items()}
            for part in ("in", "out")
        )
        torch.testing.assert_close(written, given, rtol=0, atol=0)
        size = sum(each.nbytes for each in given.values())
    print(f"Growth of the fullest of 4 ranks, with a model of {size / 1e6:.0f} MB (target at most {GROWTH_TARGET:.2f})")
    for name, growth in zip(("loading", "exporting in files of 50 MB", "both"), growths, strict=True):
        print(f"  {name:28} {growth / 1e6:4.0f} MB, {growth / size:.2f} of the model")


class Peak(L.Callback):
    def on_train_start(self, trainer, module):
        reset_peak()

    def on_train_end(self, trainer, module):
        self.bytes = resident("VmHWM")


def train(config, batch, strategy, devices, flags):
    # So that resident memory is what is allocated: glibc keeps no freed tensor, and touches each new one.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**16)
    ctypes.CDLL(None).mallopt(M_PERTURB, 255)
    start, trainer = resident(), trainer_for(strategy, devices, max_epochs=1, callbacks=[peak := Peak()], **flags)
    trainer.fit(Llama(config), [batch] * 2)
    return max(trainer.strategy.ranks.all_gather_object(peak.bytes - start))


def estimate_seven_b():
    start, batch = time.perf_counter(), torch.zeros(1, 4096, dtype=torch.long)
    (found,) = L.estimate(partial(Llama, SEVEN_B), [batch], strategy="fsdp", devices=64, precision="bf16-mixed")
    seconds, trial = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    used, memory = trial.ru_utime + trial.ru_stime, resident() + trial.ru_maxrss * 1024
    print(f"A 7B Llama on 64 ranks peaks at {found.peak / 1e9:.1f} GB (targets for finding that: 60 s and 2 GB)")
    print(f"  {seconds:.0f} s, {used:.0f} s of CPU time, {memory / 1e9:.1f} GB", flush=True)


def report_estimates():
    estimate_seven_b()  # first, as the system tells only the most that any child has used
    print(f"Peaks of a Llama with 34M parameters (target within {ERROR_TARGET:.0%})")
    batch = torch.zeros(4, 256, dtype=torch.long)
    for strategy, devices, flags in (
        ("auto", 1, {}),
        ("auto", 1, {"activation_checkpointing": True}),
        ("ddp", 2, {}),
        ("ddp_sharded", 2, {}),
        ("fsdp", 2, {}),
    ):
        rest = (strategy, devices, flags)
        real = on_ranks(devices, after_warming_up, train, (TINY, batch, *rest), (SMALL, batch, *rest))
        options = {"strategy": strategy, "devices": devices, "accelerator": "cpu", **flags}
        (found,) = L.estimate(partial(Llama, SMALL), [batch], **options)
        name = f"{strategy} on {devices}{', recomputing' * bool(flags)}"
        print(f"  {name:24} {found.peak / 1e6:4.0f} MB estimated, {real / 1e6:4.0f} real, {found.peak / real - 1:+.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="files, estimates, or by default both")
    parts = parser.parse_args().parts or ["estimates", "files"]
    if set(parts) - {"files", "estimates"}:
        parser.error("the parts are files and estimates")
    logging.getLogger("fulmen").setLevel(logging.WARNING)
    if "estimates" in parts:
        report_estimates()
    if "files" in parts:
        report_files()
