"""Train scvi-tools' model with negative binomial counts and early stopping, and otherwise default parameters.

Usage: scvi_vae.py COUNTS.mtx N_TEST DEVICE OUT.csv. The first N_TEST cells are held out.
Writes the seconds, the epochs, and the evidence lower bound per test cell.
"""

import sys
from time import perf_counter

import anndata as ad
import numpy as np
import scvi
from scipy import io


def train_model(adata: ad.AnnData, device: str, max_epochs: int | None = None) -> scvi.model.SCVI:
    scvi.model.SCVI.setup_anndata(adata)
    model = scvi.model.SCVI(adata, gene_likelihood="nb")
    model.train(max_epochs, accelerator=device, early_stopping=True, enable_progress_bar=False)
    return model


if __name__ == "__main__":
    counts_path, n_test, device, output_path = sys.argv[1:]
    scvi.settings.seed = 0
    counts = io.mmread(counts_path).tocsr().astype(np.float32)
    test = ad.AnnData(counts[: int(n_test)])
    training = ad.AnnData(counts[int(n_test) :])
    train_model(test.copy(), device, max_epochs=1)
    start = perf_counter()
    model = train_model(training, device)
    seconds = perf_counter() - start
    # The sign of get_elbo differs between versions, and a bound on a log probability is negative.
    elbo = -abs(float(model.get_elbo(test)))
    np.savetxt(output_path, [[seconds, len(model.history["elbo_train"]), elbo]], delimiter=",")
