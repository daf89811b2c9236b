"""`sota-fast evaluate`: its arguments and its tables."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from sota_fast.cli import arguments as options
from sota_fast.cli.messages import say, say_table
from sota_fast.cli.steps import Steps, rank_count
from sota_fast.errors import InputError
from sota_fast.files import write_json
from sota_fast.options import PRESET_NAMES

if TYPE_CHECKING:
    from sota_fast.labelling.problem import Problem

SUMMARY = "compare zero-shot and the presets on labelled data"
DESCRIPTION = "Print each method's accuracy, time and memory as Markdown tables. No method sees the true labels."
VERSION = 1  # of the JSON file
MOST_SUBSET_MODELS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    kinds = "a folder of class folders, its store, a CoOp split file, or a file of features with labels"
    add("data", nargs="+", type=Path, metavar="DATA", help=kinds)
    add("--preset", action="append", choices=PRESET_NAMES, help="can be repeated (default: all)")
    add("--subsets", action="store_true", help="also solve with every combination of the models")
    add("--output", type=Path, metavar="FILE", help="also write the figures as JSON")
    options.add_classes(parser)
    options.add_split_images(parser)
    options.add_backend(parser)
    options.add_cache(parser)
    options.add_running(parser)
    options.add_models(parser)


def run(arguments: argparse.Namespace) -> None:
    if rank_count() > 1:
        raise InputError("evaluate runs in one process. Start it without torchrun; embed can use several.")
    if missing := [source for source in arguments.data if not source.exists()]:
        raise InputError(f"{missing[0]} does not exist. Give labelled images, or their features.")
    presets, results = list(dict.fromkeys(arguments.preset or PRESET_NAMES)), {}
    with Steps(arguments) as steps:
        steps.check_outputs(arguments.data)
        for source in dict.fromkeys(arguments.data):
            steps.show("Data", source)
            problem = _problem(steps, source)
            if arguments.subsets and len(problem.models) > MOST_SUBSET_MODELS:
                raise InputError(f"--subsets takes at most {MOST_SUBSET_MODELS} models, not {len(problem.models)}.")

            from sota_fast.labelling.evaluation import score_methods, score_subsets

            steps.encoders.free()
            subsets = score_subsets(problem, presets, **steps.kernels) if arguments.subsets else ()
            results[str(source)] = result = {
                "images": problem.count,
                "classes": len(problem.class_names()),
                "methods": list(map(asdict, score_methods(problem, presets, **steps.kernels))),
                "subsets": [{"models": models, **accuracies} for models, accuracies in subsets],
            }
            _show(f"{source}: {result['images']} images, {result['classes']} classes", [result], presets)
    if len(results) > 1 and len({repr(_row_names(result)) for result in results.values()}) == 1:
        _show(f"The mean of {len(results)} sets", list(results.values()), presets)
    if arguments.output:
        write_json(arguments.output, {"version": VERSION, "sets": results})


def _problem(steps: Steps, source: Path) -> "Problem":
    from sota_fast.cli import problems
    from sota_fast.encoders.store import INDEX_FILE

    if source.is_dir():
        if (source / INDEX_FILE).exists():
            return problems.from_store(steps, source)
        return problems.from_folder(steps, source, needs_truth=True)
    return (
        problems.from_split(steps, source) if source.suffix.lower() == ".json" else problems.from_files(steps, [source])
    )


def _row_names(result: dict[str, Any]) -> list[Any]:
    return [row["method"] for row in result["methods"]] + [row["models"] for row in result["subsets"]]


def _show(title: str, results: Sequence[dict[str, Any]], presets: Sequence[str]) -> None:
    def mean(rows: Sequence[dict[str, Any]], key: str, form: str = "{:.1f}", unit: float = 1) -> str:
        return "" if rows[0][key] is None else form.format(fmean(row[key] for row in rows) / unit)

    say(f"\n{title}\n")
    methods = [
        [
            rows[0]["method"],
            mean(rows, "transductive"),
            mean(rows, "inductive"),
            mean(rows, "seconds", "{:.3f} s"),
            mean(rows, "peak_bytes", "{:.0f} MB", 1e6),
        ]
        for rows in zip(*(result["methods"] for result in results), strict=True)
    ]
    say_table([["Method", "Transductive", "Inductive", "Time", "Memory"], *methods])
    if subsets := list(zip(*(result["subsets"] for result in results), strict=True)):
        say()
        say_table(
            [
                ["Models", *presets],
                *([" + ".join(rows[0]["models"]), *(mean(rows, p) for p in presets)] for rows in subsets),
            ]
        )
    say()
