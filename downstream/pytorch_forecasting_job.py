"""pytorch-forecasting: find a learning rate, fit a Temporal Fusion Transformer, load the best checkpoint, predict."""

import json
import os

import lightning.pytorch as pl
import numpy as np
import pandas as pd
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from pytorch_forecasting import QuantileLoss, TemporalFusionTransformer, TimeSeriesDataSet
from pytorch_forecasting.tuning import Tuner  # Lightning 2.6.6's own Tuner cannot reload this model


def main():
    pl.seed_everything(0)
    rng = np.random.default_rng(0)
    t = np.arange(60)
    df = pd.concat(
        (
            pd.DataFrame(
                {
                    "shop": f"s{i}",
                    "t": t,
                    "phase": np.sin(2 * np.pi * t / 12),
                    "y": 10 + i + 3 * np.sin(2 * np.pi * t / 12) + rng.normal(0, 0.2, len(t)),
                }
            )
            for i in range(3)
        ),
        ignore_index=True,
    )
    train = TimeSeriesDataSet(
        df[df.t < 56],
        time_idx="t",
        target="y",
        group_ids=["shop"],
        max_encoder_length=12,
        max_prediction_length=4,
        static_categoricals=["shop"],
        time_varying_known_reals=["phase"],
        time_varying_unknown_reals=["y"],
    )
    val = TimeSeriesDataSet.from_dataset(train, df, predict=True, stop_randomization=True)
    train_dl = train.to_dataloader(train=True, batch_size=16)
    val_dl = val.to_dataloader(train=False, batch_size=16)

    def new_model():
        return TemporalFusionTransformer.from_dataset(
            train,
            hidden_size=8,
            attention_head_size=1,
            hidden_continuous_size=4,
            dropout=0.1,
            loss=QuantileLoss(),
            learning_rate=0.03,
            optimizer="adam",
            reduce_on_plateau_patience=1,
        )

    finder = Tuner(pl.Trainer(accelerator="cpu", gradient_clip_val=0.1)).lr_find(
        new_model(), train_dataloaders=train_dl, val_dataloaders=val_dl, min_lr=1e-4, max_lr=0.3, num_training=16
    )

    pl.seed_everything(1)  # the figures below do not depend on the search above
    trainer = pl.Trainer(
        max_epochs=3,
        accelerator="cpu",
        gradient_clip_val=0.1,
        limit_train_batches=6,
        log_every_n_steps=2,
        logger=TensorBoardLogger("logs"),
        callbacks=[EarlyStopping("val_loss", patience=2), LearningRateMonitor(), ModelCheckpoint(monitor="val_loss")],
    )
    trainer.fit(new_model(), train_dataloaders=train_dl, val_dataloaders=val_dl)
    path = trainer.checkpoint_callback.best_model_path
    best = TemporalFusionTransformer.load_from_checkpoint(path, weights_only=False)  # a file we just wrote
    out = best.predict(val_dl, return_y=True, return_index=True, trainer_kwargs={"accelerator": "cpu"})
    return {
        "suggested_lr": round(float(finder.suggestion()), 6),
        "global_step": trainer.global_step,
        "best_checkpoint": os.path.basename(path),
        "train_loss_epoch": round(float(trainer.callback_metrics["train_loss_epoch"]), 6),
        "val_loss": round(float(trainer.callback_metrics["val_loss"]), 6),
        "reloaded_mae": round(float((out.output - out.y[0]).abs().mean()), 6),
    }


if __name__ == "__main__":
    print("\n" + json.dumps(main()))
