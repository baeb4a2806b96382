"""Run the notebooks offline, with the data sets of SC_POISSON_DATA instead of their downloads."""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata as ad
import nbformat
from nbclient import NotebookClient

from sc_poisson.datasets._controls import CONTROLS

# The cell types of our sample of Kang et al., under the names that they have in pertpy's file of all cells.
KANG_TYPES = {
    "B": "B cells",
    "B Activated": "B cells",
    "CD4 Memory T": "CD4 T cells",
    "CD4 Naive T": "CD4 T cells",
    "T activated": "CD4 T cells",
    "CD8 T": "CD8 T cells",
    "NK": "NK cells",
    "CD14 Mono": "CD14+ Monocytes",
    "CD16 Mono": "FCGR3A+ Monocytes",
    "DC": "Dendritic cells",
    "Mk": "Megakaryocytes",
}
# Scanpy verifies the checksum of its own file, so its loader is replaced.
SETUP_CELL = """
import warnings
import anndata, scanpy
scanpy.datasets.pbmc3k = lambda: anndata.read_h5ad("data/pbmc3k_raw.h5ad")
for category in (DeprecationWarning, PendingDeprecationWarning, FutureWarning):
    warnings.simplefilter("error", category)
warnings.filterwarnings("ignore", category=PendingDeprecationWarning, module="ipykernel")  # at its own shutdown
get_ipython().execution_count = 1
"""


def stage_downloads(directory: Path) -> None:
    """Put files where Scanpy and pooch would have saved them."""
    data = Path(os.environ["SC_POISSON_DATA"]) / "data"
    cache = directory / "cache" / "sc_poisson"
    for subdirectory in (directory / "data", cache):
        subdirectory.mkdir(parents=True)
    pbmc = ad.read_h5ad(data / "pbmc3k.h5ad")
    ad.AnnData(pbmc.X.astype("float32"), pbmc.obs[[]], pbmc.var).write_h5ad(directory / "data" / "pbmc3k_raw.h5ad")
    kang = ad.read_h5ad(data / "kang_pbmc.h5ad")
    kang.obs = kang.obs.rename(columns={"condition": "label", "donor": "replicate"})
    kang.obs["cell_type"] = kang.obs["cell_type"].map(KANG_TYPES)
    kang[kang.obs["cell_type"].notna()].copy().write_h5ad(directory / "data" / "kang_2018.h5ad")
    files = {}
    for name, control in CONTROLS.items():
        files.setdefault(control.file_id, {})[control.sample or name] = ad.read_h5ad(data / f"ercc_{name}.h5ad")
    for file_id, samples in files.items():
        ad.concat(samples, join="outer", label="sample", index_unique="-").write_h5ad(cache / f"{file_id}.h5ad")
    os.environ["XDG_CACHE_HOME"] = str(cache.parent)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(Path(__file__).parent.glob("*.ipynb")))
    parser.add_argument("--save", action="store_true", help="write the outputs into the notebooks")
    options = parser.parse_args()
    os.environ.pop("MPLBACKEND", None)
    with TemporaryDirectory() as working_directory:
        stage_downloads(Path(working_directory))
        for path in options.notebooks:
            notebook = nbformat.read(path, as_version=4)
            notebook.cells.insert(0, nbformat.v4.new_code_cell(SETUP_CELL))
            NotebookClient(notebook, timeout=600, record_timing=False).execute(cwd=working_directory)
            del notebook.cells[0]
            for cell in notebook.cells:
                if cell.cell_type == "code":  # progress bars and warnings belong to one run
                    cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
            if options.save:
                nbformat.write(notebook, path)
            print("ran", path.name)
