"""Each example runs, and learns."""

import inspect
import re
import sys
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from strategy_kit import on_forked_ranks

from fulmen.cli import LightningCLI
from fulmen.strategies import StrategyRegistry

ROOT = Path(__file__).parents[1]


@pytest.fixture
def forked_ranks(monkeypatch):
    """Every name starts its ranks by forking, as the test is no script to run again. Launchers have their own tests."""
    for entry in StrategyRegistry.values():
        if "start_method" in {*entry["init_params"], *inspect.signature(entry["strategy"]).parameters}:
            monkeypatch.setitem(entry["init_params"], "start_method", "fork")


NAMES = [name for name in StrategyRegistry if "find_unused" not in name or "ddp_find" in name]
NAMES = [name for name in NAMES if not name.startswith("expert_parallel")]  # which refuses a model without experts
ALIKE_WHEN_FORKED = re.compile("_(spawn|fork|notebook|false)$")


@pytest.mark.long(but_for=["single_device", "pipeline_parallel"])
@pytest.mark.parametrize(
    "strategy", [pytest.param(name, marks=[pytest.mark.long] * bool(ALIKE_WHEN_FORKED.search(name))) for name in NAMES]
)
def test_the_gpt_learns_under_every_name(strategy, forked_ranks, monkeypatch, capfd):
    import gpt

    monkeypatch.setattr(gpt.GPT.__init__, "__defaults__", (16, 2, 2, 64, 3e-2))
    monkeypatch.setattr(gpt, "Text", partial(gpt.Text, batch_size=4))
    Path("text.txt").write_bytes(Path(gpt.__file__).read_bytes())
    gpt.main(
        [
            "--strategy",
            strategy,
            "--devices",
            "1" if strategy == "single_device" else "2",
            "--steps",
            "5",
            "--text",
            "text.txt",
        ]
    )

    output = capfd.readouterr().out
    losses = [float(loss) for loss in re.findall(r"validation loss (\S+)", output)]
    assert len(losses) == 5 and losses[-1] < losses[0]
    assert re.search(r"A sample from .*\.ckpt:\n\nThe ", output)


def test_the_gpts_configs(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT)])
    small, large = (f"--config={ROOT}/examples/{name}.yaml" for name in ("gpt", "gpt_124m"))
    cli = LightningCLI(
        args=["fit", small, "--trainer.max_steps=2", "--trainer.val_check_interval=2", "--data.most_bytes=9999"]
    )
    assert cli.trainer.global_step == 2 and Path(cli.trainer.checkpoint_callback.best_model_path).exists()

    with torch.device("meta"):
        model = LightningCLI(args=[small, large, "--trainer.accelerator=cpu"], run=False).model
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6, 0) in (124, 125)


def test_the_digits_classifier_reaches_97_percent():
    import digits

    assert digits.main() >= 0.97


@pytest.mark.long
def test_the_gan_learns_where_digits_have_ink():
    import gan

    real = torch.tensor(gan.load_digits().data).mean(0) / 16
    drawn = gan.main(["--epochs", "20"])(500).mean(0)
    assert torch.corrcoef(torch.stack([real, drawn]))[0, 1] > 0.7


def test_own_plugins_train_on_two_ranks():
    import own_plugins

    try:
        assert own_plugins.main() > 0.9
    finally:
        StrategyRegistry.remove("one_bucket")


def test_the_loop_on_fabric_learns_and_goes_on_with_the_same_bits(capsys):
    import own_loop

    for folder, steps in (("broken", 30), ("broken", 100), ("unbroken", 100)):
        own_loop.main([f"--folder={folder}", f"--steps={steps}"])
    assert float(capsys.readouterr().out.split()[-1]) > 0.9
    resumed, unbroken = (torch.load(f"{folder}/last.ckpt")["model"] for folder in ("broken", "unbroken"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_fine_tuning_under_fsdp_goes_on_where_it_stopped_and_exports(capfd):
    import finetune
    from weights_kit import assert_same, pretrained_with_tokenizer, read

    source = pretrained_with_tokenizer("tiny")

    def in_rank():
        finetune.Docstrings = cache(finetune.Docstrings)  # parsing takes longer than training
        for out, steps, lora in (("broken", 2, 0), ("broken", 5, 0), ("unbroken", 5, 0), ("unbroken", 5, 2)):
            finetune.main([f"--model={source}", f"--out={out}", f"--steps={steps}", f"--lora={lora}"])

    on_forked_ranks(2, in_rank)
    assert_same(read("broken/finetune/full/tuned"), read("unbroken/finetune/full/tuned"), 0)
    losses = re.findall(r"Held-out loss: (\S+) before, (\S+) after", output := capfd.readouterr().out)
    assert len(losses) == output.count(finetune.PROMPT) == 4
    assert all(float(after) < float(before) for before, after in losses)


@pytest.mark.long
def test_the_estimate_for_70b_has_a_row_for_each_stage(capfd):
    """With two of the 80 blocks."""
    import estimate_70b

    estimate_70b.main(["--layers=2", "--pipeline=2", "--rows=1"])
    memory, traffic = capfd.readouterr().out.split("\n\n")
    assert [line.split()[8:10] + line.split()[-1:] for line in memory.splitlines()[1:]] == [
        ["512", rank, "yes"] for rank in ("0", "256")
    ]
    assert all(f" {name}  " in traffic for name in ("tensor", "pipeline", "context", "data and context"))
