"""`examples/gpt.py --cuda-graph` learns, is stopped by SIGTERM, and resumes with the same bits."""

import contextlib
import io
import re
import signal
from functools import partial
from pathlib import Path

import gpt
import pytest
import torch
from graph_kit import CountingCUDA
from strategy_kit import ranks

import fulmen as L

STEPS, STOP = 40, 19


def stop(module, *_):
    if (module.global_step, module.global_rank) == (STOP, 0):
        signal.raise_signal(signal.SIGTERM)


def check(patch, *flags):
    """The example's own `main`, with a narrower model, on the text of its source."""
    patch.setattr(gpt.GPT.__init__, "__defaults__", (16, 1, 2, 64, 3e-2))
    patch.setattr(gpt, "Text", partial(gpt.Text, batch_size=4))

    def run(out, *more):
        accelerator = CountingCUDA()
        with patch.context() as inner, contextlib.redirect_stdout(io.StringIO()) as printed:
            inner.setattr(L, "Trainer", partial(L.Trainer, accelerator=accelerator))
            gpt.main(["--cuda-graph", "--text", gpt.__file__, "--steps", str(STEPS), "--out", out, *flags, *more])
        assert accelerator.counts["replays"]
        return [float(loss) for loss in re.findall(r"validation loss (\S+)", printed.getvalue())]

    losses = run("whole")
    with patch.context() as inner, pytest.raises(SystemExit) as stopped:
        inner.setattr(gpt.GPT, "on_train_batch_end", stop)
        run("cut")
    assert stopped.value.code == 128 + signal.SIGTERM
    later_losses = run("cut", "--resume")

    ends = [torch.load(next(Path(out).rglob(f"*step={STEPS}.ckpt"))) for out in ("whole", "cut")]
    whole, resumed = ((end["state_dict"], end["optimizer_states"][0]["state"]) for end in ends)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    if L.utilities.rank_zero_only.rank == 0:
        assert len(losses) == 5 and losses[-1] < losses[0] - 0.2 and later_losses == losses[2:]


@pytest.mark.gpu
def test_on_one_gpu(monkeypatch):
    check(monkeypatch)


@pytest.mark.long
@pytest.mark.gpu(count=2)
@ranks(2)
def test_under_ddp():
    check(pytest.MonkeyPatch(), "--strategy", "ddp", "--devices", "2")
