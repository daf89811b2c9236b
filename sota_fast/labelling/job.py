"""What is to be labelled, worked out and checked before any model loads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sota_fast.encoders.catalog import OpenClipModel, TransformersModel, choose_models
from sota_fast.encoders.folder import find_images
from sota_fast.errors import InputError
from sota_fast.labelling.classes import DEFAULT_TEMPLATE, distinct_classes, read_classes, spoken, write_prompts


@dataclass(frozen=True)
class Job:
    folder: Path
    paths: list[str]  # relative to the folder
    classes: list[str]  # as the user spelled them
    class_source: str | None  # the list or file that named them; None for the subfolders
    prompts: list[list[str]]  # for each class, one prompt a template
    vlms: list[OpenClipModel]
    vfms: list[TransformersModel]

    def model_names(self) -> list[str]:
        return [vlm.name for vlm in self.vlms] + [vfm.name for vfm in self.vfms]

    def input_files(self) -> Iterator[Path]:
        if self.class_source is not None:
            yield Path(self.class_source)
        yield from (self.folder / path for path in self.paths)

    def true_classes(self, paths: Sequence[str]) -> list[int] | None:
        """Each image's class index, if every one lies under a subfolder that is named after a class."""
        index = {spoken(name): k for k, name in enumerate(self.classes)}
        try:
            return [index[spoken(_subfolder(path))] for path in paths]
        except KeyError:
            return None


def plan_job(
    folder: Path,
    classes: str | None = None,
    templates: Sequence[str] = (),
    vlms: Sequence[str] = (),
    vfms: Sequence[str] = (),
) -> Job:
    """`classes` is a list with commas or a file; without it, the folder's subfolders are the classes."""
    models = choose_models(vlms, vfms)
    paths = find_images(folder)
    names = _subfolder_classes(folder, paths) if classes is None else read_classes(classes)
    return Job(folder, paths, names, classes, write_prompts(names, templates or [DEFAULT_TEMPLATE]), *models)


def _subfolder_classes(folder: Path, paths: Sequence[str]) -> list[str]:
    cure = "Name the classes with --classes, such as --classes cat,dog."
    for path in paths:
        if not _subfolder(path):
            raise InputError(f"{folder / path} is in no subfolder, so the subfolders cannot be the classes. {cure}")
    classes = distinct_classes(dict.fromkeys(map(_subfolder, paths)))
    if len(classes) < 2:
        raise InputError(f"{folder} has only one subfolder with images, so its subfolders are not classes. {cure}")
    return classes


def _subfolder(path: str) -> str:
    """The first folder of a relative path; empty if there is none."""
    return path.partition("/")[0] if "/" in path else ""
