"""Scripts for DeepSpeed give a plain loop's result, and each setting is honoured, refused or listed."""

import json
import os
from pathlib import Path

import pytest
import torch
from breadth import breadth
from language_kit import in_small
from split_kit import on
from strategy_kit import (
    GLOBAL_BATCH,
    ROWS,
    Net,
    assert_same_weights,
    batches_for,
    fit,
    loader_for,
    make_trainer,
    plain_loop,
    ranks,
)

import fulmen as L
from fulmen.errors import CheckpointError, MisconfigurationException
from fulmen.plugins import KubeflowEnvironment
from fulmen.strategies import DDPStrategy, DeepSpeedStrategy, StrategyRegistry
from fulmen.strategies.deepspeed.optimizers import build_scheduler
from fulmen.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict

NAMES = [name for name in StrategyRegistry.available_strategies() if name.startswith("deepspeed")]


class Watched(Net):
    def on_train_batch_end(self, *_):
        self.is_whole = all(type(each) is torch.nn.Parameter for each in self.parameters())
        moments = [state["exp_avg"] for state in self.trainer.optimizers[0].state.values() if state]
        moments = [each.to_local() if hasattr(each, "to_local") else each for each in moments]
        self.state_share = sum(each.numel() for each in moments) / sum(each.numel() for each in self.parameters())
        self.state_devices = {each.device.type for each in moments}


@on(2)
@ranks(2)
def test_each_name_gives_a_plain_loops_weights_and_resumes(accelerator):
    assert len(NAMES) == 6
    expected = plain_loop(Net("adam"), clip=("norm", 0.5))
    for name in breadth(["deepspeed_stage_2_offload", "deepspeed_stage_3"], NAMES):
        model = Watched("adam")
        flags = {"accelerator": accelerator, "gradient_clip_val": 0.5}
        first = make_trainer(name, 2, max_steps=2, **flags)
        first.fit(Net("adam"), loader_for(first))
        first.save_checkpoint(f"{name}.ckpt")
        trainer = make_trainer(name, 2, **flags)
        trainer.fit(model, loader_for(trainer), ckpt_path=f"{name}.ckpt")
        assert_same_weights(model, expected, label=name)
        assert model.is_whole == ("3" not in name) and 0.3 < model.state_share < 0.7
        assert model.state_devices == {"cpu" if "offload" in name else accelerator}
        assert isinstance(trainer.strategy, DDPStrategy)

        trainer.save_checkpoint(f"{name}.last")
        if trainer.is_global_zero:
            converted = convert_zero_checkpoint_to_fp32_state_dict(f"{name}.last", f"{name}.pt")
            assert "optimizer_states" not in converted
            assert_same_weights(Net.load_from_checkpoint(f"{name}.pt", map_location="cpu"), expected)
            torch.testing.assert_close(torch.load(f"{name}.pt")["state_dict"], converted["state_dict"])


class Wrapping(torch.optim.Optimizer):
    """It shares its groups with the optimizer inside, which has the state."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner = inner

    def step(self, closure=None):
        return self.inner.step(closure)


@pytest.mark.gpu
@ranks(2)
def test_an_optimizer_inside_another_keeps_its_state_on_the_host():
    class Wrapped(Net):
        def configure_optimizers(self):
            return Wrapping(torch.optim.Adam(self.parameters(), 0.01))

    fit(model := Wrapped(), "deepspeed_stage_2_offload", 2, accelerator="cuda")
    assert_same_weights(model, plain_loop(Wrapped()))


class WithoutOptimizer(Net):
    configure_optimizers = L.LightningModule.configure_optimizers


CONFIG = {
    "train_batch_size": 2 * GLOBAL_BATCH,
    "train_micro_batch_size_per_gpu": GLOBAL_BATCH // 2,
    "gradient_clipping": 0.3,
    "optimizer": {"type": "Adam", "params": {"lr": 0.5, "betas": [0.8, 0.9], "eps": 1e-4, "weight_decay": 0.3}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 0.01, "warmup_max_lr": 0.03, "warmup_num_steps": 2}},
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8, "stage3_max_live_parameters": "auto"},
}


@ranks(2)
def test_a_config_from_a_file_is_honoured_with_what_the_script_changes_in_it():
    class Reference(Net):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 1.0, (0.8, 0.9), 1e-4, weight_decay=0.3)
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, [0.01, 0.01, 0.03, 0.03].__getitem__)
            return [optimizer], [{"scheduler": schedule}]

    path = Path(f"config {os.environ['RANK']}.json")
    path.write_text(json.dumps(CONFIG, indent=2).replace("\n", "\r\n"), encoding="utf-8-sig")
    for stage in (0, 3):
        trainer = make_trainer(DeepSpeedStrategy(config=path), 2)
        trainer.strategy.config["zero_optimization"]["stage"] = stage
        trainer.strategy.config["zero_force_ds_cpu_optimizer"] = False
        model = WithoutOptimizer()
        with in_small() as notes:
            trainer.fit(model, batches_for(trainer))
        assert_same_weights(model, plain_loop(Reference(), accumulate=2, clip=("norm", 0.3)))
        assert trainer.strategy.plan.is_sharded == (stage == 3)
        listed = "no effect: zero_force_ds_cpu_optimizer, zero_optimization.reduce_bucket_size.\n"
        assert notes.text.count(listed) == notes.text.count("no effect") == trainer.is_global_zero


@pytest.mark.long
@on(2)
@ranks(2)
def test_precision_from_the_config_and_a_loop_under_fabric(accelerator):
    for stage in (2, 3):
        config = {"zero_optimization": {"stage": stage}, "bf16": {"enabled": True}}
        trainer = fit(model := Net(), DeepSpeedStrategy(config=config), 2, accelerator=accelerator)
        assert trainer.precision == "bf16-mixed"
        assert_same_weights(model, plain_loop(Net(), "bf16-mixed"), tolerance=5e-3)
        strategy = DeepSpeedStrategy(stage=stage, offload_optimizer=True, loss_scale=64)
        trainer = fit(model := Net(), strategy, 2, accelerator=accelerator, precision="16-mixed")
        assert trainer.precision_plugin.scaler.get_scale() == 64
        assert_same_weights(model, plain_loop(Net()), tolerance=5e-3)

        fabric = L.Fabric(accelerator=accelerator, devices=2, strategy=f"deepspeed_stage_{stage}_offload")
        fabric.launch()
        net = Net()
        model, optimizer = fabric.setup(net, net.configure_optimizers())
        for rows in fabric.to_device(batches_for(fabric)):
            optimizer.zero_grad()
            fabric.backward(torch.nn.functional.mse_loss(model(rows), rows[:, 5:]))
            optimizer.step()
        assert_same_weights(model.cpu(), plain_loop(Net()))


@pytest.mark.parametrize(
    ("name", "options", "rates"),
    [
        (
            "WarmupLR",
            {"warmup_min_lr": 0.1, "warmup_max_lr": 1, "warmup_num_steps": 4},
            [0.1, 0.1, 0.55, 0.813233, 1, 1],
        ),
        ("WarmupLR", {"warmup_num_steps": 1, "warmup_type": "linear"}, [0, 0, 0.25, 0.5, 0.5]),
        (
            "WarmupDecayLR",
            {
                "total_num_steps": 6,
                "warmup_min_lr": 0.1,
                "warmup_max_lr": 1,
                "warmup_num_steps": 3,
                "warmup_type": "linear",
            },
            [0.1, 0.1, 0.4, 0.7, 1, 0.7, 0.4, 0.1, 0.1],
        ),
        (
            "WarmupCosineLR",
            {"total_num_steps": 6, "warmup_min_ratio": 0.1, "warmup_num_steps": 3, "cos_min_ratio": 0.2},
            [0, 0.05, 0.333918, 0.5, 0.4, 0.2, 0.1, 0.1, 0.1],
        ),
    ],
)
def test_schedules_give_the_rates_that_those_of_deepspeed_0_20_gave(name, options, rates):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.5)
    scheduler = build_scheduler({"type": name, "params": options}, optimizer)
    for rate in rates:
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rate, abs=1e-6)
        optimizer.step()
        scheduler.step()


@ranks(1)
def test_what_cannot_be_honoured_is_refused_by_name():
    cases = [
        ({"optimizer": {"type": "OneBitAdam"}}, {}, "optimizer.type='OneBitAdam'"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}, {}, "optimizer.params.lr='auto'"),
        ({"optimizer": {"type": "Adam", "params": {"bias_correction": False}}}, {}, "params.bias_correction"),
        ({"scheduler": {"type": "OneCycle"}}, {}, "scheduler.type='OneCycle'"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, {}, "without total_num_steps"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, {}, "offload_param.device='nvme'"),
        ({"zero_optimization": {"stage": 3, "zero_quantized_weights": True}}, {}, "zero_quantized_weights"),
        ({"zero_optimization": {"stage": "2"}}, {}, "stage='2'"),
        ({"gradient_cliping": 1.0}, {}, "Did you mean 'gradient_clipping'"),
        ({"gradient_clipping": 1.0}, {"gradient_clip_val": 0.5}, "gradient_clip_val=0.5, but"),
        ({"gradient_accumulation_steps": 2}, {"accumulate_grad_batches": 4}, "accumulate_grad_batches=4, but"),
        ({"train_batch_size": 10, "train_micro_batch_size_per_gpu": 4}, {}, "train_batch_size"),
        ({"fp16": {"enabled": True}}, {"precision": "bf16-mixed"}, "contradicts"),
        ({"bf16": {"enabled": False}}, {"precision": "bf16-mixed"}, "contradicts"),
    ]
    for config, flags, message in cases:
        with pytest.raises(MisconfigurationException, match=message):
            fit(Net(), DeepSpeedStrategy(config=config), 1, ROWS[:GLOBAL_BATCH], **flags)
    fabric = L.Fabric(accelerator="cpu", devices=1, strategy=DeepSpeedStrategy(config={"gradient_clipping": 1}))
    with pytest.raises(MisconfigurationException, match="gradient_clipping under Fabric"):
        fabric.setup(Net())


def test_bad_files_and_arguments():
    Path("comma.json").write_text('{"zero_optimization": {"stage": 2,}}')
    for arguments, message in (
        ({"config": "comma.json"}, "comma.json is not valid JSON.*line 1"),
        ({"config": "absent.json"}, "absent.json cannot be read"),
        ({"overlap_com": True}, "Did you mean 'overlap_comm'"),
    ):
        with pytest.raises(MisconfigurationException, match=message):
            DeepSpeedStrategy(**arguments)
    Path("theirs").mkdir()
    Path("theirs/latest").write_text("checkpoint")
    with pytest.raises(CheckpointError, match="written by DeepSpeed itself"):
        convert_zero_checkpoint_to_fp32_state_dict("theirs", "weights.pt")
    with pytest.raises(MisconfigurationException, match="would replace"):
        convert_zero_checkpoint_to_fp32_state_dict("last.ckpt", "last.ckpt")


def test_only_arguments_that_were_changed_are_listed():
    for strategy, listed in (
        (DeepSpeedStrategy(stage=3), None),
        (DeepSpeedStrategy(logging_batch_size_per_gpu=4, overlap_comm=False), "logging_batch_size_per_gpu, zero_optim"),
    ):
        with in_small() as notes:
            make_trainer(strategy, 2).strategy.connect(Net())
        assert listed in notes.text if listed else not notes.text


@ranks(2)
def test_the_pods_of_kubeflow_are_a_node_each():
    del os.environ["LOCAL_RANK"], os.environ["NODE_RANK"]
    trainer = fit(model := Net(), "ddp", "auto", plugins=KubeflowEnvironment())
    assert (trainer.num_nodes, trainer.num_devices, trainer.local_rank) == (2, 1, 0)
    assert trainer.node_rank == trainer.global_rank == int(os.environ["RANK"])
    assert_same_weights(model, plain_loop(Net()))
    os.environ["LOCAL_RANK"] = os.environ["RANK"]
