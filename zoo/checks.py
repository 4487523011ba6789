"""One cell of the zoo's table: an architecture under a strategy, against a plain loop. All ranks run it."""

import json
import logging
import re
from pathlib import Path

import safetensors.torch
import torch
from architecture import ROWS

import fulmen as L
from fulmen.parallel.fused_loss import chunks
from fulmen.parallel.padding import attention

RANKS = 2
STEPS = 2
STRATEGIES = ("fsdp", "tensor_parallel", "pipeline_parallel", "context_parallel", "expert_parallel")
COLUMNS = (*STRATEGIES, "export", "flags")
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False, "enable_checkpointing": False}


class WrongResult(Exception):
    pass


class Trained(L.LightningModule):
    def __init__(self, architecture):
        super().__init__()
        torch.manual_seed(0)
        self.model = architecture.build()
        self.loss = architecture.loss

    def training_step(self, batch, batch_idx):
        return self.loss(self.model, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)


def with_weights(architecture):
    """Noise on top, as a weight that starts at zero would hide all that lies before it."""
    module = Trained(architecture)
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return module


def batches_of(architecture, steps=STEPS):
    torch.manual_seed(1)
    return [architecture.batch(step) for step in range(steps)]


def part_of(batch, index, count):
    size = ROWS // count
    return {name: rows[index * size : (index + 1) * size].clone() for name, rows in batch.items()}


def plain_loop(architecture, parts, batches=None):
    """Data parallelism averages the losses of a batch's parts."""
    module = with_weights(architecture)
    optimizer = module.configure_optimizers()
    for batch in batches or batches_of(architecture):
        optimizer.zero_grad()
        for index in range(parts):
            (module.training_step(part_of(batch, index, parts), 0) / parts).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
    return module


def new_trainer(strategy):
    return L.Trainer(accelerator="cpu", devices=RANKS, strategy=strategy, max_epochs=1, gradient_clip_val=1.0, **QUIET)


def fit(trainer, module, architecture):
    """Returns into how many parts the strategy divides the data."""
    share = trainer.strategy.distributed_sampler_kwargs
    batches = [part_of(batch, share["rank"], share["num_replicas"]) for batch in batches_of(architecture)]
    trainer.fit(module, batches)
    return share["num_replicas"]


def compare(found, expected, before):
    """Each tensor's error has to be a small part of what training has changed in it."""
    if found.keys() != expected.keys():
        raise WrongResult(f"these names differ: {sorted(found.keys() ^ expected.keys())[:4]}")
    for name, tensor in expected.items():
        if found[name].shape != tensor.shape or found[name].dtype != tensor.dtype:
            raise WrongResult(f"{name} has another shape or dtype")
        if not tensor.is_floating_point() or "running_" in name:  # each rank has batch statistics of its own
            continue
        error = (found[name] - tensor).abs().max()
        change = (before[name] - tensor).abs().max()
        if not error <= 2e-3 * change + 1e-6:
            raise WrongResult(f"{name} is off by {error:.1e}, and has changed by {change:.1e}")


class Messages(logging.Handler):
    """Collects Fulmen's messages, which would otherwise be printed."""

    def __init__(self):
        super().__init__()
        self.text = ""
        logging.getLogger("fulmen").handlers = [self]

    def emit(self, record):
        self.text += record.getMessage() + "\n"


def check_strategy(architecture, strategy):
    """Returns what the run has said of how well the model is split."""
    messages = Messages()
    module = with_weights(architecture)
    trainer = new_trainer(strategy)
    parts = fit(trainer, module, architecture)
    compare(module.state_dict(), plain_loop(architecture, parts).state_dict(), with_weights(architecture).state_dict())
    notes = re.findall(r"holds (\d+%) of the weights", messages.text)
    if "features are gathered" in messages.text or "the whole sequence" in messages.text:
        notes.append("gathers")
    pipeline = trainer.strategy.ranks.pipeline
    if pipeline.obstacle or pipeline.runs_batches_whole:
        notes.append("in turn")
    return ", ".join(notes)


def check_flags(architecture):
    """`fused_loss` and `skip_padding`, in one process. Returns which of them have taken effect."""
    messages = Messages()
    chunks.FEWEST_ROWS = attention.SHORTEST_ROW = 8  # as these models are tiny
    batches = batches_of(architecture) * 2  # the first two are only observed
    module = with_weights(architecture)
    flags = {"fused_loss": True, "skip_padding": True}
    L.Trainer(accelerator="cpu", max_epochs=1, gradient_clip_val=1.0, **flags, **QUIET).fit(module, batches)
    expected = plain_loop(architecture, 1, batches).state_dict()
    compare(module.state_dict(), expected, with_weights(architecture).state_dict())
    notes = []
    if "in chunks" in messages.text and "computed whole" not in messages.text:
        notes.append("fused")
    if "only real tokens" in messages.text:
        notes.append("skips")
    return ", ".join(notes)


def save(model, folder):
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(folder)
    else:
        folder.mkdir()
        safetensors.torch.save_model(model, folder / "model.safetensors")


def tensors_in(folder):
    return {
        f"{file.name}: {name}": tensor
        for file in folder.glob("*.safetensors")
        for name, tensor in safetensors.torch.load_file(file).items()
    }


def configs_in(folder):
    return {file.name: json.loads(file.read_text()) for file in folder.glob("*.json")}


def check_export(architecture):
    """Built empty, loaded, trained under fsdp and exported, it has to give the files that its library would write."""
    source, expected, exported = Path("source"), Path("expected"), Path("exported")
    Messages()
    trainer = new_trainer("fsdp")
    with trainer.init_module(empty_init=True):
        module = Trained(architecture)
        L.load_weights(module.model, source)
    fit(trainer, module, architecture)
    L.save_weights(module.model, exported)
    compare(tensors_in(exported), tensors_in(expected), tensors_in(source))
    if configs_in(exported) != configs_in(expected):
        raise WrongResult(f"the configs differ: {configs_in(exported)} and {configs_in(expected)}")
    return ""


def prepare_export(architecture, folder):
    """Before the ranks start, as the libraries write only on rank zero."""
    save(with_weights(architecture).model, folder / "source")
    save(plain_loop(architecture, RANKS).model, folder / "expected")
