"""The command's entry point: from the arguments to the output files and the exit status."""

import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from anndata import AnnData

from .. import get
from .._core.arrays import as_list
from .._core.errors import InputError
from .analysis import check_columns, resolve_requested_genes, run_analysis
from .errors import add_error_context, format_error
from .options import get_label_columns, parse_options
from .readers.files import open_input
from .readers.labels import add_labels
from .report import write_report
from .signals import handle_stop_signals, raise_interrupt
from .warning_capture import capture_warnings
from .writers.annotated import check_writable, write_annotated
from .writers.figures import draw_comparison_figures, draw_fit_figures
from .writers.gene_set_table import build_gene_set_table, summarize_gene_sets
from .writers.gene_table import build_gene_table
from .writers.outputs import (
    ANNOTATED_FILE,
    GENE_SET_TABLE_FILE,
    GENE_TABLE_FILE,
    OUTPUT_FILES,
    REPLICATE_TABLE_FILE,
    REPORT_FILE,
    RESPONSE_TABLE_FILE,
    list_output_files,
    stage_outputs,
    write_table,
)
from .writers.response_table import build_response_table
from .writers.summary import summarize_comparison, summarize_fit

DPI = 200
EXIT_FAILURE = 1
EXIT_SIGNAL_OFFSET = 128  # as in a shell
EMBEDDED_DATA_NAME = "the embedded data"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = parse_options(arguments)
    try:
        with handle_stop_signals(raise_interrupt), capture_warnings() as warning_messages:
            summary_lines = _run_command(options)
    except InputError as error:
        print(f"sc-poisson: {format_error(error, options)}", file=sys.stderr)
        return EXIT_FAILURE
    except KeyboardInterrupt as interrupt:
        return EXIT_SIGNAL_OFFSET + getattr(interrupt, "signal_number", signal.SIGINT)
    print(*summary_lines, sep="\n", flush=True)
    for message in dict.fromkeys(warning_messages):
        print(f"sc-poisson: warning: {message}", file=sys.stderr)
    return 0


def _run_command(options: Namespace) -> list[str]:
    """Read the input, run the analysis and write the outputs. Return the lines of the summary."""
    input_name = options.input or EMBEDDED_DATA_NAME
    input_paths = [path for path in (options.input, options.obs, options.gene_sets) if path]
    summary_lines = []
    # The output directory is created first, so that a missing write permission is reported before the fit.
    with (
        add_error_context(options.out),
        stage_outputs(options.out, list_output_files(options), input_paths) as staging_directory,
        add_error_context(input_name),
        open_input(
            options.input, genome=options.genome, genes_in=options.genes_in, allow_streaming=not options.recover_counts
        ) as (adata, streamed_h5ad),
    ):
        if options.obs:
            with add_error_context(options.obs):
                covariate_columns = [*as_list(options.adjust_for), *as_list(options.trend)]
                summary_lines.append(
                    add_labels(
                        adata, options.obs, get_label_columns(options), options.no_label or (), covariate_columns
                    )
                )
        check_writable(adata)
        check_columns(adata, options)
        gene_indices = resolve_requested_genes(adata, options)
        run_analysis(adata, options, input_name)
        return summary_lines + _write_outputs(adata, options, gene_indices, streamed_h5ad, staging_directory)


def _write_outputs(
    adata: AnnData, options: Namespace, gene_indices: list[int], streamed_h5ad: Path | None, staging_directory: Path
) -> list[str]:
    """Write all output files to `staging_directory`, and return the lines of the summary that describe them."""
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    tables = {GENE_TABLE_FILE: build_gene_table(adata, options.groupby, options.gene_symbols)}
    summary_lines = summarize_fit(adata, options.groupby, tables[GENE_TABLE_FILE])
    figures = draw_fit_figures(adata, options, gene_indices)
    if options.compare is not None:
        tables[RESPONSE_TABLE_FILE] = build_response_table(adata, options.compare, options.gene_symbols)
        tables[REPLICATE_TABLE_FILE] = get.replicates(adata, options.compare)
        summary_lines += summarize_comparison(adata, options.compare, tables[RESPONSE_TABLE_FILE])
        figures |= draw_comparison_figures(adata, options, gene_indices, tables[RESPONSE_TABLE_FILE])
    if options.gene_sets is not None:
        tables[GENE_SET_TABLE_FILE] = build_gene_set_table(adata, options.compare)
        summary_lines += summarize_gene_sets(adata, options.compare)

    writers: dict[str, Callable[[Path], object]] = {ANNOTATED_FILE: partial(write_annotated, adata, streamed_h5ad)}
    writers |= {file_name: partial(write_table, table) for file_name, table in tables.items()}
    writers |= {file_name: partial(figure.savefig, dpi=DPI) for file_name, figure in figures.items()}
    writers[REPORT_FILE] = lambda path: write_report(
        adata,
        path,
        source=options.input.resolve().name if options.input else EMBEDDED_DATA_NAME,
        groupby=options.groupby,
        condition_key=options.compare,
        gene_symbols=options.gene_symbols,
        gene_table=tables[GENE_TABLE_FILE],
        response_table=tables.get(RESPONSE_TABLE_FILE),
    )
    for file_name, write_file in writers.items():
        with add_error_context(f"writing {options.out / file_name}"):
            write_file(staging_directory / file_name)
    for figure in figures.values():
        pyplot.close(figure)
    written_files = [file_name for file_name in OUTPUT_FILES if file_name in writers]
    return [*summary_lines, f"Wrote to {options.out}: {', '.join(written_files)}"]
