"""The multi-gene model with a neural link."""

from anndata import AnnData

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.loader import CountOptions, Selection
from .._core.docstrings import expand_docstring
from .._core.types import Columns, Mask, Seed, SizeFactors
from .._expression.multi_gene.autoencoder.fit import NetworkSettings
from .._expression.multi_gene.noise import NoiseName
from ._multi_gene import fit_and_store


@accept_accessors
@expand_docstring
def autoencoder(
    adata: AnnData,
    n_comps: int | None = None,
    *,
    noise: NoiseName = "gamma",
    variational: bool = True,
    n_hidden: int = 128,
    max_epochs: int = 400,
    validation_fraction: float = 0.1,
    device: str | None = None,
    batch_key: Columns = None,
    covariates: Columns = None,
    layer: str | None = None,
    size_factors: SizeFactors = None,
    mask_var: Mask = None,
    mask_obs: Mask = None,
    round_counts: bool = False,
    check_counts: bool = True,
    key_added: str | None = None,
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
) -> AnnData | None:
    """Fit λ = exp(network(z)) · u, where an encoder gives each cell's z. Requires the extra ``torch``.

    torch's global seed is not changed.

    Parameters
    ----------
    {adata}
    n_comps
        The length of z: 10 by default.
    noise
        The distribution of u: ``None``, ``"gamma"`` or ``"point_gamma"``, with parameters for each gene.
    variational
        Give z a normal prior and maximise the evidence lower bound, as scVI does. Otherwise z is a function
        of the counts and the likelihood is maximised, as in DCA.
    n_hidden
        The width of the one hidden layer of the encoder, and of the decoder.
    max_epochs
        The maximum number of passes. Training stops earlier once held-out cells stop improving.
    validation_fraction
        The fraction of cells to hold out, up to 10,000 cells.
    device
        A torch device, such as ``"cpu"`` or ``"cuda:1"``. By default, a GPU if there is one.
    batch_key, covariates
        `obs` columns of labels, and of numbers, that are inputs of the network, so that z need not encode them.
    {layer size_factors mask_var mask_obs round_counts check_counts key_added n_jobs rng copy}

    Returns
    -------
    The copy, if `copy`. These slots are written:

    ``obsm["X_autoencoder"]``
        z, or its posterior mean.
    ``varm["autoencoder"]``, ``varm["autoencoder_encoder"]``
        Each gene's weights on the decoder's hidden units; its weights in the encoder, then its mean input.
    ``var["autoencoder_fitted"]``, ``_mean``, ``_dispersion``, ``_intercept``, ``_pi``, ``_bias_centre``
        As in :func:`low_rank`, and so is ``_regressed``.
    ``obsm["autoencoder_design"]``, ``varm["autoencoder_bias"]``
        With batches or covariates, their centred columns and their direct coefficients.
    ``obs["autoencoder_size_factor"]``, ``obs["poisson_size_factor"]``
        The size factors.
    ``uns["autoencoder"]``
        ``loglik``, the full log likelihood at the stored z; ``trace``, the objective per held-out cell after
        each epoch, and ``held_out``, its best value, whose weights are kept; ``n_iter``, ``converged``,
        ``params``, and ``shared``, which has the other weights.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.autoencoder(adata, 10, max_epochs=20, rng=0)
    >>> adata.obsm["X_autoencoder"].shape
    (700, 10)
    """
    settings = NetworkSettings(n_comps, noise, variational, n_hidden, max_epochs, validation_fraction, device)
    options = CountOptions(layer, size_factors, round_counts, check_counts, n_jobs)
    selection = Selection(mask_var, mask_obs, batch_key, covariates)
    return fit_and_store(adata, settings, options, selection, key_added, rng, copy=copy)
