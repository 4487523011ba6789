"""How long `plan` takes and how much memory, and what `fused_loss` saves at 32k tokens by estimate. Linux only.

    python benchmarks/planning.py [8B] [70B] [32k]

The models are Llamas with 128,256 words, under bf16-mixed with AdamW, on cards of 80 GB.
"""

import sys
import threading
import time
from functools import partial

import psutil
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import fulmen as L

SIZES = {
    "8B": {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32},
    "70B": {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64},
}


class Llama(L.LightningModule):
    def __init__(self, size):
        super().__init__()
        self.lm = LlamaForCausalLM(LlamaConfig(vocab_size=128256, num_key_value_heads=8, **SIZES[size]))

    def training_step(self, tokens, batch_idx):
        return self.lm(tokens, labels=tokens, use_cache=False).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def watch_memory(peaks, is_over):
    """That of this process and its children together, in which shared pages count once."""
    while not is_over.wait(1):
        total = 0
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            try:
                total += process.memory_full_info().pss
            except psutil.NoSuchProcess:
                continue
        peaks.append(total)


def time_plan(size, devices, rows):
    peaks = []
    is_over = threading.Event()
    threading.Thread(target=watch_memory, args=(peaks, is_over), daemon=True).start()
    start = time.perf_counter()
    batch = torch.zeros(rows, 8192, dtype=torch.long)
    plans = L.plan(partial(Llama, size), [batch], devices=devices, memory="80GB", precision="bf16-mixed")
    is_over.set()
    print(f"{size} on {devices} cards, {rows} x 8,192 tokens each: {time.perf_counter() - start:.0f} s, ", end="")
    print(f"{max(peaks) / 1e9:.1f} GB\n{plans}\n", flush=True)


def estimate_long_rows():
    batch = torch.zeros(1, 32768, dtype=torch.long)
    flags = {"devices": 8, "precision": "bf16-mixed", "activation_checkpointing": True}
    for fuses in (False, True):
        strategies = ["fsdp", "context_parallel"]
        for found in L.estimate(partial(Llama, "8B"), [batch], strategy=strategies, fused_loss=fuses, **flags):
            print(f"8B at 32k tokens, {found.strategy}, fused_loss={fuses}: {found.peak / 1e9:.1f} GB", flush=True)


JOBS = {"8B": partial(time_plan, "8B", 8, 4), "70B": partial(time_plan, "70B", 512, 1), "32k": estimate_long_rows}

if __name__ == "__main__":
    for name in sys.argv[1:] or JOBS:
        if name not in JOBS:
            sys.exit(__doc__)
        JOBS[name]()
