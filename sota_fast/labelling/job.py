"""What is to be labelled, worked out and checked before any model loads."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sota_fast.encoders.datasets import subfolder_classes
from sota_fast.encoders.names import DEFAULT_TEMPLATE, write_prompts
from sota_fast.labelling.classes import read_classes


@dataclass(frozen=True)
class Wording:
    classes: list[str]  # as the user spelled them
    templates: list[str]

    @classmethod
    def of(cls, classes: str | None, templates: Sequence[str], folder: Path, paths: Sequence[str]) -> "Wording":
        """`classes` is a list with commas or a file; without it, the subfolders in `paths` are the classes."""
        cure = "Name the classes with --classes, such as --classes cat,dog."
        names = subfolder_classes(folder, paths, cure) if classes is None else read_classes(classes)
        return cls.of_names(names, templates)

    @classmethod
    def of_names(cls, names: list[str], templates: Sequence[str]) -> "Wording":
        write_prompts(names[:1], templates)  # fails now if a template has no place for the name
        return cls(names, list(templates or [DEFAULT_TEMPLATE]))


def default_store(folder: Path) -> Path:
    """In the user's cache, which only they can read."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sota-fast")
    cache.mkdir(0o700, parents=True, exist_ok=True)
    return cache / hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:16]
