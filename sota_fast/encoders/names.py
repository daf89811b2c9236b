"""Wording class names as prompts."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence

from sota_fast.errors import InputError

logger = logging.getLogger(__name__)

DEFAULT_TEMPLATE = "a photo of a {}."
MOST_CLASSES, MOST_NAME_LENGTH = 100_000, 500

# Two letters must come before the capital, so that `SeaLake` splits and `iPod` does not.
_CAMEL_CASE_JOINT = re.compile(r"(?<=[A-Za-z][a-z])(?=[A-Z])")


def check_class_count(count: int) -> None:
    if count > MOST_CLASSES:
        raise InputError(f"there are {count:,} classes, and the limit is {MOST_CLASSES:,}. Is this the right list?")


def distinct_classes(names: Iterable[str]) -> list[str]:
    """Keep the first of the names that give one prompt. A repeat would draw a second share of the images."""
    classes: dict[str, str] = {}
    for name in names:
        if (words := spoken(name)) in classes:
            logger.warning("the class %r repeats %r; they count as one class", name, classes[words])
        elif words:
            classes[words] = name
    return list(classes.values())


def spoken(name: str) -> str:
    """The name as words: `SeaLake` -> `sea lake`, `golden_retriever` -> `golden retriever`."""
    words = _CAMEL_CASE_JOINT.sub(" ", unicodedata.normalize("NFC", name)).replace("_", " ")
    return " ".join(words.lower().split())


def write_prompts(classes: Sequence[str], templates: Sequence[str]) -> list[list[str]]:
    """For each class, every template with the spoken name in place of {}."""
    for template in templates:
        if "{}" not in template:
            raise InputError(f"--template: {template!r} has no {{}} for the class name, as in {DEFAULT_TEMPLATE!r}.")
    return [[template.replace("{}", spoken(name)) for template in templates] for name in classes]
