"""neuralforecast: fit NHITS on three series with early stopping, forecast, save, load, forecast again."""

import json

import numpy as np
import pandas as pd
from neuralforecast import NeuralForecast
from neuralforecast.models import NHITS


def main():
    rng = np.random.default_rng(0)
    t = np.arange(132)
    df = pd.concat(
        pd.DataFrame(
            {
                "unique_id": f"shop{i}",
                "ds": pd.date_range("2020-01-01", periods=len(t)),
                "y": 10 + i + 3 * np.sin(2 * np.pi * t / 12 + i) + rng.normal(0, 0.2, len(t)),
            }
        )
        for i in range(3)
    )
    future = df.groupby("unique_id").tail(12)
    past = df.groupby("unique_id").head(120)

    model = NHITS(
        h=12,
        input_size=24,
        mlp_units=3 * [[32, 32]],
        max_steps=60,
        val_check_steps=10,
        early_stop_patience_steps=2,
        learning_rate=1e-2,
        windows_batch_size=64,
        scaler_type="standard",
        random_seed=1,
        accelerator="cpu",
        devices=1,
    )
    nf = NeuralForecast(models=[model], freq="D")
    nf.fit(past, val_size=12)
    forecast = nf.predict()["NHITS"].to_numpy()
    nf.save("saved", overwrite=True)
    again = NeuralForecast.load("saved").predict()["NHITS"].to_numpy()

    fitted = nf.models[0]
    return {
        "train_steps": len(fitted.train_trajectories),
        "validations": len(fitted.valid_trajectories),
        "valid_loss": round(float(fitted.valid_trajectories[-1][1]), 6),
        "test_mae": round(float(np.abs(forecast - future["y"].to_numpy()).mean()), 6),
        "reload_max_diff": round(float(np.abs(forecast - again).max()), 6),
    }


if __name__ == "__main__":
    print("\n" + json.dumps(main()))
