"""A save does not grow dearer with the checkpoints before it."""

from pathlib import Path

import torch
from kit import OneWeight, batches, trainer

from fulmen.callbacks import ModelCheckpoint


def test_keeping_every_checkpoint_adds_no_record_for_each_score():
    class Scored(OneWeight):
        def training_step(self, batch, batch_idx):
            self.log("score", batch.mean())
            return super().training_step(batch, batch_idx)

    def run(steps):
        saver = ModelCheckpoint("saved", "{step}", "score", save_top_k=-1, every_n_train_steps=1)
        trainer(max_steps=steps, callbacks=[saver]).fit(Scored(), batches(3, 0.1, 9, 0.1, 9, 2), ckpt_path="last")
        return saver

    run(3)
    saver = run(6)
    assert [Path(path).stem for path in (saver.best_model_path, saver.kth_best_model_path)] == ["step=2", "step=3"]
    torch.testing.assert_close(
        list(saver.best_k_models.values()), list(torch.tensor([3, 0.1, 9, 0.1, 9, 2])), rtol=0, atol=0
    )
    saved = torch.load("saved/step=6.ckpt")["callbacks"][saver.state_key]["best_k_models"]
    assert list(map(type, saved.values())) == [float] * 6
