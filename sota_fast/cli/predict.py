"""`sota-fast predict`."""

import argparse
from pathlib import Path

from sota_fast.cli import arguments as options
from sota_fast.cli.steps import Steps
from sota_fast.errors import InputError

SUMMARY = "label new images with a saved model"
DESCRIPTION = "Label new images or features, each on its own, with a model that --save-model kept."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="the file that --save-model wrote")
    parser.add_argument(
        "features", nargs="+", type=Path, metavar="FEATURES", help="a folder of images, or what solve takes"
    )
    options.add_table(parser)
    options.add_cache(parser)
    options.add_running(parser)
    options.add_matrices(parser)
    add = parser.add_argument_group(
        "with an encoder of your own", "Its code runs only if you name it again."
    ).add_argument
    for option in "--vlm", "--vfm":
        add(option, action="append", default=[], metavar="FILE.py:NAME")


def run(arguments: argparse.Namespace) -> None:
    with Steps(arguments) as steps:
        steps.check_outputs([arguments.model, *arguments.features, *arguments.text, *arguments.logits])

        from sota_fast.encoders.folder import find_images
        from sota_fast.encoders.store import Index, StoredModel
        from sota_fast.labelling.encoding import open_store
        from sota_fast.labelling.feature_files import read_feature_files
        from sota_fast.labelling.pipeline import predict_problem
        from sota_fast.solver.model import load

        model, (source, *others) = load(arguments.model), arguments.features
        for named in steps.named_models:
            if not model.origin or named.name not in model.origin.models:
                raise InputError(f"{arguments.model} was not fitted with {named.name}. It brings its own models.")
        steps.check_table({}, [])
        steps.check_solver()
        if not source.is_dir():
            if arguments.text and model.origin:
                raise InputError(f"{arguments.model} brings its own text features. Leave --text out.")
            problem = read_feature_files(arguments.features, arguments.text, arguments.logits)
        elif others or arguments.text or arguments.logits:
            raise InputError(
                f"the folder {source} is labelled on its own, without further FEATURES, --text or --logits."
            )
        elif (origin := model.origin) is None or origin.keys is None:
            raise InputError(f"{arguments.model} was fitted on features from unknown models. Give it such features.")
        else:
            pairs = enumerate(zip(origin.models, origin.keys, strict=True))
            models = [StoredModel(name, m < len(origin.texts), key) for m, (name, key) in pairs]
            store, index = source, Index.read_if_any(source)
            if index is None:
                paths, store = find_images(source), steps.cache_for(source)
                steps.check_outputs(f"{source}/{path}" for path in paths)
                index = steps.embed(source, paths, store, models)
            problem = open_store(store, index, models)
        steps.write(predict_problem(problem, model, steps.team, arguments.top, **steps.kernels))
