"""darts: fit N-BEATS with checkpoints, forecast, save and load, then resume training from the last checkpoint."""

import json
import os

import numpy as np
import torch
from darts import TimeSeries
from darts.metrics import mae
from darts.models import NBEATSModel
from pytorch_lightning.callbacks import EarlyStopping


def main():
    rng = np.random.default_rng(0)
    t = np.arange(200)
    series = TimeSeries.from_values(np.sin(2 * np.pi * t / 12) + rng.normal(0, 0.05, len(t)))  # float64
    train, val, test = series[:140], series[140:188], series[188:]
    model = NBEATSModel(
        input_chunk_length=24,
        output_chunk_length=6,
        num_stacks=2,
        num_layers=2,
        layer_widths=16,
        n_epochs=3,
        batch_size=16,
        random_state=0,
        optimizer_kwargs={"lr": 1e-2},
        lr_scheduler_cls=torch.optim.lr_scheduler.StepLR,
        lr_scheduler_kwargs={"step_size": 2, "gamma": 0.5},
        model_name="job",
        work_dir=os.getcwd(),
        save_checkpoints=True,
        pl_trainer_kwargs={"accelerator": "cpu", "callbacks": [EarlyStopping("val_loss", patience=5)]},
    )
    model.fit(train, val_series=val)
    val_loss = float(model.trainer.callback_metrics["val_loss"])
    forecast = model.predict(12, series=series[:188])
    model.save("model.pt")
    again = NBEATSModel.load("model.pt").predict(12, series=series[:188])

    resumed = NBEATSModel.load_from_checkpoint("job", work_dir=os.getcwd(), best=False)
    resumed.fit(train, val_series=val, epochs=5)
    step, lr = resumed.trainer.global_step, resumed.trainer.optimizers[0].param_groups[0]["lr"]
    return {
        "val_loss": round(val_loss, 6),
        "test_mae": round(float(mae(test, forecast)), 6),
        "reload_max_diff": round(float(np.abs(forecast.values() - again.values()).max()), 6),
        "resumed_global_step": step,
        "resumed_lr": lr,
        "resumed_test_mae": round(float(mae(test, resumed.predict(12, series=series[:188]))), 6),
    }


if __name__ == "__main__":
    print("\n" + json.dumps(main()))
