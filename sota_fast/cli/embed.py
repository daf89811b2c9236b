"""`sota-fast embed`."""

import argparse
from pathlib import Path

from sota_fast.cli import arguments as options
from sota_fast.cli.steps import Steps

SUMMARY = "encode a folder of images into a feature store"
DESCRIPTION = (
    "Encode a folder's images into a store, for solve and predict. Run again, it encodes only what is missing."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="images at any depth")
    parser.add_argument(
        "--output", type=Path, default="features", metavar="DIR", help="the store (default: %(default)s)"
    )
    options.add_running(parser)
    options.add_models(parser)


def run(arguments: argparse.Namespace) -> None:
    from sota_fast.encoders.folder import find_images

    with Steps(arguments) as steps:
        models, paths = steps.models_for(arguments.output), find_images(arguments.folder)
        steps.show_choices([model.name for model in models])
        steps.embed(arguments.folder, paths, arguments.output, models)
        steps.show("Output", arguments.output)
