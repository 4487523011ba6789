"""LoRA on SmolLM2-135M under Fulmen, Lightning, Accelerate and transformers' Trainer. CPU ranks over gloo. Linux only.

    python benchmarks/lora.py [--ranks 1 2] [--starts N] [--steps N] [--model NAME]

All train the same adapters on the same batches, in float32 with one thread a rank, and save only the adapters with the
optimizer's state. The runners are alive together and take turns, step by step, so that all meet the same noise. The
clock starts once torch, transformers and peft are imported. Times are given by the clock, and as the CPU time of the
busiest rank, which leaves out waiting, and so holds up on a busy machine. It downloads the model, 269 MB.
The last loss is rank zero's. transformers divides that by the tokens of all ranks.
"""

import argparse
import contextlib
import logging
import multiprocessing
import os
import re
import socket
import statistics
import tempfile
import time
import warnings
from pathlib import Path

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

import huggingface_hub
import peft
import torch
import transformers
from torch.utils.data import DataLoader

ROWS, LENGTH, LEARNING_RATE = 2, 64, 1e-3
STEPS_A_SAVE = 2
CLOCKS = ("By the clock", "CPU time")


class Turns:
    """A rank's end of the line to the main process, which says when it may run."""

    def __init__(self, line):
        self.line, self.loss = line, None
        line.recv()

    def with_lora(self, lm):
        """The model with adapters. Its losses are noted, to show that all runners do the same."""
        torch.manual_seed(0)
        model = peft.get_peft_model(lm, peft.LoraConfig(r=8, target_modules="all-linear"))
        model.register_forward_hook(lambda _, inputs, output: setattr(self, "loss", output.loss.item()))
        return model

    def end(self):
        """Of a step or a save."""
        peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
        self.line.send((peak, self.loss, time.process_time()))
        return self.line.recv()

    def after_step(self, save):
        while self.end() == "save":
            save()


def pretrained(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).train()


def optimizer_for(model):
    return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], LEARNING_RATE)


def trained(model):
    return {name: each.detach() for name, each in model.named_parameters() if each.requires_grad}


def module_for(package, lm, turns, folder):
    class Tuned(package.LightningModule):
        save_trained_only = True  # Fulmen's

        def __init__(self):
            super().__init__()
            self.lm = turns.with_lora(lm)

        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.lm(**batch, use_cache=False).loss, prog_bar=True)
            return loss

        def configure_optimizers(self):
            return optimizer_for(self)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            turns.after_step(lambda: self.trainer.save_checkpoint(f"{folder}/{batch_idx}.ckpt"))

    return Tuned()


def trainer_for(package, ranks, folder):
    flags = {"strategy": "ddp" if ranks > 1 else "auto", "max_epochs": 1, "enable_checkpointing": False}
    logger = package.pytorch.loggers if package.__name__ == "lightning" else package.loggers
    return package.Trainer(accelerator="cpu", devices=ranks, logger=logger.CSVLogger(folder), **flags)


def under_fulmen(source, rows, ranks, turns, folder):
    import fulmen

    trainer = trainer_for(fulmen, ranks, folder)
    with trainer.init_module(empty_init=True):
        config = transformers.AutoConfig.from_pretrained(source)
        lm = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    fulmen.load_weights(lm, source)
    trainer.fit(module_for(fulmen, lm, turns, folder), DataLoader(rows, ROWS))


def under_lightning(source, rows, ranks, turns, folder):
    import lightning

    module = module_for(lightning, pretrained(source), turns, folder)
    module.state_dict = lambda: trained(module)
    trainer_for(lightning, ranks, folder).fit(module, DataLoader(rows, ROWS))


def under_accelerate(source, rows, ranks, turns, folder):
    import accelerate

    def save_only_adapters(models, weights, _):
        weights[:] = map(trained, models)

    accelerator, model = accelerate.Accelerator(cpu=True), turns.with_lora(pretrained(source))
    model, optimizer, loader = accelerator.prepare(model, optimizer_for(model), DataLoader(rows, ROWS))
    accelerator.register_save_state_pre_hook(save_only_adapters)
    for step, batch in enumerate(loader):
        accelerator.backward(model(**batch, use_cache=False).loss)
        optimizer.step()
        optimizer.zero_grad()
        turns.after_step(lambda: accelerator.save_state(f"{folder}/{step}"))  # noqa: B023


def under_transformers(source, rows, ranks, turns, folder):
    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            turns.after_step(lambda: trainer._save_checkpoint(trainer.model_wrapped, None))

    options = {"per_device_train_batch_size": ROWS, "num_train_epochs": 1, "lr_scheduler_type": "constant"}
    options |= {"max_grad_norm": 0, "save_strategy": "no", "report_to": "none", "ddp_find_unused_parameters": False}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, use_cache=False, **options)
    model = turns.with_lora(pretrained(source))
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, optimizers=(optimizer_for(model), None), callbacks=[AfterStep()]
    )
    trainer.train()


RUNNERS = {
    "Fulmen": under_fulmen,
    "Lightning": under_lightning,
    "Accelerate": under_accelerate,
    "transformers": under_transformers,
}


def in_rank(runner, source, rank, ranks, port, line, folder):
    """With the variables that torchrun would set."""
    if ranks > 1:
        sizes = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "GROUP_RANK": 0}
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "lora"}
        os.environ |= {name: str(value) for name, value in (sizes | place).items()}
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    tokens = torch.randint(1, 256, (LENGTH,), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": tokens, "labels": tokens}] * 1000
    with open(os.devnull, "w") as null, contextlib.redirect_stdout(null), contextlib.redirect_stderr(null):
        RUNNERS[runner](source, rows, ranks, Turns(line), folder)


class Job:
    """The ranks of one runner."""

    def __init__(self, runner, source, ranks, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.lines, self.processes, self.used = [], [], [0.0] * ranks
        for rank in range(ranks):
            own, theirs = multiprocessing.Pipe()
            arguments = (runner, source, rank, ranks, port, theirs, folder)
            self.processes.append(multiprocessing.get_context("fork").Process(target=in_rank, args=arguments))
            self.processes[-1].start()
            self.lines.append(own)
            theirs.close()

    def run(self, task):
        """The seconds, by each of `CLOCKS`, that the ranks take for a step or a save."""
        start = time.perf_counter()
        for line in self.lines:
            line.send(task)
        peaks, losses, used = zip(*(line.recv() for line in self.lines), strict=True)
        busiest = max(now - before for now, before in zip(used, self.used, strict=True))
        self.peak, self.loss, self.used = max(peaks), losses[0], used
        return time.perf_counter() - start, busiest

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()


def measure(source, ranks, starts, steps):
    """For each runner, lists of seconds and bytes."""
    found = {name: {kind: [] for kind in ("start", "step", "save", "peak", "loss")} for name in RUNNERS}
    for start in range(starts):
        with contextlib.ExitStack() as stack:
            jobs = {}
            for name in [*RUNNERS][:: -1 if start % 2 else 1]:
                jobs[name] = Job(name, source, ranks, stack.enter_context(tempfile.TemporaryDirectory()))
                stack.callback(jobs[name].stop)
                found[name]["start"].append(jobs[name].run("start"))
            for step in range(1, steps + 1):
                for task in ("step", "save") if step % STEPS_A_SAVE == 0 else ("step",):
                    for name, job in jobs.items():
                        found[name][task].append(job.run(task))
            for name, job in jobs.items():
                found[name]["peak"].append(job.peak)
                found[name]["loss"].append(job.loss)
    return found


def report(source, ranks, starts, steps):
    def with_range(values, digits):
        return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"

    print(f"{ranks} rank{'s' * (ranks > 1)}, {ROWS} x {LENGTH} tokens each; medians, and the range", flush=True)
    results = measure(source, ranks, starts, steps)
    for clock, title in enumerate(CLOCKS):
        print(f"{title:15}{'First step, s':24}{'Tokens a second':24}{'Peak of a rank, MB':24}{'Save, s':24}Last loss")
        for name, found in results.items():
            cells = (
                with_range([each[clock] for each in found["start"]], 1),
                with_range([ranks * ROWS * LENGTH / each[clock] for each in found["step"]], 0),
                with_range([each / 1e6 for each in found["peak"]], 0),
                with_range([each[clock] for each in found["save"]], 2),
            )
            print(f"  {name:13}{''.join(f'{cell:24}' for cell in cells)}{found['loss'][-1]:.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--starts", type=int, default=3, help="how often each runner is started")
    parser.add_argument("--steps", type=int, default=6, help="timed steps after each start; every second one saves")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    args = parser.parse_args()
    if min(*args.ranks, args.starts) < 1 or args.steps < STEPS_A_SAVE:
        parser.error(f"--ranks and --starts are at least 1, and --steps at least {STEPS_A_SAVE}")
    if not Path(args.model).is_dir():
        args.model = huggingface_hub.snapshot_download(args.model, allow_patterns=["*config.json", "model*"])
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(transformers.AutoConfig.from_pretrained(args.model))]  # imports it
    for count in args.ranks:
        report(args.model, count, args.starts, args.steps)
