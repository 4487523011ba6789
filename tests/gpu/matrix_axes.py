"""The axes of the GPU matrix, and the cases that are drawn from them."""

import functools
import itertools
from dataclasses import dataclass

import torch
from breadth import IS_FULL
from strategy_kit import Block

from fulmen import callbacks, loggers
from fulmen.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy

LOG_EVERY = 4


def _fsdp(**options):
    return lambda shards: FSDPStrategy(state_dict_type="sharded" if shards else "full", **options)


# These run in ranks that were started for them. Each takes whether checkpoints are to be sharded.
IN_RANKS = {
    "ddp": lambda shards: "ddp",
    "ddp_unused": lambda shards: DDPStrategy(find_unused_parameters=True, gradient_as_bucket_view=True),
    "ddp_sharded": lambda shards: "ddp_sharded",
    "fsdp": _fsdp(),
    "fsdp_grad_op": _fsdp(sharding_strategy="SHARD_GRAD_OP", forward_prefetch=True),
    "fsdp_no_shard": _fsdp(sharding_strategy="NO_SHARD"),
    "fsdp_hybrid": _fsdp(sharding_strategy="HYBRID_SHARD", device_mesh=(1, 2)),
    "fsdp_recompute": _fsdp(activation_checkpointing_policy={Block}),
    "fsdp_cpu_offload": _fsdp(cpu_offload=True),
    "tensor_parallel": lambda shards: ModelParallelStrategy(1, 2, shards),
    "data_parallel_mesh": lambda shards: ModelParallelStrategy(2, 1, shards),
}
IN_ONE_PROCESS = ["single_device", "dp"]
FORKING = ["ddp_notebook", *["ddp_fork"] * IS_FULL]
SPAWNING = ["ddp_spawn", *["ddp_sharded_spawn", "fsdp_spawn"] * IS_FULL]
STRATEGIES = [*IN_ONE_PROCESS, *IN_RANKS, *FORKING, *SPAWNING]

# A few roundings of a weight near 1 in each type. The CPU and CUDA also autocast different operations.
TOLERANCES = {
    "32-true": 1e-5,
    "64-true": 1e-7,  # the module takes its loss in float32
    "16-mixed": 2e-3,
    "bf16-mixed": 1.6e-2,
    "16-true": 4e-3,
    "bf16-true": 3.2e-2,
}
CHECKPOINTS = ["plain", "async", "weights", "window", "sharded", "async sharded"]
STEPS = ["plain", "weighted", "manual", "scheduled"]


class Writer(callbacks.BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, *_):
        assert prediction.device.type == module.device.type


class Thawing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.head)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.head, optimizer)


def _positive_rows(rows):
    return (rows[:, 0] > 0).sum()  # on the device, as the sum of an attention mask is


CALLBACKS = {
    "DeviceStatsMonitor": callbacks.DeviceStatsMonitor,
    "EarlyStopping": lambda: callbacks.EarlyStopping("val"),
    "LambdaCallback": lambda: callbacks.LambdaCallback(on_train_batch_end=_look_at_metrics),
    "LearningRateMonitor": lambda: callbacks.LearningRateMonitor("step", log_momentum=True),
    "ModelCheckpoint": lambda: callbacks.ModelCheckpoint("best", monitor="val", save_last=True),
    "ModelSummary": callbacks.ModelSummary,
    "OnExceptionCheckpoint": lambda: callbacks.OnExceptionCheckpoint("failed"),
    "BasePredictionWriter": Writer,
    "ThroughputMonitor": lambda: callbacks.ThroughputMonitor(len, _positive_rows),
    "Timer": lambda: callbacks.Timer("00:01:00:00"),
    "TQDMProgressBar": callbacks.TQDMProgressBar,
    "RichModelSummary": callbacks.RichModelSummary,
    "RichProgressBar": callbacks.RichProgressBar,
    "SpikeDetection": lambda: callbacks.SpikeDetection(rtol=1e3),
    "GradientAccumulationScheduler": lambda: callbacks.GradientAccumulationScheduler({1: 2}),
    "BackboneFinetuning": lambda: callbacks.BackboneFinetuning(1),
    "BaseFinetuning": Thawing,
    "EMAWeightAveraging": lambda: callbacks.EMAWeightAveraging(decay=0.5),
    "WeightAveraging": callbacks.WeightAveraging,
    "StochasticWeightAveraging": lambda: callbacks.StochasticWeightAveraging(0.02, 1, device=None),
    "BatchSizeFinder": lambda: callbacks.BatchSizeFinder(init_val=6, max_val=12, steps_per_trial=1),
    "LearningRateFinder": lambda: callbacks.LearningRateFinder(num_training_steps=3, update_attr=False),
}
_AVERAGING = ("EMAWeightAveraging", "WeightAveraging", "StochasticWeightAveraging")
_STEERING = ("GradientAccumulationScheduler", "BackboneFinetuning", "BaseFinetuning", "LearningRateFinder")
# Callbacks that change no weight can share a run.
CALLBACK_SETS = [
    ("DeviceStatsMonitor", "LearningRateMonitor", "ThroughputMonitor", "ModelSummary", "TQDMProgressBar", "Timer"),
    ("EarlyStopping", "ModelCheckpoint", "OnExceptionCheckpoint", "BasePredictionWriter", "LambdaCallback"),
    ("RichModelSummary", "RichProgressBar", "SpikeDetection"),
    *[(name,) for name in (*_AVERAGING, *_STEERING, "BatchSizeFinder")],
]


def _look_at_metrics(trainer, *_):
    assert torch.is_tensor(trainer.callback_metrics["loss"]) and torch.is_tensor(trainer.logged_metrics["loss_step"])


# Every run has a CSVLogger. These come beside it, each with the package that it needs.
LOGGERS = {
    "TensorBoardLogger": ("tensorboard", lambda: loggers.TensorBoardLogger("board", log_graph=True)),
    "WandbLogger": ("wandb", lambda: loggers.WandbLogger(offline=True, log_model=False)),
    "MLFlowLogger": ("mlflow", lambda: loggers.MLFlowLogger(log_model=True)),
    "CometLogger": ("comet_ml", lambda: loggers.CometLogger(offline=True, save_dir="comet", log_env_details=False)),
}


@dataclass(frozen=True)
class Case:
    strategy: str
    precision: str = "32-true"
    checkpoint: str = "plain"
    step: str = "plain"
    callbacks: tuple[str, ...] = ()
    loggers: tuple[str, ...] = ()

    def __str__(self):
        return ",".join([self.strategy, self.precision, self.checkpoint, self.step, *self.callbacks[:1], *self.loggers])

    @property
    def shards_weights(self):
        return "fsdp" in self.strategy or self.strategy in ("tensor_parallel", "data_parallel_mesh")

    @property
    def is_offered(self):
        """Whether Fulmen has this combination. It refuses the others by name."""
        chosen, is_manual = set(self.callbacks), self.step == "manual"
        return not (
            ("sharded" in self.checkpoint and not (self.shards_weights and self.strategy in IN_RANKS))
            or (self.shards_weights and chosen & {*_AVERAGING, "BackboneFinetuning", "BaseFinetuning"})
            or ("BatchSizeFinder" in chosen and self.strategy not in IN_ONE_PROCESS)
            or (is_manual and (self.strategy == "dp" or self.checkpoint == "window"))
            or (is_manual and chosen & {"StochasticWeightAveraging", *_STEERING})
            or (self.checkpoint == "window" and "GradientAccumulationScheduler" in chosen)
            or (self.step == "scheduled" and chosen & {"StochasticWeightAveraging", *_STEERING})
        )


# The cases of each strategy in the short run, if more than one.
_COUNTS = {"single_device": 11, "dp": 4, "ddp": 4, "ddp_sharded": 2, "fsdp": 2, "tensor_parallel": 2}


def _traits(case):
    values = list(vars(case).items())
    return {*values, *itertools.combinations(values, 2)}


def _novelty(traits):
    """A new value counts most, then one that is new under this strategy, then any new pair."""
    return sum(100 if isinstance(first, str) else 10 if first[0] == "strategy" else 1 for first, _ in traits)


@functools.cache
def _all_cases():
    """Each case is the one that adds most to those before it."""
    chosen, seen = [Case("data_parallel_mesh")], set()  # one file with weights that were sharded and ones that were not
    chosen.append(Case("ddp_sharded", step="weighted"))  # a fused kernel's state, which is divided
    chosen.append(Case("ddp_unused", step="manual"))  # gradients that are left in DDP's buckets
    for strategy in STRATEGIES:
        product = itertools.product([strategy], TOLERANCES, CHECKPOINTS, STEPS, CALLBACK_SETS)
        offered = {case: _traits(case) for values in product if (case := Case(*values)).is_offered}
        in_full = 1 if strategy in SPAWNING else len(CALLBACK_SETS) + 1
        for _ in range(in_full if IS_FULL else _COUNTS.get(strategy, 1)):
            chosen.append(max(offered, key=lambda case, offered=offered: _novelty(offered[case] - seen)))
            seen |= offered.pop(chosen[-1])
    return chosen


def cases_of(strategy):
    return [case for case in _all_cases() if case.strategy == strategy]
