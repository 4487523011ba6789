"""One case of the GPU matrix: fit, resume, test and predict, with the checks that each process makes of itself."""

import contextlib
import csv
import gc
import os
from pathlib import Path

import torch
from gpu_kit import Waits, allocated, devices_of, opened_gpus
from matrix_axes import CALLBACKS, FORKING, IN_RANKS, LOG_EVERY, LOGGERS, SPAWNING
from strategy_kit import GLOBAL_BATCH, QUIET, ParallelNet, loader_for, whole

import fulmen as L
from fulmen.callbacks import Checkpoint
from fulmen.loggers import CSVLogger
from fulmen.plugins import AsyncCheckpointIO

BATCHES, SAVED_BATCH = 6, (1, 2)  # the batches of an epoch; the epoch and index after which a checkpoint is saved
ROWS = torch.randn(BATCHES * GLOBAL_BATCH, 6, generator=torch.Generator().manual_seed(1))
ROWS[:, 5] = ROWS[:, :5].sum(1) / 2
HOST = {"cpu"}


class Model(ParallelNet):
    def __init__(self, step="plain", is_fused=False):
        super().__init__()
        self.automatic_optimization, self.step, self.is_fused = step != "manual", step, is_fused
        self.batch_size, self.lr = GLOBAL_BATCH, 0.03
        self.example_input_array = ROWS[:2]
        self.register_buffer("seen", torch.zeros((), dtype=torch.long))

    backbone = property(lambda self: self.first)

    def configure_model(self):
        if getattr(self.device_mesh, "mesh_dim_names", None) == ("data_parallel", "tensor_parallel"):
            super().configure_model()

    def training_step(self, rows, batch_idx):
        errors = (self(rows).float() - rows[:, 5:].float()).square()[:, 0]
        counts = rows[:, 0] > 0 if self.step == "weighted" else torch.ones_like(errors)
        loss = (errors * counts).sum() / counts.sum().clamp(min=1)
        self.log("loss", loss, prog_bar=True, on_epoch=True, sync_dist=True, batch_size=counts.sum())
        self.log("worst", errors.max(), on_epoch=True, reduce_fx="max", sync_dist=True)
        self.log("index", float(batch_idx))
        if self.step == "manual":
            (optimizer := self.optimizers()).zero_grad()
            self.manual_backward(loss)
            optimizer.step()
        return {"loss": loss, "loss_weight": counts.sum()} if self.step == "weighted" else loss

    def validation_step(self, rows, batch_idx):
        self.log("val", self.loss(rows), prog_bar=True)

    test_step = validation_step

    def configure_optimizers(self):
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = torch.optim.SGD(trainable, self.lr, momentum=0.5, weight_decay=0.1)
        if self.is_fused:  # with a large eps, so that it does not blow up the rounding errors of small gradients
            optimizer = torch.optim.AdamW(trainable, self.lr, eps=0.5, fused=True)
        if self.step != "scheduled":
            return optimizer
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]

    def train_dataloader(self):
        return loader_for(self.trainer, ROWS)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(ROWS[:11], 2)

    test_dataloader = predict_dataloader = val_dataloader


class Saver(Checkpoint):
    def __init__(self, weights_only):
        self.weights_only = weights_only

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == SAVED_BATCH:
            trainer.save_checkpoint("saved.ckpt", weights_only=self.weights_only)


def expect(case, what, found, expected):
    """Note a difference and go on: a rank that raised would hide what the later cases show."""
    if found != expected:
        with open("../problems.txt", "a") as file:
            print(f"{case}, rank {os.environ.get('RANK')}: {what}: {found}, not {expected}", file=file)


def allowed_waits(case, stage):
    """How many waits docs/gpus.md lists for a step that does not log."""
    if case.strategy == "fsdp_cpu_offload" and stage == "train":
        return float("inf")
    if stage != "train":
        return stage == "predict"
    scaler = case.precision == "16-mixed" and (not is_fused(case)) + (case.step == "scheduled")
    return scaler + ("SpikeDetection" in case.callbacks)


def is_fused(case):
    return case.precision == "16-mixed" and case.strategy != "fsdp_cpu_offload"


class Watch(Waits):
    """Checks a run from inside each of its processes."""

    def __init__(self, case):
        self.case, self._quiet = case, set()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        expect(self.case, "the batch is on", batch.device, trainer.strategy.root_device)
        expect(self.case, "module.device is", module.device, trainer.strategy.root_device)
        logs = trainer.global_step > self._steps_before and trainer.global_step % LOG_EVERY == 0
        # DDP starts over when other parameters are trained, and regroups its buckets in its second step.
        if (trainable := [each.requires_grad for each in module.parameters()]) != self._trainable:
            self._trainable, self._first_step = trainable, self._steps_before
        if self._steps_before > self._first_step + 1 and not logs and (trainer.current_epoch, batch_idx) != SAVED_BATCH:
            self._quiet.add(("train", trainer.current_epoch, batch_idx))
        self._steps_before = trainer.global_step

    def on_train_start(self, trainer, module):
        self._trainable, self._steps_before = None, trainer.global_step

    def teardown(self, trainer, module, stage):
        super().teardown(trainer, module, stage)
        case, own = self.case, trainer.strategy.root_device.index
        logs_evaluation = {"DeviceStatsMonitor", "ThroughputMonitor"} & set(case.callbacks)
        for batch, places in self.of_batches.items():
            is_quiet = batch in self._quiet if batch[0] == "train" else not logs_evaluation
            if is_quiet and len(places) > allowed_waits(case, batch[0]):
                expect(case, f"the waits in {batch} are", places, allowed_waits(case, batch[0]))
        if trainer.ckpt_path is None and stage == "fit":
            expect(case, "some steps were judged", bool(self._quiet & set(self.of_batches)), True)
        expect(case, "the open GPUs are", opened_gpus(), [0, 1] if case.strategy == "dp" else [own])
        if case.strategy in FORKING + SPAWNING:  # this is the last that the rank does
            expect(case, f"the bytes left after {stage} are", allocated(), 0)


def make_trainer(case, on_gpus):
    flags = {"accelerator": "cpu"}
    if on_gpus:
        strategy = IN_RANKS[case.strategy]("sharded" in case.checkpoint) if case.strategy in IN_RANKS else case.strategy
        flags = {"accelerator": "cuda", "strategy": strategy, "devices": 2}
    if on_gpus and case.strategy == "single_device":
        flags["devices"] = [torch.cuda.device_count() - 1]  # so that a stray use of GPU 0 shows
    chosen = [CALLBACKS[name]() for name in case.callbacks if on_gpus or not name.startswith(("Rich", "Device"))]
    trainer = L.Trainer(
        **QUIET
        | {
            "enable_checkpointing": True,
            "enable_progress_bar": any(isinstance(each, L.callbacks.ProgressBar) for each in chosen),
            "logger": [CSVLogger("logs", version=0), *(LOGGERS[name][1]() for name in case.loggers if on_gpus)],
        },
        **flags,
        precision=case.precision,
        callbacks=[*[Watch(case)] * on_gpus, *chosen, Saver(case.checkpoint == "weights")],
        plugins=[AsyncCheckpointIO()] * ("async" in case.checkpoint),
        accumulate_grad_batches=2 if case.checkpoint == "window" else 1,
        gradient_clip_val=None if case.step == "manual" else 2.0,
        max_epochs=2,
        num_sanity_val_steps=1,
        log_every_n_steps=LOG_EVERY,
    )
    if scaler := trainer.scaler:
        scaler.load_state_dict({**scaler.state_dict(), "scale": 256.0})  # so that no step is skipped
    return trainer


def check_handed_back(case, trainer, model, after):
    """Where Lightning leaves each of these is the subject of test_placement.py."""
    optimizers = [[*optimizer.state.values(), optimizer.param_groups] for optimizer in trainer.optimizers]
    others = [optimizers, trainer.callback_metrics, trainer.logged_metrics]
    states = [callback.state_dict() for callback in trainer.callbacks]
    expect(case, f"after {after}, the module is on", {str(model.device), *devices_of(model)}, HOST)
    expect(case, f"after {after}, optimizers, metrics and callbacks are on", devices_of([others, states]), HOST)
    expect(case, f"the bytes left after {after} are", allocated(), 0)


def check_loading(case, trainer):
    """A module comes back on the GPU that it was saved from, unless it was sharded and so may not fit on one."""
    if case.strategy not in FORKING:  # it would start CUDA
        loaded = Model.load_from_checkpoint("saved.ckpt")
        place = "cpu" if case.shards_weights else str(trainer.strategy.root_device)
        expect(case, "load_from_checkpoint gives a module on", {str(loaded.device), *devices_of(loaded)}, {place})


@contextlib.contextmanager
def _own_folder(name):
    before = Path.cwd()
    Path(name).mkdir(exist_ok=True)
    os.chdir(name)
    gc.collect()
    gc.disable()  # memory that only a collection frees is memory that is left
    try:
        yield
    finally:
        gc.enable()
        os.chdir(before)


def _whole_weights(model):
    state = model.state_dict()
    if any(hasattr(value, "full_tensor") for value in state.values()):  # NCCL gathers on the device only
        state = whole({name: value.cuda() for name, value in state.items()})
    return {name: value.cpu() for name, value in state.items()}


def run_case(case, on_gpus=True):
    """What the user gets from this case, on GPUs or from one CPU process."""
    with _own_folder(f"{case} on {'GPUs' if on_gpus else 'the CPU'}"):
        trainer, model = make_trainer(case, on_gpus), Model(case.step, is_fused(case))
        check = check_handed_back if on_gpus else lambda *_: None
        trainer.fit(model)
        check(case, trainer, model, "fit")
        got = {"weights": _whole_weights(model), "metrics": dict(trainer.callback_metrics)}
        if trainer.is_global_zero:
            with open("logs/lightning_logs/version_0/metrics.csv") as file:
                names = ("step", "loss_step", "loss_epoch", "worst_step", "val")
                got["rows"] = [[float(row[n] or 0) for n in names] for row in csv.DictReader(file) if row["epoch"]]
            got["saved"] = Model.load_from_checkpoint("saved.ckpt", map_location="cpu").state_dict()
            if on_gpus:
                check_loading(case, trainer)
        if case.strategy in SPAWNING:  # each call takes seconds
            return got

        got["tested"] = trainer.test(model, verbose=False)
        check(case, trainer, model, "test")
        predictions = trainer.predict(model, gather_predictions=True)
        check(case, trainer, model, "predict")
        expect(case, "the predictions are on", devices_of(predictions), HOST)
        got["predictions"] = torch.cat(predictions).float()

        if on_gpus and case.checkpoint != "weights":
            trainer, model = make_trainer(case, on_gpus), Model(case.step, is_fused(case))
            trainer.fit(model, ckpt_path="saved.ckpt")
            check(case, trainer, model, "resuming")
            differing = [name for name, value in _whole_weights(model).items() if not value.equal(got["weights"][name])]
            expect(case, "after resuming, other bits are in", differing, [])
        if on_gpus and case.strategy in FORKING:
            expect(case, "the parent of forked ranks has started CUDA", torch.cuda.is_initialized(), False)
        return got


def run_cases(cases):
    return [run_case(case) for case in cases]
