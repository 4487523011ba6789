"""A language model's step with `fused_loss` and `skip_padding`, and under other tools. CPU ranks over gloo. Linux only.

    python benchmarks/language_models.py [--workloads llama unpadded chat] [--ranks 1 2] [--steps N]

All runners train the same weights on the same batch, in float32 with one thread a rank. They are alive together, and
take turns. A time is the median CPU time of the busiest rank, after two steps. Growth is the peak of resident
memory in all steps, the first two included, less the model and the optimizer's state, which all have alike.
`chat` downloads SmolLM2-135M, 269 MB.
"""

import argparse
import ast
import contextlib
import ctypes
import importlib
import logging
import multiprocessing
import os
import re
import socket
import statistics
import sysconfig
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

import peft
import torch
import transformers
from torch.utils.data import DataLoader

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARM_UP = 2
LEARNING_RATE = 1e-4


# Workloads. Each returns a model, and the rows of a batch.


def small_llama(lengths, prompt_share):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 8, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=49152, **sizes))
    tokens = [torch.randint(1, 49152, (length,)).tolist() for length in lengths]
    return model, padded([(row, round(prompt_share * len(row))) for row in tokens])


def smollm2_on_chats():
    """Requests to explain a function of Python's standard library, with its docstring as the answer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL)
    chats = []
    for name in ("shutil", "statistics", "textwrap", "tempfile", "heapq"):
        tree = ast.parse(Path(sysconfig.get_path("stdlib"), f"{name}.py").read_bytes())
        for node in tree.body:
            if isinstance(node, ast.FunctionDef) and ast.get_docstring(node):
                question = [{"role": "user", "content": f"What does {name}.{node.name}({ast.unparse(node.args)}) do?"}]
                answer = [{"role": "assistant", "content": ast.get_docstring(node)}]
                prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
                chats.append((tokenizer.apply_chat_template(question + answer)["input_ids"][:256], len(prompt)))
    # Of all runs of four chats, that whose batch is nearest to half padding.
    batches = [padded(chats[start : start + 4]) for start in range(len(chats) - 3)]
    rows = min((each for each in batches if len(each[0]["input_ids"]) == 256), key=lambda each: abs(real(each) - 0.5))
    model = transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32).train()
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # or its pages would count as growth when they are first read
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")), rows


def padded(rows):
    """From tokens, each with the length of its prompt."""
    length = max(len(tokens) for tokens, _ in rows)
    places = torch.arange(length)
    results = []
    for tokens, prompt in rows:
        ids = torch.tensor(tokens + [0] * (length - len(tokens)))
        mask = places < len(tokens)
        labels = ids.masked_fill(~mask | (places < prompt), -100)
        results.append({"input_ids": ids, "attention_mask": mask.long(), "labels": labels})
    return results


def real(rows):
    return torch.stack([row["attention_mask"] for row in rows]).float().mean().item()


# Runners. Each calls `end_step` with the loss after every step.


def optimizer_for(model):
    return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], LEARNING_RATE)


def batches_of(rows):
    return DataLoader(Repeated(rows), len(rows), collate_fn=lambda _: torch.utils.data.default_collate(rows))


class Repeated(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return 1000 * len(self.rows)

    def __getitem__(self, index):
        return self.rows[index % len(self.rows)]


def by_hand(model, rows, ranks, end_step, folder):
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = optimizer_for(model)
    for batch in batches_of(rows):
        optimizer.zero_grad()
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        end_step(loss)


def under_trainer(name, model, rows, ranks, end_step, folder, **flags):
    package = importlib.import_module(name)

    class Tuned(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.lm = model

        def training_step(self, batch, batch_idx):
            loss = self.lm(**batch, use_cache=False).loss
            self.log("loss", loss, prog_bar=True)
            return loss

        def configure_optimizers(self):
            return optimizer_for(self)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            end_step(outputs["loss"])

    flags |= {"strategy": "ddp" if ranks > 1 else "auto", "max_epochs": 1, "enable_checkpointing": False}
    package.Trainer(accelerator="cpu", devices=ranks, default_root_dir=folder, **flags).fit(Tuned(), batches_of(rows))


def under_accelerate(model, rows, ranks, end_step, folder):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer_for(model), batches_of(rows))
    for batch in loader:
        loss = model(**batch, use_cache=False).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        end_step(loss)


def under_hugging_face(is_trl, model, rows, ranks, end_step, folder):
    class AfterStep(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            end_step(torch.tensor(float(logs["loss"])))

    options = {"per_device_train_batch_size": len(rows), "num_train_epochs": 1, "lr_scheduler_type": "constant"}
    options |= {"max_grad_norm": 0, "save_strategy": "no", "report_to": "none", "ddp_find_unused_parameters": False}
    options |= {"use_cpu": True, "use_cache": False, "logging_steps": 1}
    parts = {"data_collator": batches_of(rows).collate_fn, "callbacks": [AfterStep()]}
    parts["optimizers"] = (optimizer_for(model), None)
    if is_trl:
        import datasets
        import trl

        # Its loss is chunked by default. So are recomputing and bfloat16, which no other runner has.
        options |= {"gradient_checkpointing": False, "bf16": False, "dataset_kwargs": {"skip_prepare_dataset": True}}
        data = datasets.Dataset.from_list([{name: each.tolist() for name, each in row.items()} for row in rows] * 100)
        tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL)
        arguments = trl.SFTConfig(folder, **options)
        trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer, **parts)
    else:
        arguments = transformers.TrainingArguments(folder, **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=Repeated(rows), **parts)
    trainer.train()


RUNNERS = {
    "by hand": by_hand,
    "Fulmen": partial(under_trainer, "fulmen"),
    "Fulmen, fused_loss": partial(under_trainer, "fulmen", fused_loss=True),
    "Fulmen, both flags": partial(under_trainer, "fulmen", fused_loss=True, skip_padding=True),
    "Lightning": partial(under_trainer, "lightning"),
    "Accelerate": under_accelerate,
    "transformers": partial(under_hugging_face, False),
    "TRL": partial(under_hugging_face, True),
}
OTHER_TOOLS = ["Lightning", "Accelerate", "transformers", "TRL"]
WORKLOADS = {
    "llama": (
        partial(small_llama, (256, 200, 160, 128, 112, 96, 64, 48), prompt_share=0.32),
        ["by hand", "Fulmen, fused_loss", "Fulmen, both flags"],
    ),
    "unpadded": (partial(small_llama, (256,) * 8, prompt_share=0), ["Fulmen", "Fulmen, both flags"]),
    "chat": (smollm2_on_chats, ["by hand", "Fulmen, both flags", *OTHER_TOOLS]),
}


# Measuring


def memory(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def in_rank(runner, model, rows, rank, ranks, port, line, folder):
    """With the variables that torchrun would set."""
    if ranks > 1:
        sizes = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "GROUP_RANK": 0}
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "language"}
        os.environ |= {name: str(value) for name, value in (sizes | place).items()}
    line.recv()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory("VmRSS") + 2 * sum(each.nbytes for each in model.parameters() if each.requires_grad)  # AdamW's

    def end_step(loss):
        used = time.process_time()
        ctypes.CDLL(None).malloc_trim(0)  # or the runners that wait would need all their memory at once
        line.send((used - end_step.start, memory("VmHWM") - before, loss.item()))
        line.recv()
        end_step.start = time.process_time()

    end_step.start = time.process_time()
    with open(os.devnull, "w") as null, contextlib.redirect_stdout(null), contextlib.redirect_stderr(null):
        RUNNERS[runner](model, rows, ranks, end_step, folder)


def start(runner, model, rows, ranks, stack):
    """Forks the ranks, and returns a line to each."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    lines = []
    for rank in range(ranks):
        own, theirs = multiprocessing.Pipe()
        arguments = (runner, model, rows, rank, ranks, port, theirs, folder)
        process = multiprocessing.get_context("fork").Process(target=in_rank, args=arguments)
        process.start()
        stack.callback(process.join)
        stack.callback(process.kill)
        theirs.close()
        lines.append(own)
    return lines


def report(workload, ranks, steps):
    build, runners = WORKLOADS[workload]
    model, rows = build()
    labelled = torch.stack([row["labels"] >= 0 for row in rows]).float().mean()
    print(f"\n{workload}, {ranks} rank(s): {len(rows)} x {len(rows[0]['labels'])} positions each, ", end="")
    print(f"{real(rows):.0%} real, {labelled:.0%} with a label", flush=True)
    results = {runner: [] for runner in runners}
    with contextlib.ExitStack() as stack:
        jobs = {runner: start(runner, model, rows, ranks, stack) for runner in runners}
        for _ in range(WARM_UP + steps):
            for runner, lines in jobs.items():
                for line in lines:
                    line.send("step")
                seconds, growths, losses = zip(*(line.recv() for line in lines), strict=True)
                results[runner].append((max(seconds), max(growths), losses[0]))

    print(f"{'':20}{'Step, s':>9}{'ratio':>7}{'Second step, s':>16}{'Growth, MB':>12}{'ratio':>7}{'Last loss':>11}")
    first = None
    for runner, found in results.items():
        seconds = statistics.median(each[0] for each in found[WARM_UP:])
        _, growth, loss = found[-1]
        first = first or (seconds, growth)
        print(f"{runner:20}{seconds:9.2f}{seconds / first[0]:7.2f}{found[1][0]:16.2f}", end="")
        print(f"{growth / 1e6:12.0f}{growth / first[1]:7.2f}{loss:11.5f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2], help="for chat; the others run on one")
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    args = parser.parse_args()
    if min(*args.ranks, args.steps) < 1:
        parser.error("--ranks and --steps are at least 1")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    # Before the ranks are forked, so that no runner's growth has its imports.
    for name in ("fulmen.trainer.trainer", "lightning", "accelerate", "torch._dynamo"):
        importlib.import_module(name)
    if "chat" in args.workloads:
        importlib.import_module("trl.trainer.sft_trainer")
    for workload in args.workloads:
        for count in args.ranks if workload == "chat" else [1]:
            report(workload, count, args.steps)
