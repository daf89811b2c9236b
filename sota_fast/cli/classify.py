"""`sota-fast classify`: `embed`, then `solve`."""

import argparse
from pathlib import Path

from sota_fast.cli import arguments as options
from sota_fast.cli.steps import Steps

SUMMARY = "label a folder of images"
DESCRIPTION = "Give each image in a folder one of your class names, and write the labels to a CSV file."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", type=Path, metavar="FOLDER", help="images at any depth (default: sample drawings)"
    )
    options.add_classes(parser)
    options.add_table(parser)
    options.add_cache(parser)
    options.add_running(parser)
    options.add_models(parser)
    options.add_solver(parser)


def run(arguments: argparse.Namespace) -> None:
    from sota_fast.cli.problems import from_folder
    from sota_fast.labelling.sample import sample_folder

    with Steps(arguments) as steps:
        steps.show("Folder", arguments.folder or "none given, so a sample of drawings")
        folder = arguments.folder or steps.enter_context(sample_folder())
        steps.solve(from_folder(steps, folder, keep=arguments.folder is not None))
