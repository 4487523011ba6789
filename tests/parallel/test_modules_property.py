"""Awkward modules under every strategy equal a plain torch loop on the global batch, or are refused by name.

FULMEN_DRAWS multiplies the number of draws, and FULMEN_SEED chooses others.
"""

import os
import re
import warnings
from dataclasses import replace
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from awkward_modules import BATCH, Draw, Layer, build, by_torch_alone, global_batches
from breadth import breadth
from strategy_kit import make_trainer, on_ranks

import fulmen as L
from fulmen.errors import MisconfigurationException
from fulmen.strategies import DDPShardedStrategy, DDPStrategy, FSDPStrategy, ModelParallelStrategy
from fulmen.utils.shards import gather_whole, is_partial

TIMES, SEED = float(os.environ.get("FULMEN_DRAWS", 1)), int(os.environ.get("FULMEN_SEED", 0))
SOON = timedelta(seconds=60)  # a hang ends as an error
ON_RANKS = {
    "ddp": lambda draw: DDPStrategy(timeout=SOON),
    "ddp_find_unused": lambda draw: DDPStrategy(timeout=SOON, find_unused_parameters=True),
    "ddp_sharded": lambda draw: DDPShardedStrategy(timeout=SOON, find_unused_parameters=draw.seed % 2 == 0),
    "fsdp": lambda draw: FSDPStrategy(
        timeout=SOON,
        activation_checkpointing_policy={Layer} if draw.recompute == "policy" else None,
        sharding_strategy="SHARD_GRAD_OP" if draw.seed % 4 == 1 else "FULL_SHARD",
        auto_wrap_policy=set() if draw.seed % 8 == 3 else None,
    ),
}


def plan_for(draw):
    styles = ("colwise_gather_output", "rowwise_split_input") if draw.hidden % 2 else ("colwise", "rowwise")
    return {"blocks.*.up": styles[0], "blocks.*.down": styles[1], "wide": "colwise_gather_output"}


_splitting = partial(ModelParallelStrategy, 1, save_distributed_checkpoint=False, timeout=SOON)
SPLITTING = {
    "tensor_parallel": lambda draw: _splitting(2, tensor_parallel_plan=plan_for(draw)),
    "pipeline_parallel": lambda draw: _splitting(1, pipeline_parallel_size=2),
    "context_parallel": lambda draw: _splitting(1, context_parallel_size=2),
}
BUILDERS = ON_RANKS | SPLITTING

pytestmark = pytest.mark.timeout(300 * max(TIMES, 1))


def grounds_for_refusal(name, draw):
    """For each thing in the draw that the strategy may refuse, a pattern of the cause and the way out."""
    is_ddp = name.startswith("ddp")
    needs_gradient_on_one_rank = (draw.frozen, draw.sparse) == ("first", "one arm")  # the first unit's input
    couples = draw.norms == "total" or (draw.optimizer == "global statistic" and not draw.norms)
    grounds = {
        "meta device.*strategy='fsdp'": draw.meta and name not in ("fsdp", *SPLITTING),
        "manual optimization.*'ddp'": draw.manual and name == "dp",
        "no part in the loss.*find_unused": is_ddp
        and name != "ddp_find_unused"
        and (draw.unused or draw.side_loss == "only"),
        "two backward passes.*use_reentrant=False": is_ddp and draw.recompute == "reentrant",
        "statistics over all parameters.*'ddp'": couples and name in ("ddp_sharded", "pipeline_parallel"),
        "different sharded units.*auto_wrap_policy": name == "fsdp"
        and (draw.branch == "experts" or needs_gradient_on_one_rank),
        r"data was assigned to.*copy_": name == "fsdp" and (draw.teacher, draw.update) == ("blocks", "data ="),
    }
    is_tensor, is_pipeline, is_context = (name == each for each in SPLITTING)
    assigns_teacher = draw.teacher and draw.update == "data ="
    grounds |= {
        r"table.weight are one tensor.*tensor_parallel_plan": is_tensor and draw.sparse == "tied",
        r"weight.data was assigned.*copy_": is_tensor and draw.constraint in ("data =", "data *="),
        r"teacher.*data was assigned to.*copy_": (is_context or is_tensor) and assigns_teacher,
        "gradient of .* another stage.*grad_norm": is_pipeline and draw.hook in ("total norm", "each norm"),
        "needs automatic optimization": is_pipeline and draw.manual,
        "blocks.. runs inside a reentrant.*use_reentrant=False": is_pipeline and draw.recompute == "reentrant",
        "changes .* in place.*on_train_batch_start": is_pipeline and (draw.teacher or draw.constraint),
        "last block's output, or another strategy": is_context and draw.side_loss == "only",
    }
    return [pattern for pattern, applies in grounds.items() if applies]


class Watching(L.Callback):
    """Notes the module before the first step, as a meta build draws its own values, and the state after the last."""

    def on_train_start(self, trainer, module):
        self.first = {key: value.cpu().clone() for key, value in tensors_of(module).items()}

    def on_train_epoch_end(self, trainer, module):
        self.optimizer_state = trainer.strategy.get_optimizer_state(trainer.optimizers[0])


def tensors_of(module):
    named = (*module.named_parameters(), *module.named_buffers())
    return {name: gather_whole(tensor) if is_partial(tensor) else tensor.detach() for name, tensor in named}


def dense(state):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.cpu().to_dense(), state)


def outcome(name, draw, accelerator):
    devices, watching = 1 if name == "single_device" else 2, Watching()
    flags = {"accumulate_grad_batches": draw.accumulate, "accelerator": accelerator, "callbacks": [watching]}
    if draw.clip and not draw.manual:
        flags |= {"gradient_clip_val": 0.2, "gradient_clip_algorithm": draw.clip}
    if name in SPLITTING:
        flags |= {"activation_checkpointing": {Layer} if draw.recompute == "policy" else None}
    if name == "pipeline_parallel" and draw.buffers and not draw.manual:  # they would count the micro-batches
        flags |= {"micro_batch_size": BATCH}
    trainer = make_trainer(BUILDERS[name](draw) if name in BUILDERS else name, devices, **flags)
    rank, batches = trainer.global_rank, global_batches()
    if name == "context_parallel":
        batches = [rows.unflatten(0, (2, -1)) for rows in batches]
    elif name not in SPLITTING:
        batches = [rows[rank :: trainer.world_size] for rows in batches]
    module, reference = build(draw, draw.meta == "all ranks" or (draw.meta, rank) == ("rank 1", 1)), build(draw)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", module=r"awkward_modules|test_modules_property")
            warnings.filterwarnings(
                "ignore", "The stages of the pipeline take turns|The pipeline runs each batch whole"
            )
            trainer.fit(module, batches)
    except MisconfigurationException as error:
        if not any(re.search(pattern, str(error)) for pattern in grounds_for_refusal(name, draw)):
            raise
        return "refused"
    for key, tensor in tensors_of(reference).items() if draw.meta == "all ranks" else ():
        if key in dict(reference.named_parameters()):
            tensor.copy_(watching.first[key])
    expected, optimizer = by_torch_alone(reference)
    close = {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(dense(tensors_of(module)), tensors_of(expected), **close)
    if rank == 0:
        saved, wanted = watching.optimizer_state, optimizer.state_dict()
        for state in (saved, wanted):
            state["state"] = {key: value for key, value in state["state"].items() if value}
        torch.testing.assert_close(dense(saved["state"]), dense(wanted["state"]), **close)
        assert [numbers_of(group) for group in saved["param_groups"]] == [
            pytest.approx(numbers_of(group), rel=1e-4) for group in wanted["param_groups"]
        ]
    return "equal"


def numbers_of(group):
    return {key: value for key, value in group.items() if type(value) in (int, float)}


def check(names, count, accelerator):
    seen = []
    for seed in range(SEED * 10**6, SEED * 10**6 + max(round(count * TIMES), 1)):
        for name in names:
            draw = replace(Draw.of(seed), hidden=8 if name == "tensor_parallel" and seed % 3 else 7)
            try:
                seen.append(outcome(name, draw, accelerator))
            except Exception as error:
                raise AssertionError(f"{name}: {draw}") from error
            if name in BUILDERS:
                everyone = [None, None]
                dist.all_gather_object(everyone, seen[-1])
                assert everyone == [seen[-1]] * 2, f"{name}: {draw}"
    assert seen.count("equal") >= len(seen) // 2


def test_in_one_process():
    check(("single_device", "dp"), 40, "cpu")


def test_on_ranks():
    on_ranks(2, check, tuple(ON_RANKS), breadth(4, 12), "cpu")


def test_split():
    on_ranks(2, check, tuple(SPLITTING), breadth(4, 12), "cpu")


@pytest.mark.long
@pytest.mark.gpu(count=2)
def test_on_gpus():
    check(("single_device", "dp"), 10, "cuda")
    on_ranks(2, check, tuple(ON_RANKS), 12, "cuda")


@pytest.mark.gpu(count=2)
def test_a_refusal_inside_a_backward_pass_reads_no_gradient_that_is_being_reduced():
    assert on_ranks(2, outcome, "fsdp", replace(Draw.of(49), hidden=7), "cuda") == "refused"


@pytest.mark.long
def test_a_tie_that_the_plan_breaks_is_named_among_three_layers():
    assert on_ranks(2, outcome, "tensor_parallel", replace(Draw.of(89), hidden=8), "cpu") == "refused"


@pytest.mark.long
@pytest.mark.gpu(count=2)
def test_split_on_gpus():
    on_ranks(2, check, tuple(SPLITTING), 4, "cuda")
