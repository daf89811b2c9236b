"""`sota-fast compare`: its arguments and what it prints."""

import argparse
from pathlib import Path

from sota_fast.cli.messages import summarise

SUMMARY = "test whether two ways of tuning differ"
DESCRIPTION = (
    "The Wilcoxon signed-rank test between two methods' tuned scores. The pairs are the data sets or, if there is "
    "only one, the seeds."
)
FEWEST_TELLING_PAIRS = 6  # n pairs cannot give a two-sided p below 2 / 2^n


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in "first", "second":
        parser.add_argument(name, type=Path, metavar=name.upper(), help="an output folder of tune, or a folder of them")


def run(arguments: argparse.Namespace) -> None:
    from statistics import fmean

    from sota_fast.prompt.results import compare

    result = compare(arguments.first, arguments.second)
    pairs = list(zip(result.first, result.second, strict=True))
    summarise("Pairs", f"{len(pairs)}, by {result.paired_by}; the score is the {result.metric.replace('_', ' ')}")
    summarise("First", f"mean {fmean(result.first):.2f}%, ahead in {sum(a > b for a, b in pairs)}")
    summarise("Second", f"mean {fmean(result.second):.2f}%, ahead in {sum(b > a for a, b in pairs)}")
    caution = (
        f"; fewer than {FEWEST_TELLING_PAIRS} pairs cannot reach 0.05" if len(pairs) < FEWEST_TELLING_PAIRS else ""
    )
    summarise("Wilcoxon", f"p = {result.p_value:.3g}, two-sided{caution}")
