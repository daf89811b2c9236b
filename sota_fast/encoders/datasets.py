"""Labelled images: a folder of class folders, or a split file as CoOp writes it."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from sota_fast.encoders.folder import find_images
from sota_fast.encoders.names import check_class_count, distinct_classes, spoken
from sota_fast.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelledImages:
    folder: Path
    classes: list[str]
    paths: list[str]  # relative to the folder
    labels: list[int]

    def rows(self, numbers: Iterable[int]) -> "LabelledImages":
        numbers = list(numbers)
        return replace(self, paths=[self.paths[i] for i in numbers], labels=[self.labels[i] for i in numbers])

    def of_classes(self, classes: range) -> "LabelledImages":
        """Only those classes, numbered from 0."""
        kept = self.rows(i for i, label in enumerate(self.labels) if label in classes)
        labels = [label - classes.start for label in kept.labels]
        return replace(kept, classes=self.classes[classes.start : classes.stop], labels=labels)


class DataSet(NamedTuple):
    """A folder has no split: all its images stand in both."""

    train: LabelledImages
    test: LabelledImages


def read_data_set(source: Path, images: Path | None = None) -> DataSet:
    """`images` is the folder that a split file's paths start from, by default the file's own or one inside that."""
    if source.is_file():
        return _read_split(source, images)
    if images is not None:
        raise InputError(f"an image folder goes with a split file, but {source} is not a file.")
    paths = find_images(source)
    classes = subfolder_classes(source, paths, "Put each class's images in a subfolder of its own.")
    everything = LabelledImages(source, classes, paths, subfolder_labels(paths, classes) or [])
    return DataSet(everything, everything)


def subfolder_classes(folder: Path, paths: Sequence[str], cure: str) -> list[str]:
    for path in paths:
        if not _subfolder(path):
            raise InputError(f"{folder / path} is in no subfolder, so the subfolders cannot be the classes. {cure}")
    classes = distinct_classes(dict.fromkeys(map(_subfolder, paths)))
    check_class_count(len(classes))
    if len(classes) < 2:
        raise InputError(f"{folder} has only one subfolder with images, so its subfolders are not classes. {cure}")
    if not subfolder_labels(paths, classes):
        raise InputError(f"{folder} has a subfolder whose name holds no word, so it cannot be a class. {cure}")
    return classes


def subfolder_labels(paths: Sequence[str], classes: Sequence[str]) -> list[int] | None:
    """Each image's class index, if every one lies under a subfolder that is named after a class."""
    index = {spoken(name): k for k, name in enumerate(classes)}
    try:
        labels = {name: index[spoken(name)] for name in set(map(_subfolder, paths))}
    except KeyError:
        return None
    return [labels[_subfolder(path)] for path in paths]


def _subfolder(path: str) -> str:
    """The first folder of a relative path; empty if there is none."""
    return path.partition("/")[0] if "/" in path else ""


def _read_split(source: Path, images: Path | None) -> DataSet:
    try:
        content = json.loads(source.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{source} is not JSON ({error}). Give a CoOp split file, or a folder of class folders."
        ) from None
    parts = [_entries(source, content, part) for part in ("train", "test")]
    names: dict[int, str] = {}
    for _, label, name in (*parts[0], *parts[1]):
        if names.setdefault(label, name) != name:
            raise InputError(f"{source} calls label {label} both {names[label]!r} and {name!r}. Give it one name.")
    check_class_count(len(names))
    if len(names) < 2:
        raise InputError(f"{source} has only one class, so there is nothing to tell apart.")
    for words, count in Counter(map(spoken, names.values())).items():
        if count > 1:
            logger.warning("%d labels of %s are called %r, so no prompt can tell them apart", count, source, words)
    folder = images or _image_folder(source, parts[0][0][0])
    for path, _, _ in (*parts[0], *parts[1]):
        if not (folder / path).is_file():
            raise InputError(f"{source} lists {path}, which is not in {folder}. Name the images' folder with --images.")
    index = {label: k for k, label in enumerate(sorted(names))}
    classes = [names[label] for label in index]
    return DataSet(
        *(LabelledImages(folder, classes, [e[0] for e in part], [index[e[1]] for e in part]) for part in parts)
    )


def _entries(source: Path, content: Any, part: str) -> list[tuple[str, int, str]]:
    entries = content.get(part) if isinstance(content, dict) else None
    if not isinstance(entries, list) or not entries:
        raise InputError(f"{source} has no {part!r} list of [path, label, class name], as a CoOp split file does.")
    found = []
    for number, entry in enumerate(entries, 1):
        match entry:
            case [str(path), int() | str() as label, str(name)] if str(label).isdecimal() and spoken(name):
                found.append((str(PurePosixPath(path.replace("\\", "/"))), int(label), name.strip()))
            case _:
                raise InputError(
                    f"{source}: entry {number} of {part!r} is {entry!r:.80}, not [path, label from 0, class name]."
                )
    return found


def _image_folder(source: Path, first: str) -> Path:
    """CoOp keeps a split file beside the folder of images, whose name differs from set to set."""
    home = source.parent
    found = [] if (home / first).is_file() else sorted(inner for inner in home.iterdir() if (inner / first).is_file())
    if len(found) > 1:
        raise InputError(f"both {found[0]} and {found[1]} hold {first}. Name the images' folder with --images.")
    return found[0] if found else home
