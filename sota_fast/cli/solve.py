"""`sota-fast solve`."""

import argparse
from pathlib import Path

from sota_fast.cli import arguments as options
from sota_fast.cli.steps import Steps
from sota_fast.errors import InputError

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
    from sota_fast.cli.problems import from_files, from_store

    first, *others = arguments.features
    with Steps(arguments) as steps:
        steps.check_outputs([*arguments.features, *arguments.text, *arguments.logits])
        if not first.is_dir():
            steps.solve(from_files(steps, arguments.features, arguments.text, arguments.logits))
        elif others or arguments.text or arguments.logits:
            raise InputError(f"the store {first} is solved on its own, without further FEATURES, --text or --logits.")
        else:
            steps.solve(from_store(steps, first))
