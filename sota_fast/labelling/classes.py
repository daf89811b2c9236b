"""Reading the user's list of class names."""

import logging
import os
import re
from pathlib import Path

from sota_fast.encoders.names import distinct_classes
from sota_fast.errors import InputError

logger = logging.getLogger(__name__)

_FILE_NAME = re.compile(r"[^,]*[/\\][^,]*|.*\.(txt|csv|tsv|json|names|xlsx?)", re.IGNORECASE)
_QUOTED_NAME = re.compile(r'"((?:[^"\x00-\x1f]|"")*)"')
# Tabs and other control characters, a separator at the end, or the start of JSON, a code fence or an open quote.
_NOT_A_NAME = re.compile(r'[\x00-\x1f]|[,;]$|^["`\[{]')


def read_classes(source: str, keep_repeats: bool = False) -> list[str]:
    """The distinct names in a text file with one name a line, or else in a list with commas between them."""
    if os.path.exists(source) and not os.path.isdir(source):
        names = _read_class_file(Path(source))
    elif _FILE_NAME.fullmatch(source):
        raise InputError(f"--classes: there is no file {source}. Give a text file, or names such as cat,dog.")
    else:
        names = source.split(",")
    names = [name.strip() for name in names if name.strip()]
    classes = names if keep_repeats else distinct_classes(names)
    if not classes:
        raise InputError(f"--classes: {source!r} holds no class names. Give names such as cat,dog, or one name a line.")
    if len(classes) == 1:
        logger.warning("%r is the only class, so every image gets it; separate several names with commas", *classes)
    return classes


def _read_class_file(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"--classes: {path} is not UTF-8 text. Save it as UTF-8, with one name a line.") from error
    except OSError as error:
        raise InputError(f"--classes: cannot read {path}: {error.strerror}.") from error
    lines = {n: line for n, line in enumerate(map(str.strip, text.split("\n")), 1) if line and line[:2] != "# "}
    # In a plain list a comma is part of the name, as in ImageNet's "tench, Tinca tinca".
    commas_separate = len(lines) == 1 or path.suffix.lower() == ".csv"
    names = []
    for number, line in lines.items():
        if quoted := _QUOTED_NAME.fullmatch(line):
            names.append(quoted[1].replace('""', '"'))
        elif _NOT_A_NAME.search(line) or (commas_separate and re.search("[,;]", line)):
            raise InputError(
                f"--classes: line {number} of {path}, {line[:60]!r}, does not look like one name. Write one name a "
                "line and nothing else, and put double quotes round a name that has a comma."
            )
        else:
            names.append(line)
    return names
