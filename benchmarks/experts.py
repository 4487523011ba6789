"""A mixture of experts under `expert_parallel` and under `fsdp`, on 4 CPU ranks over gloo.

    python benchmarks/experts.py

It weighs a rank's weights, gradients and optimizer state at each collective of a step, and counts the bytes it sends.
"""

import torch
from splitting import bytes_behind
from torch.utils._python_dispatch import TorchDispatchMode

import fulmen as L
from fulmen.estimator.traffic import NAMESPACES, sent_by
from strategies import on_ranks, with_trainer

RANKS = 4
ROWS = 4
LENGTH = 256


class Mixtral(L.LightningModule):
    def __init__(self):
        from transformers import MixtralConfig, MixtralForCausalLM

        super().__init__()
        sizes = {"hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 4, "num_attention_heads": 8}
        self.lm = MixtralForCausalLM(MixtralConfig(vocab_size=2000, output_router_logits=True, **sizes))

    def training_step(self, tokens, batch_idx):
        return self.lm(tokens, labels=tokens, use_cache=False).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Meter(TorchDispatchMode, L.Callback):
    """Measures the second step, when the optimizer has its state."""

    def __init__(self):
        TorchDispatchMode.__init__(self)
        self.sent = 0
        self.peak = 0

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.module = module
        self.optimizer = trainer.optimizers[0]
        if batch_idx == 1:
            self.__enter__()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 1:
            self.__exit__(None, None, None)
            self.weigh()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace in NAMESPACES:
            self.sent += sent_by(func, args, kwargs or {}).total()
            self.weigh()
        return func(*args, **(kwargs or {}))

    def weigh(self):
        """The module has the gathered weights of the blocks that are running, and the optimizer has the shards."""
        weights = [*self.module.parameters(), *self.optimizer.param_groups[0]["params"]]
        gradients = [each.grad for each in weights if each.is_leaf and each.grad is not None]
        state = [value for values in self.optimizer.state.values() for value in values.values()]
        self.peak = max(self.peak, bytes_behind([*weights, *gradients, *state]))


def measure(name, devices):
    torch.manual_seed(0)
    model = Mixtral()
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    batches = list(torch.randint(2000, (2, ROWS, LENGTH), generator=torch.Generator().manual_seed(rank)))
    trainer = with_trainer(name, model, batches, devices, callbacks=[meter := Meter()])
    return [max(trainer.strategy.ranks.all_gather_object(each)) for each in (meter.peak, meter.sent)]


def measure_both():
    return {name: measure(name, RANKS) for name in ("fsdp", "expert_parallel")}


if __name__ == "__main__":
    alone, _ = measure("auto", 1)
    results = on_ranks(RANKS, measure_both)
    print(f"One process holds {alone / 1e6:.0f} MB with AdamW. Each rank has {ROWS} x {LENGTH} tokens a step.")
    for name, (peak, sent) in results.items():
        print(f"  {name:16} holds at most {peak / alone:.3f} of that, and sends {sent / 1e6:.1f} MB a step")
    ratio = results["expert_parallel"][1] / results["fsdp"][1]
    print(f"  expert_parallel sends {ratio:.2f} of what fsdp does (targets: at most 0.35 held, and 0.5 sent)")
