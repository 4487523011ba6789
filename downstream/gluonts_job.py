"""GluonTS: fit DeepAR with validation, forecast, serialise the predictor, and forecast again."""

import json
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pandas as pd
from gluonts.dataset.pandas import PandasDataset
from gluonts.model import Predictor
from gluonts.torch import DeepAREstimator


def main():
    pl.seed_everything(0)
    values = 10 + 3 * np.sin(2 * np.pi * np.arange(132) / 12) + np.random.normal(0, 0.2, 132)
    frame = pd.DataFrame({"target": values.astype("float32")}, index=pd.period_range("2020-01-01", periods=132))
    past = PandasDataset(frame[:120])
    # DeepAR's forward pass samples. Lightning's summary lets that shift the random state, and Fulmen's does not.
    flags = {"max_epochs": 3, "accelerator": "cpu", "enable_model_summary": False}
    estimator = DeepAREstimator("D", 12, hidden_size=8, num_batches_per_epoch=5, lags_seq=[1, 12], trainer_kwargs=flags)
    trained = estimator.train_model(past, validation_data=past)
    trained.predictor.serialize(Path())

    def error(predictor):
        pl.seed_everything(1)
        return float(np.abs(next(iter(predictor.predict(past))).mean - values[120:]).mean())

    return {
        "global_step": trained.trainer.global_step,
        "val_loss": float(trained.trainer.callback_metrics["val_loss"]),
        "best_checkpoint": Path(trained.trainer.checkpoint_callback.best_model_path).name,
        "test_mae": error(trained.predictor),
        "reloaded_mae": error(Predictor.deserialize(Path())),
    }


if __name__ == "__main__":
    print("\n" + json.dumps(main()))
