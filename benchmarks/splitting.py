"""Memory and step time under tensor, pipeline and context parallelism, on 4 CPU ranks over gloo.

    python benchmarks/splitting.py [time] [memory] [--steps N]

Memory: a small Llama on the fullest rank, against one process. Time: the model of strategies.py, against hand-written
loops on torch's `parallelize_module` and `Schedule1F1B`. The two take turns step by step in the same processes.
"""

import argparse
import itertools
import statistics
import time
import weakref

import torch
from torch import nn

import fulmen as L
from fulmen.strategies import is_on_this_rank
from strategies import WARM_UP, ByHand, Model, on_ranks, with_trainer

RANKS, MICRO_BATCHES = 4, 16
PLAN = {"blocks.*.net.1": "colwise", "blocks.*.net.3": "rowwise"}


class Llama(L.LightningModule):
    def __init__(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 16, "num_attention_heads": 8}
        self.lm = LlamaForCausalLM(LlamaConfig(vocab_size=2000, **sizes))

    def training_step(self, tokens, batch_idx):
        return self.lm(tokens, labels=tokens, use_cache=False).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Saved:
    def __init__(self, tensor):
        self.tensor = tensor


class Scale(L.Callback):
    """Weighs what is held after the last update, and the most that autograd has kept at one time in that step."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.alive, self.activations = weakref.WeakSet(), 0
        self.hooks = torch.autograd.graph.saved_tensors_hooks(self.keep, lambda saved: saved.tensor)
        self.hooks.__enter__()

    def keep(self, tensor):
        saved = Saved(tensor.detach())
        if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter) and is_on_this_rank(tensor):
            self.alive.add(saved)
        return saved

    def on_before_backward(self, trainer, module, loss):
        self.activations = max(self.activations, bytes_behind(each.tensor for each in self.alive))

    def on_train_batch_end(self, trainer, module, *_):
        self.hooks.__exit__()
        state = [value for values in trainer.optimizers[0].state.values() for value in values.values()]
        gradients = [each.grad for each in module.parameters() if each.grad is not None]
        self.held = bytes_behind([*module.parameters(), *gradients, *state])


def bytes_behind(tensors):
    storages = [getattr(tensor, "_local_tensor", tensor).untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def weigh(name, devices, rows, length, **flags):
    torch.manual_seed(0)
    batches = list(torch.randint(2000, (2, rows, length)))
    trainer = with_trainer(name, Llama(), batches, devices, callbacks=[scale := Scale()], **flags)
    return [max(trainer.strategy.ranks.all_gather_object(each)) for each in (scale.held, scale.activations)]


def weigh_all():
    names = ("tensor_parallel", "pipeline_parallel", "context_parallel")
    by_count = {count: weigh(names[1], RANKS, count, 32, micro_batch_size=1)[1] for count in (4, 8, 32)}
    return {name: weigh(name, RANKS, 1, 512) for name in names}, by_count


def report_memory():
    held, activations = weigh("auto", 1, 1, 512)
    split, by_count = on_ranks(RANKS, weigh_all)
    print(f"One process holds {held / 1e6:.0f} MB with AdamW, and saves {activations / 1e6:.0f} MB for 512 tokens")
    for name, (own, _) in split.items():
        print(f"  {name:18} holds {own / held:.3f} of that (target at most 0.35)")
    print(f"  context_parallel   saves {split['context_parallel'][1] / activations:.3f} of that (target at most 0.35)")
    for count, saved in by_count.items():
        print(f"  pipeline_parallel  saves {saved / 1e6:.1f} MB at most, with {count} micro-batches of 32 tokens")


class SplitByHand(ByHand):
    def on_train_start(self, trainer, module):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        model, self.rank = self.model, trainer.global_rank
        if self.name == "tensor_parallel":
            plan = dict(zip(PLAN, (ColwiseParallel(), RowwiseParallel()), strict=True))
            self.wrapped = parallelize_module(model, init_device_mesh("cpu", (RANKS,)), plan)
        else:
            each = len(model.blocks) // RANKS
            ends = [model.first] * (self.rank == 0), [model.head] * (self.rank == RANKS - 1)
            model = nn.Sequential(*ends[0], *model.blocks[self.rank * each :][:each], *ends[1])
            stage = PipelineStage(model, self.rank, RANKS, torch.device("cpu"))
            self.schedule = Schedule1F1B(stage, MICRO_BATCHES, lambda output, _: output.square().mean())
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        # A stage that is done early would otherwise count its wait for the others toward the next runner.
        trainer.strategy.barrier()
        start = time.perf_counter()
        self.optimizer.zero_grad()
        if self.name == "tensor_parallel":
            self.wrapped(batch).backward()
        else:
            self.schedule.step(*[batch] * (self.rank == 0), target=batch if self.rank == RANKS - 1 else None)
        self.optimizer.step()
        trainer.strategy.barrier()
        self.moments.append((start, time.perf_counter()))


def time_steps(name, rows, steps):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, by_hand = Model(width=256, depth=8), SplitByHand(name, Model(width=256, depth=8))
    model.tensor_parallel_plan = PLAN
    with_trainer(name, model, list(torch.randn(WARM_UP + steps + 1, rows, 32)), RANKS, callbacks=[by_hand])
    pairs = itertools.pairwise(by_hand.moments[WARM_UP:])
    return list(zip(*[(start - before, end - start) for (_, before), (start, end) in pairs], strict=True))


def report_time(steps):
    print(f"Step time: {RANKS} ranks, 4M parameters, {MICRO_BATCHES} micro-batches in the pipeline")
    for name, rows in (("tensor_parallel", 1024), *(("pipeline_parallel", rows) for rows in (1024, 4096, 16384))):
        ours, theirs = on_ranks(RANKS, time_steps, name, rows, steps)
        low, ratio, high = statistics.quantiles([a / b for a, b in zip(ours, theirs, strict=True)], n=4)
        ours, theirs = statistics.median(ours) * 1e3, statistics.median(theirs) * 1e3
        print(
            f"  {name:18} {rows} samples: Trainer {ours:4.0f} ms, by hand {theirs:4.0f} ms, "
            f"ratio {ratio:.3f} (quartiles {low:.3f} to {high:.3f}; target at most 1.10)"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="time, memory, or by default both")
    parser.add_argument("--steps", type=int, default=20, help="timed steps of each runner; at least 2")
    arguments = parser.parse_args()
    if set(arguments.parts) - {"time", "memory"} or arguments.steps < 2:
        parser.error("the parts are time and memory, and --steps is at least 2")
    if "time" in (arguments.parts or ["time"]):
        report_time(arguments.steps)
    if "memory" in (arguments.parts or ["memory"]):
        report_memory()
