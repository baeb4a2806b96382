"""The remedies that an `InputError` can suggest."""

from enum import Enum, unique


@unique
class Hint(Enum):
    """A remedy, in the library's wording. `{name}` is a public parameter, which the command renders as an option."""

    # Counts
    RECOVER_COUNTS = "Run scp.pp.recover_counts to recover the counts."
    LOAD_RAW_COUNTS = "Load the raw counts, or pass the layer that contains them as {layer}."
    LOAD_UMI_COUNTS = "Load the UMI counts."
    LOAD_UNCORRECTED_COUNTS = "Load the counts from before the depth correction."
    ROUND_COUNTS = "If they come from alevin, kallisto or ambient correction, pass round_counts=True."
    REMOVE_INVALID_ENTRIES = "Correct or remove these entries."
    SKIP_COUNT_CHECKS = "If they are UMI counts of cells, pass check_counts=False."
    TRANSPOSE = "Transpose the matrix with adata.T."
    FILTER_EMPTY_DROPLETS = "Use the filtered matrix, or select the cells with mask_obs."
    COPY_RAW_TO_LAYER = "Put the counts in adata.layers['counts'], or fit adata.raw.to_adata()."
    KEEP_EXISTING_COUNTS = "Use the existing counts, or pass key_added to keep both."
    CHECK_CELL_SELECTION = "Check layer and mask_obs."
    CHECK_GENE_SELECTION = "Check mask_var and mask_obs."

    # Size factors
    PASS_TOTALS = (
        "Pass each cell's total count over all genes as {size_factors}, or use the complete matrix and select genes "
        "with mask_var."
    )
    STORE_TOTALS = "Put the cells' original totals in obs['total_counts']."
    PASS_EDITED_SIZE_FACTORS = "Pass that column as {size_factors} to use it, or pass key_added, or delete the column."

    # Columns and designs
    ADD_OBS_COLUMN = "Check the name, or add the column to adata.obs."
    EXCLUDE_INCOMPLETE_CELLS = "Exclude those cells with mask_obs."
    PASS_CATEGORIES_AS_BATCHES = "Pass categories as {batch_key}."
    REMOVE_CONFOUNDED_TERM = "Remove one of the confounded terms."
    MAKE_NAMES_UNIQUE = "Run var_names_make_unique() on both."

    # Stored results
    RUN_TOOL = "Run that call first."
    RERUN_TOOL = "Run that call again."
    UPGRADE_PACKAGE = "Upgrade sc_poisson to read it."

    # Limits
    SUBSAMPLE_CELLS = "Fit a sample of the cells."
    CHECK_ORIENTATION = "Check that cells are rows and genes are columns."
    USE_CATEGORICAL_COLUMN = "Use a column of categories."
    MERGE_BATCHES = "Merge batches, or use {groupby} instead."
    MERGE_LABELS = "Merge labels, or remove some."
    FIT_GROUPS_SEPARATELY = "Fit the groups separately."
    REDUCE_FIT_COUNT = "Select fewer genes or groups."
    REDUCE_COMPARISON_COUNT = "Compare fewer labels in one call."
    REDUCE_GENE_COUNT = "Select fewer genes."
    REDUCE_TERM_COUNT = "Use fewer factors, batches, covariates or genes."
    USE_VERDICT_PRIOR = 'Pass model="verdict", or fit fewer batches.'
    USE_LAZY_LAYER = (
        "Use scp.get.posterior(adata, genes) for selected genes, or open the file with "
        "anndata.experimental.read_lazy to get a lazy layer."
    )

    # Plots
    SELECT_GROUPS = "Select some with {groups}."
    PLOT_FEWER = "Plot fewer at a time."
