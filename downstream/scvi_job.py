"""scvi-tools: fit scVI with early stopping and its own Trainer, logger, bar and checkpoints, then save and load."""

import json

import numpy as np
import scvi
from scvi.train import SaveCheckpoint


def main():
    scvi.settings.seed = 0
    cells = scvi.data.synthetic_iid(batch_size=100, n_genes=30)
    scvi.model.SCVI.setup_anndata(cells, batch_key="batch")
    model = scvi.model.SCVI(cells, n_hidden=16, n_latent=3)
    saver = SaveCheckpoint("saved", monitor="elbo_validation", load_best_on_end=True)
    model.train(4, accelerator="cpu", batch_size=32, early_stopping=True, enable_checkpointing=True, callbacks=[saver])
    model.save("model")
    latent, again = (each.get_latent_representation() for each in (model, scvi.model.SCVI.load("model", cells)))
    return {
        "logged": sorted(model.history),
        "epochs": len(model.history["elbo_train"]),
        "elbo_train": float(model.history["elbo_train"].iloc[-1, 0]),
        "elbo_validation": float(model.history["elbo_validation"].iloc[-1, 0]),
        "latent_size": float(np.abs(latent).mean()),
        "reload_max_diff": float(np.abs(latent - again).max()),
    }


if __name__ == "__main__":
    print("\n" + json.dumps(main()))
