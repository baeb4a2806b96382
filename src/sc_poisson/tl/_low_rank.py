"""Low-rank models of many genes."""

from anndata import AnnData

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.loader import CountOptions, Selection
from .._core.arrays import as_list
from .._core.docstrings import expand_docstring
from .._core.types import Columns, Mask, Seed, SizeFactors
from .._expression.multi_gene.low_rank.settings import LinkName, LowRankSettings, PriorName
from .._expression.multi_gene.noise import NoiseName
from ._multi_gene import fit_and_store


@accept_accessors
@expand_docstring
def low_rank(
    adata: AnnData,
    n_comps: int | None = None,
    *,
    link: LinkName = "log",
    noise: NoiseName = "gamma",
    penalty: float | None = None,
    prior: PriorName = None,
    batch_key: Columns = None,
    covariates: Columns = None,
    max_iter: int = 300,
    tol: float | None = None,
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
    """Fit a low-rank model of expression, λ = h⁻¹(LF′) · u, to the counts.

    ============== ================= ====================================================
    `link`         `noise`           Known as
    ============== ================= ====================================================
    ``"identity"`` ``None``          Poisson NMF; with ``prior="hierarchical"``, scHPF
    ``"identity"`` ``"gamma"``       NBMF
    ``"log"``      ``None``          GLM-PCA
    ``"log"``      ``"gamma"``       negative binomial GLM-PCA, scNBMF
    ``"log"``      ``"point_gamma"`` ZINB-WaVE, with one point mass for each gene
    ============== ================= ====================================================

    Parameters
    ----------
    {adata}
    n_comps
        The rank: 20 by default, or less if the matrix is smaller. :func:`compare_low_rank` chooses it.
    link
        The link h. The log link also gives each gene an intercept.
    noise
        The distribution of u, which has mean 1. Its parameters are estimated for each gene.
    penalty
        Under the log link, the ridge on L and F. Under the identity link, the pseudo-counts that shrink each
        cell and each gene towards equal factors. The default is 10; 0 is maximum likelihood, which may
        diverge.
    prior
        ``"hierarchical"`` replaces the penalty with the Gamma priors of scHPF, fitted variationally.
    batch_key
        `obs` columns of batch labels. Each gene gets a bias in each batch, which the embedding excludes.
    covariates
        Numeric `obs` columns that are treated likewise. Both need the log link.
    max_iter
        The maximum number of passes over the cells.
    tol
        Stop when a pass gains less than this fraction of the objective, on average over three. By default 1e-6, but
        a penalised fit under the log link stops at about 99% of its gain, when held-out counts no longer improve.
    {layer size_factors}
    mask_var
        The genes to fit, as a `var` column or a boolean array, such as ``"highly_variable"``. The others are
        regressed on the factors, which can take longer than the fit.
    mask_obs
        The cells to fit. The others are projected on the fit.
    {round_counts check_counts key_added n_jobs rng copy}

    Returns
    -------
    The copy, if `copy`. These slots are written:

    ``obsm["X_low_rank"]``, ``varm["low_rank"]``
        L and F, largest factor first. Under the log link they are scaled like principal components: F is
        orthonormal. Under the identity link each column of F adds up to 1. Both hold over the fitted genes.
    ``var["low_rank_fitted"]``, ``var["low_rank_regressed"]``
        Whether the gene was selected, or was regressed afterwards with Gamma noise. One with no counts is neither.
    ``var["low_rank_mean"]``, ``var["low_rank_dispersion"]``
        The mean of λ over cells, and the dispersion φ of u.
    ``var["low_rank_intercept"]``, ``var["low_rank_pi"]``
        The intercept, under the log link, and the point mass, under point-Gamma noise.
    ``obsm["low_rank_design"]``, ``varm["low_rank_bias"]``
        With batches or covariates, their centred columns and their coefficients.
    ``var["low_rank_bias_centre"]``
        With those, the log of the average bias, which posteriors keep.
    ``varm["low_rank_shape"]``
        With the hierarchical prior, the shapes of the loadings' posteriors.
    ``obs["low_rank_size_factor"]``, ``obs["poisson_size_factor"]``
        The size factors.
    ``uns["low_rank"]``
        ``loglik``, the full log likelihood of the fitted cells and genes; ``trace``, the penalised objective
        after each pass; ``n_iter``, ``converged``, ``params``, and ``shared``, which projection reads.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.low_rank(adata, 10, rng=0)
    >>> adata.obsm["X_low_rank"].shape
    (700, 10)
    """
    settings = LowRankSettings(n_comps, link, noise, penalty, prior, max_iter, tol)
    settings.check_design(has_design=bool(as_list(batch_key) or as_list(covariates)))
    options = CountOptions(layer, size_factors, round_counts, check_counts, n_jobs)
    selection = Selection(mask_var, mask_obs, batch_key, covariates)
    return fit_and_store(adata, settings, options, selection, key_added, rng, copy=copy)
