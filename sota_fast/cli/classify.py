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
    from sota_fast.encoders.folder import find_images
    from sota_fast.encoders.store import Index
    from sota_fast.labelling.job import Wording
    from sota_fast.labelling.models import choose_models
    from sota_fast.labelling.sample import sample_folder

    with Steps(arguments) as steps:
        earlier = arguments.store and Index.read_if_any(arguments.store)
        models = choose_models(arguments.vlm, arguments.vfm, earlier.models if earlier else [])
        folder = arguments.folder or steps.enter_context(sample_folder())
        paths, names = find_images(folder), [model.name for model in models]
        wording = Wording.of(arguments.classes, arguments.template, folder, paths)
        steps.check_outputs([arguments.classes or "", *names, *(f"{folder}/{path}" for path in paths)])
        steps.show("Folder", arguments.folder or "none given, so a sample of drawings")
        steps.show_choices(names, wording.classes)
        steps.check_solver()

        from sota_fast.labelling.encoding import open_store, with_classes

        store = steps.cache_for(folder, keep=arguments.folder is not None)
        texts = steps.encoders.texts(models, wording)
        problem = open_store(store, steps.embed(folder, paths, store, models), models)
        steps.solve(with_classes(problem, wording.classes, texts))
