"""RePlay: SasRec from Parquet files, with its metric and prediction callbacks: fit, test, load, predict, resume."""

import json
import os
import tempfile

os.environ.update(DO_NOT_TRACK="1")

import lightning as L
import numpy as np
import pandas as pd
from lightning.pytorch.callbacks import ModelCheckpoint
from replay.data import FeatureHint, FeatureType
from replay.data.nn import ParquetModule, TensorFeatureInfo, TensorSchema
from replay.nn.lightning import LightningModule
from replay.nn.lightning.callback import ComputeMetricsCallback, PandasTopItemsCallback
from replay.nn.lightning.optimizer import OptimizerFactory
from replay.nn.sequential import SasRec
from replay.nn.transform.template import make_default_sasrec_transforms

ITEMS = 20
SCHEMA = TensorSchema(
    TensorFeatureInfo(
        "item_id",
        FeatureType.CATEGORICAL,
        is_seq=True,
        cardinality=ITEMS,
        padding_value=ITEMS,
        embedding_dim=16,
        feature_hint=FeatureHint.ITEM_ID,
    )
)


def data(validate="clicks.parquet"):
    firsts = np.random.default_rng(0).integers(ITEMS, size=48)
    pd.DataFrame(
        {
            "user_id": range(48),
            "item_id": [[(first + step) % ITEMS for step in range(6)] for first in firsts],
            "ground_truth": [[(first + 6) % ITEMS] for first in firsts],
        }
    ).to_parquet("clicks.parquet")

    def items(length):
        return {"item_id": {"shape": length, "padding": ITEMS}}

    scored = items(5) | {"ground_truth": {"shape": 1, "padding": -1}}
    metadata = {"train": items(6), "validate": scored, "test": scored, "predict": items(5) | {"user_id": {}}}
    return ParquetModule(
        16,
        metadata,
        make_default_sasrec_transforms(SCHEMA),
        {"train": {"generator": None}},
        train_path="clicks.parquet",
        validate_path=validate,
        test_path="clicks.parquet",
        predict_path="clicks.parquet",
    )


def network():
    L.seed_everything(0)
    return SasRec.from_params(SCHEMA, embedding_dim=16, num_heads=2, num_blocks=1, max_sequence_length=5, dropout=0.0)


def module():
    return LightningModule(network(), OptimizerFactory(learning_rate=5e-3))


def trainer(*callbacks, **flags):
    metrics = ComputeMetricsCallback(["ndcg", "recall"], ks=[3], item_count=ITEMS)
    return L.Trainer(accelerator="cpu", devices=1, logger=False, callbacks=[metrics, *callbacks], **flags)


def fit_and_resume():
    checkpoint = ModelCheckpoint("checkpoints", "{epoch}", "ndcg@3", mode="max")
    (fit := trainer(checkpoint, max_epochs=3)).fit(model := module(), datamodule=data())
    fit.save_checkpoint("end.ckpt")
    figures = {
        "best_checkpoint": os.path.basename(checkpoint.best_model_path),
        "train_loss": round(float(fit.callback_metrics["train_loss_epoch"]), 6),
        "test_ndcg": round(fit.test(model, datamodule=data())[0]["ndcg@3"], 6),
    }
    loaded = LightningModule.load_from_checkpoint(
        "end.ckpt", model=network(), weights_only=False
    )  # a file we just wrote
    top = PandasTopItemsCallback(top_k=2, query_column="user_id", item_column="item_id")
    trainer(top).predict(loaded, datamodule=data(), return_predictions=False)
    figures |= {
        "rows": len(top.get_result()),
        "mean_rating": round(float(top.get_result()["rating"].astype(float).mean()), 6),
    }
    (again := trainer(max_epochs=5)).fit(module(), datamodule=data(), ckpt_path="end.ckpt", weights_only=False)
    return figures | {
        "resumed_global_step": again.global_step,
        "resumed_ndcg": round(float(again.callback_metrics["ndcg@3"]), 6),
    }


def two_validation_files():
    (fit := trainer(max_epochs=1)).fit(module(), datamodule=data(["clicks.parquet"] * 2))
    return {"second_file_ndcg": round(float(fit.callback_metrics["ndcg@3/dataloader_idx_1"]), 6)}


def main():
    return fit_and_resume() | two_validation_files()


if __name__ == "__main__":
    start = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            figures = main()
        finally:
            os.chdir(start)
    print("\n" + json.dumps(figures))
