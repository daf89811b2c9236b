"""What is to be labelled, worked out and checked before any model loads."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sota_fast.encoders.names import spoken, write_prompts
from sota_fast.labelling.classes import ClassList


@dataclass(frozen=True)
class Wording:
    classes: ClassList
    templates: Sequence[str]

    def __post_init__(self) -> None:
        write_prompts(["class"], self.templates)  # fails now if a template has no place for the name

    def prompts(self) -> list[list[str]]:
        """For each class its own prompts, or else every template."""
        names, own = self.classes.names, self.classes.prompts
        return [
            [prompt.replace("{}", spoken(name)) for prompt in own.get(spoken(name), ())] or usual
            for name, usual in zip(names, write_prompts(names, self.templates), strict=True)
        ]


def default_store(folder: Path) -> Path:
    """In the user's cache, which only they can read."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sota-fast")
    cache.mkdir(0o700, parents=True, exist_ok=True)
    return cache / hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:16]
