"""RecTools: SASRec on made-up clicks: fit, recommend, save and load, load a checkpoint, go on with fit_partial."""

import json
import os
import tempfile

os.environ.update(DO_NOT_TRACK="1", OPENBLAS_NUM_THREADS="1")

import numpy as np
import pandas as pd
import pytorch_lightning as pl
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import SASRecModel


def clicks():
    rng = np.random.default_rng(0)
    rows = [
        (user, (first + step) % 20, 1.0, pd.Timestamp(2020, 1, 1 + step))
        for user, first in enumerate(rng.integers(20, size=40))
        for step in range(6)
    ]
    return Dataset.construct(pd.DataFrame(rows, columns=Columns.Interactions))


def model(epochs=3):
    pl.seed_everything(0)  # one batch and no dropout, so that a restored random state changes nothing
    return SASRecModel(
        n_factors=16,
        n_blocks=1,
        n_heads=2,
        session_max_len=5,
        dropout_rate=0.0,
        batch_size=64,
        epochs=epochs,
        lr=0.02,
        deterministic=True,
    )


def score(fitted):
    return round(float(fitted.recommend(np.arange(10), clicks(), k=3, filter_viewed=True)[Columns.Score].mean()), 5)


def fit():
    fitted = model().fit(clicks())
    return {"global_step": fitted.fit_trainer.global_step, "score": score(fitted)}


def partial():
    fitted = model()
    for _ in range(2):
        fitted.fit_partial(clicks(), min_epochs=2, max_epochs=2)
    return {"partial_global_step": fitted.fit_trainer.global_step, "partial_score": score(fitted)}


def load():
    fitted = model().fit(clicks())
    fitted.save("model.pkl")
    fitted.fit_trainer.save_checkpoint("end.ckpt")
    loaded, from_checkpoint = SASRecModel.load("model.pkl"), SASRecModel.load_from_checkpoint("end.ckpt")
    figures = {"loaded_score": score(loaded), "checkpoint_score": score(from_checkpoint)}
    loaded.fit_partial(clicks(), min_epochs=2, max_epochs=2)
    return figures | {"resumed_global_step": loaded.fit_trainer.global_step, "resumed_score": score(loaded)}


def main():
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # files that we write; RecTools passes no weights_only to fit
    return fit() | partial() | load()


if __name__ == "__main__":
    start = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            figures = main()
        finally:
            os.chdir(start)
    print("\n" + json.dumps(figures))
