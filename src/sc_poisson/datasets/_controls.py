"""The control experiments of Sarkar & Stephens."""

from os import PathLike
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData, read_h5ad
from scipy import sparse

from .._anndata.inputs.genes import SPIKE_IN_PREFIX, get_spike_in_mask
from .._core.errors import InputError, Parameter
from .._core.log import is_interactive
from .._core.validation import check_choice

URL_TEMPLATE = "https://ndownloader.figshare.com/files/{}"
RETRY_COUNT = 3


class Control(NamedTuple):
    """The location and the published size of a control experiment."""

    file_id: int
    sample: str | None  # where a file holds two experiments
    shape: tuple[int, int]  # droplets x detected spike-ins


CONTROLS = {
    "chromium1": Control(14634410, "20311", (2000, 88)),
    "chromium2": Control(14634410, "20312", (2000, 88)),
    "dropseq": Control(14634488, None, (84, 81)),
    "gemcode": Control(14634407, None, (1015, 91)),
    "indrops": Control(14634416, None, (953, 92)),
}


def ercc_controls(name: str = "gemcode", *, path: str | PathLike[str] | None = None) -> AnnData:
    """Return the ERCC spike-in counts of a control experiment, in which every droplet got the same solution.

    The files are those that Svensson (2020) put on figshare. They are downloaded once, to the user's cache directory.
    A download is retried three times if it fails or does not have the published numbers of droplets and spike-ins.

    Parameters
    ----------
    name
        ``"chromium1"`` or ``"chromium2"`` (Svensson et al. 2017), ``"dropseq"`` (Macosko et al. 2015),
        ``"gemcode"`` (Zheng et al. 2017) or ``"indrops"`` (Klein et al. 2015).
    path
        A local copy of the `.h5ad` file, to read instead.

    Returns
    -------
    Droplets x the spike-ins that were detected at least once. Genes such as ERCC1 are not among them.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.ercc_controls("gemcode")  # doctest: +SKIP
    """
    check_choice("name", name, CONTROLS)
    control = CONTROLS[name]
    path = _fetch_file(control) if path is None else path
    adata = _read_spike_ins(path, control)
    if adata.n_vars == 0:
        raise InputError(t"{Parameter('path', str(path))} has no counts of {SPIKE_IN_PREFIX}* spike-ins for {name!r}.")
    return adata


def _read_spike_ins(path: str | PathLike[str], control: Control) -> AnnData:
    adata = read_h5ad(path)
    if control.sample is not None and "sample" in adata.obs:
        adata = adata[(adata.obs["sample"].astype(str) == control.sample).to_numpy()]
    counts = sparse.csr_matrix(adata.X)
    is_selected = get_spike_in_mask(adata) & (np.ravel(counts.sum(axis=0)) > 0)
    return AnnData(counts[:, is_selected], obs=adata.obs.copy(), var=adata.var[is_selected].copy())


def _fetch_file(control: Control) -> str:
    """Return the path of the cached file. No checksums are published, so a download is verified by its shape."""
    import pooch

    def download_and_verify(url: str, output_file: str, fetcher: Any) -> None:
        pooch.HTTPDownloader(progressbar=is_interactive())(url, output_file, fetcher)
        # pooch retries after a ValueError, and moves `output_file` into the cache only after a success.
        try:
            shape = _read_spike_ins(output_file, control).shape
        except Exception as error:  # a corrupt file can raise any exception
            raise ValueError("the file is not a valid .h5ad file") from error
        if shape != control.shape:
            raise ValueError(f"the file has the shape {shape}, not {control.shape}")

    url = URL_TEMPLATE.format(control.file_id)
    file_name = f"{control.file_id}.h5ad"
    fetcher = pooch.create(
        pooch.os_cache("sc_poisson"), "", registry={file_name: None}, urls={file_name: url}, retry_if_failed=RETRY_COUNT
    )
    try:
        return fetcher.fetch(file_name, downloader=download_and_verify)
    except (OSError, ValueError) as error:
        raise OSError(f"The download from {url} failed: {error}. Try again, or pass a copy as path=.") from error
