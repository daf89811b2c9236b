"""`sota-fast solve`."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sota_fast.cli import arguments as options
from sota_fast.cli.steps import Steps
from sota_fast.errors import InputError

if TYPE_CHECKING:
    from sota_fast.labelling.problem import Problem

SUMMARY = "label images from their features"
DESCRIPTION = "Label the images of a feature store, or the rows of your own features, and write a CSV file."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = "a store, a file of named features, or one .npy, .pt or .safetensors matrix for each model"
    parser.add_argument("features", nargs="+", type=Path, metavar="FEATURES", help=kinds)
    options.add_classes(parser)
    options.add_table(parser)
    options.add_running(parser)
    options.add_models(parser)
    options.add_matrices(parser)
    options.add_solver(parser)


def run(arguments: argparse.Namespace) -> None:
    with Steps(arguments) as steps:
        steps.check_outputs(
            [arguments.classes or "", *arguments.features, *arguments.text, *arguments.logits, *arguments.vlm]
        )
        problem = (_from_store if arguments.features[0].is_dir() else _from_files)(arguments, steps)
        steps.show_choices(problem.models, problem.classes)
        steps.solve(problem)


def _from_store(arguments: argparse.Namespace, steps: Steps) -> "Problem":
    from sota_fast.encoders.store import Index
    from sota_fast.labelling.job import Wording
    from sota_fast.labelling.models import choose_models

    store, *others = arguments.features
    if others or arguments.text or arguments.logits:
        raise InputError(f"the store {store} is solved on its own, without further FEATURES, --text or --logits.")
    index = Index.read(store)
    models = choose_models(arguments.vlm, arguments.vfm, index.models)
    wording = Wording.of(arguments.classes, arguments.template, Path(index.folder), index.paths)

    from sota_fast.labelling.encoding import open_store, with_classes

    return with_classes(open_store(store, index, models), wording.classes, steps.encoders.texts(models, wording))


def _from_files(arguments: argparse.Namespace, steps: Steps) -> "Problem":
    from sota_fast.labelling.classes import read_classes
    from sota_fast.labelling.job import Wording
    from sota_fast.labelling.models import choose_models

    if arguments.vfm or (arguments.vlm and arguments.text) or (arguments.template and not arguments.vlm):
        raise InputError("with files of features, give --text, or else the --vlm that made them and any --template.")
    models = choose_models(arguments.vlm, []) if arguments.vlm else []
    names = None if arguments.classes is None else read_classes(arguments.classes, keep_repeats=not models)

    from sota_fast.labelling.encoding import with_classes
    from sota_fast.labelling.feature_files import read_feature_files

    source, problem = arguments.features[0], read_feature_files(arguments.features, arguments.text, arguments.logits)
    if models:
        if len(models) > len(problem.features) or not (names := names or problem.classes):
            raise InputError("each --vlm needs its matrix among the first FEATURES, and the names in --classes.")
        return with_classes(problem, names, steps.encoders.texts(models, Wording.of_names(names, arguments.template)))
    if arguments.text and problem.classes:  # the file's names and labels are those of other classes
        return replace(problem, classes=names, truth=None)
    if names and problem.classes and names != problem.classes:
        raise InputError(
            f"{source} has text features of its own classes. Leave --classes out, or give --text or --vlm."
        )
    return replace(problem, classes=names or problem.classes)
