"""Each example runs, and learns."""

import re
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from fulmen.cli import LightningCLI
from fulmen.strategies import StrategyRegistry

ROOT = Path(__file__).parents[1]


@pytest.fixture
def forked_ranks(monkeypatch):
    """Every name starts its ranks by forking, as the test is no script to run again. Launchers have their own tests."""
    for entry in StrategyRegistry.values():
        if "start_method" in entry["init_params"] or entry["strategy_name"].startswith("fsdp"):
            monkeypatch.setitem(entry["init_params"], "start_method", "fork")


@pytest.mark.parametrize(
    "strategy", [name for name in StrategyRegistry if "find_unused" not in name or "ddp_find" in name]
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


def test_fine_tuning_under_fsdp_goes_on_where_it_stopped(forked_ranks, monkeypatch):
    """A GPT-2 of a few thousand weights stands in for the pretrained one."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    import finetune
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    (tokenizer := ByteLevelBPETokenizer()).train_from_iterator([finetune.__doc__], 257, special_tokens=["<end>"])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained("tiny")
    sizes = {"vocab_size": 257, "n_positions": 48, "n_embd": 8, "n_layer": 2, "n_head": 2}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained("tiny")

    for out, steps in (("broken", 2), ("broken", 5), ("unbroken", 5)):
        finetune.main(["--model=tiny", f"--out={out}", f"--steps={steps}"])

    resumed, unbroken = (
        torch.load(f"{out}/finetune/version_0/checkpoints/last.ckpt") for out in ("broken", "unbroken")
    )
    assert resumed["global_step"] == 5
    torch.testing.assert_close(resumed["state_dict"], unbroken["state_dict"], rtol=0, atol=0)
