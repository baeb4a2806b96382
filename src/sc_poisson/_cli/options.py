"""The command's options."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from .. import __version__
from .._core.arrays import as_list
from .._expression.single_gene.registry import FAMILIES
from .errors import format_option
from .readers.count_table import GENE_AXES
from .readers.files import INPUT_FORMATS

DESCRIPTION = "Find how each gene is expressed across cells, and what changes between conditions."
# Each key is valid only together with the option that it maps to.
OPTION_DEPENDENCIES = {
    "reference": "compare",
    "replicate_key": "compare",
    "no_replicates": "compare",
    "adjust_for": "compare",
    "interaction": "compare",
    "interaction_reference": "interaction",
    "gene_sets": "compare",
    "no_label": "obs",
}
# Options whose columns are read as categorical labels.
LABEL_OPTIONS = ("groupby", "compare", "replicate_key", "batch_key", "interaction")
# Options whose columns the comparison adjusts for.
ADJUSTMENT_OPTIONS = ("adjust_for", "covariates", "batch_key")


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Parse the command-line arguments, or exit with status 2."""
    parser = argparse.ArgumentParser(prog="sc-poisson", description=DESCRIPTION)
    parser.add_argument("input", nargs="?", type=Path, help=f"{INPUT_FORMATS}; by default, 700 embedded PBMCs")
    parser.add_argument(
        "-o", "--out", type=Path, required=True, help="the directory for the report, tables and figures"
    )
    parser.add_argument("--n-jobs", type=int, help="the number of threads; by default, all cores")
    parser.add_argument("--version", action="version", version=__version__)
    _add_label_options(parser)
    _add_comparison_options(parser)
    _add_count_options(parser)
    _add_model_options(parser)
    options = parser.parse_args(arguments)
    _resolve_trend(parser, options)
    for option, dependency in OPTION_DEPENDENCIES.items():
        if getattr(options, option) not in (None, False) and getattr(options, dependency) is None:
            parser.error(f"{format_option(option)} needs {format_option(dependency)}")
    if options.compare is not None and options.replicate_key is None and not options.no_replicates:
        parser.error(
            f"{'--trend' if options.trend else '--compare'} needs --replicate-key, the column of donors or samples, as "
            "cells of one sample are not independent evidence about a condition. For markers within one sample, pass "
            "--no-replicates"
        )
    if options.gene_sets is not None and options.no_replicates:
        parser.error("--gene-sets needs --replicate-key: sets are tested against their variation between replicates")
    return options


def _resolve_trend(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    """Set both `options.trend` and `options.compare` to the column of a trend, which either option can name."""
    if options.trend is None:
        return
    columns = {options.trend, options.compare} - {"", None}
    if len(columns) != 1:
        parser.error("--trend needs exactly one column, as its own value or as that of --compare")
    if options.reference is not None:
        parser.error("--trend tests a slope, so it cannot be combined with --reference")
    options.trend = columns.pop()
    options.compare = options.trend


def _add_label_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("cells and genes").add_argument
    add("--obs", type=Path, metavar="FILE", help="a table of barcodes and labels, such as Cell Ranger's clusters.csv")
    add("--no-label", nargs="+", metavar="TEXT", help="the values that mean a missing label in that table, such as NA")
    add("--groupby", nargs="+", metavar="COLUMN", help="analyse each group of these columns, such as cell types")
    add("--genes", nargs="+", metavar="GENE", help="names or indices of the genes to plot; by default, the clearest")
    add("--gene-symbols", metavar="COLUMN", help="the column of gene names, if the input is indexed by gene id")


def _add_comparison_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("comparing conditions")
    group.add_argument("--compare", metavar="COLUMN", help="test for changes between its labels, within each --groupby")
    group.add_argument("--reference", metavar="LABEL", help="the label to compare the others with, or 'rest'")
    group.add_argument(
        "--trend",
        nargs="?",
        const="",
        metavar="COLUMN",
        help="test for a trend in a numeric column, such as dose or age",
    )
    group.add_argument("--interaction", metavar="COLUMN", help="test whether the change differs between its labels")
    group.add_argument("--interaction-reference", metavar="LABEL", help="the label of --interaction to compare with")
    add = group.add_mutually_exclusive_group().add_argument
    add("--replicate-key", nargs="+", metavar="COLUMN", help="the donors or samples; one in both groups is paired")
    add("--no-replicates", action="store_true", help="make cells the replicates: only for markers within one sample")
    group.add_argument("--adjust-for", nargs="+", metavar="COLUMN", help="covariates, such as age, sex or batch")
    group.add_argument("--gene-sets", type=Path, metavar="FILE.gmt", help="also test these sets, such as pathways")


def _add_count_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading the counts").add_argument
    add("--genes-in", choices=GENE_AXES, help="the orientation of a table of counts; by default, inferred from names")
    add("--genome", help="the genome to read from a 10x .h5 file that has several")
    add("--layer", help="the layer that contains the counts")
    add("--size-factors", metavar="COLUMN", help="each cell's depth; by default, its total count")
    add("--round-counts", action="store_true", help="accept fractional estimates of counts")
    add("--recover-counts", action="store_true", help="recover the counts from normalised or log-normalised values")
    add(
        "--check-counts",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="reject integers that do not look like the UMI counts of cells",
    )


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the models of each gene").add_argument
    add("--models", nargs="+", choices=FAMILIES, metavar="MODEL", help=f"some of {', '.join(FAMILIES)}")
    add("--batch-key", nargs="+", metavar="COLUMN", help="columns of batch labels; --compare adjusts for them too")
    add("--covariates", nargs="+", metavar="COLUMN", help="numeric columns that bias measurement; likewise")
    add("--measurement-dispersion", type=float, metavar="THETA", help="use negative binomial measurement")


def get_label_columns(options: argparse.Namespace) -> list[str]:
    """Return the columns that `options` reads as categorical labels."""
    columns = [column for option in LABEL_OPTIONS for column in as_list(getattr(options, option))]
    return [column for column in columns if column != options.trend]
