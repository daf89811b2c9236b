"""From a command's inputs to a problem. Whatever can be checked is checked before a model loads."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sota_fast.cli.steps import Steps
from sota_fast.encoders.catalog import DEFAULT_DOMAIN, DOMAINS
from sota_fast.encoders.datasets import read_data_set, subfolder_classes, subfolder_labels
from sota_fast.encoders.folder import find_images
from sota_fast.encoders.store import Index
from sota_fast.errors import InputError
from sota_fast.labelling.classes import ClassList, read_classes
from sota_fast.labelling.corrections import read_known_labels
from sota_fast.labelling.job import Wording
from sota_fast.labelling.models import choose_models

if TYPE_CHECKING:
    from sota_fast.labelling.problem import Problem


def from_folder(steps: Steps, folder: Path, keep: bool = True, needs_truth: bool = False) -> "Problem":
    paths = find_images(folder)
    classes = _classes(steps, folder, paths)
    if needs_truth and subfolder_labels(paths, classes.names) is None:
        raise InputError(
            f"the true classes are missing: each image in {folder} must lie in a subfolder that is named after a class."
        )
    return _from_images(steps, folder, paths, classes, keep)


def from_split(steps: Steps, file: Path) -> "Problem":
    """The test images of a CoOp split file."""
    if steps.arguments.classes:
        raise InputError(f"{file} names its own classes. Leave --classes out.")
    test = read_data_set(file, steps.arguments.images).test
    labels = dict(zip(test.paths, test.labels, strict=True))
    problem = _from_images(steps, test.folder, list(labels), ClassList(test.classes))

    import torch

    return replace(problem, truth=torch.tensor([labels[path] for path in problem.paths or ()]))


def from_store(steps: Steps, store: Path) -> "Problem":
    index = Index.read(store)
    models = choose_models(steps.named_models, index.models, None)
    wording = _wording(steps, _classes(steps, Path(index.folder), index.paths))
    steps.show_choices([model.name for model in models], wording.classes.names)
    known = _known(steps, index.paths, wording.classes.names)

    from sota_fast.labelling.encoding import open_store, with_classes

    problem = with_classes(open_store(store, index, models), wording.classes, steps.encoders.texts(models, wording))
    return replace(problem, known=known)


def from_files(
    steps: Steps, files: Sequence[Path], texts: Sequence[Path] = (), logits: Sequence[Path] = ()
) -> "Problem":
    arguments = steps.arguments
    if arguments.vfm or (arguments.vlm and texts) or ((arguments.template or arguments.domain) and not arguments.vlm):
        raise InputError("with files of features, give --text, or else the --vlm that made them and any --template.")
    models = steps.named_models
    classes = None if arguments.classes is None else read_classes(arguments.classes, keep_repeats=not models)
    if classes and classes.prompts and not models:
        raise InputError(f"the prompts in {arguments.classes} need the --vlm that made the features.")

    from sota_fast.labelling.encoding import with_classes
    from sota_fast.labelling.feature_files import read_feature_files

    problem = read_feature_files(files, texts, logits)
    if models:
        classes = classes or (ClassList(problem.classes) if problem.classes else None)
        if len(models) > len(problem.features) or not classes:
            raise InputError("each --vlm needs its matrix among the first FEATURES, and the names in --classes.")
        problem = with_classes(problem, classes, steps.encoders.texts(models, _wording(steps, classes)))
    elif texts and problem.classes:  # the file's names and labels are those of other classes
        problem = replace(problem, classes=None, truth=None)
    elif classes and problem.classes and classes.names != problem.classes:
        raise InputError(
            f"{files[0]} has text features of its own classes. Leave --classes out, or give --text or --vlm."
        )
    if classes:
        problem = replace(problem, classes=classes.names, proportions=classes.proportions)
    steps.show_choices(problem.models, problem.classes)
    return replace(problem, known=_known(steps, problem.row_names(), problem.class_names()))


def _from_images(steps: Steps, folder: Path, paths: Sequence[str], classes: ClassList, keep: bool = True) -> "Problem":
    models, wording = steps.models_for(steps.arguments.store), _wording(steps, classes)
    steps.check_outputs(f"{folder}/{path}" for path in paths)
    steps.show_choices([model.name for model in models], classes.names)
    known = _known(steps, paths, classes.names)
    steps.check_solver()

    from sota_fast.labelling.encoding import open_store, with_classes

    store, texts = steps.cache_for(folder, keep), steps.encoders.texts(models, wording)
    problem = open_store(store, steps.embed(folder, paths, store, models), models)
    return replace(with_classes(problem, classes, texts), known=known)


def _classes(steps: Steps, folder: Path, paths: Sequence[str]) -> ClassList:
    if steps.arguments.classes is not None:
        return read_classes(steps.arguments.classes)
    return ClassList(subfolder_classes(folder, paths, "Name the classes with --classes, such as --classes cat,dog."))


def _wording(steps: Steps, classes: ClassList) -> Wording:
    return Wording(classes, steps.arguments.template or DOMAINS[steps.arguments.domain or DEFAULT_DOMAIN].templates)


def _known(steps: Steps, paths: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    known: dict[str, int] = {}
    if file := getattr(steps.arguments, "labels", None):
        known = read_known_labels(file, paths, classes)
        steps.show("Known", f"{len(known)} labels from {file}")
    steps.check_table(known, classes)
    return known
