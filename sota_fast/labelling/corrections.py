"""Labels that come back from the user: the table that we wrote, corrected, or any table of paths and labels."""

import difflib
import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from sota_fast.errors import InputError
from sota_fast.labelling.sheets import Sheet, Table

logger = logging.getLogger(__name__)

HEADINGS = {
    "path": ("path", "file", "filename", "filepath", "image"),
    "label": ("label", "class", "classname"),
    "suggested": ("suggested",),
}
REQUIRED = "path", "label"


def read_known_labels(file: Path, paths: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """Class numbers by path, of the rows whose label is the user's: it is not the one in the column `suggested`."""
    sheet = Sheet.read(file, "--labels")
    if not (table := sheet.table(HEADINGS, REQUIRED)):
        raise InputError(f"--labels: {file} has no header with the columns path and label. Add one.")
    images, names = _Matcher(list(paths), _plain_path), _Matcher(classes, _plain_name)
    known: dict[str, int] = {}
    for line, row in _users_rows(table, set(classes)):
        if (image := images.find(row["path"])) is None:
            raise sheet.error(
                line, f"{row['path'][:200]!r} is not one of the images. Correct the path, or delete the row."
            )
        if (label := names.find(row["label"])) is None:
            close = difflib.get_close_matches(row["label"][:200], classes, 1)
            cure = f"Did you mean {close[0]!r}?" if close else "Correct it, or add it to --classes."
            raise sheet.error(line, f"{row['label'][:200]!r} is not one of the classes. {cure}")
        if (earlier := known.setdefault(images.names[image], label)) != label:
            raise sheet.error(line, f"{row['path']} is both {classes[earlier]!r} and {classes[label]!r}. Keep one row.")
    if not known:
        logger.warning("%s holds no corrections. To confirm a row's label, empty its cell under 'suggested'", file)
    return known


def refuse_to_lose_labels(output: Path, known: Mapping[str, int], classes: Sequence[str]) -> None:
    """`output` may be replaced only if each label of the user's in it is among the `known`."""
    if not (os.path.isfile(output) and (table := Sheet.read(output, "--output", "replace").table(HEADINGS, REQUIRED))):
        return
    kept = {(_plain_path(path), _plain_name(classes[label])) for path, label in known.items()}
    for line, row in _users_rows(table, set(classes)):
        if (_plain_path(row["path"]), _plain_name(row["label"])) not in kept:
            raise InputError(
                f"--output: {output} holds labels of yours, as on line {line}. Choose another name, and give this file "
                "to --labels to build on them; or delete it."
            )


def _users_rows(table: Table, classes: set[str]) -> Iterator[tuple[int, dict[str, str]]]:
    for line, row in table:
        label, suggested = row["label"], row.get("suggested", "")
        if not label or label == suggested:
            continue
        # A change of case or spelling alone is the spreadsheet's doing, unless it leads to another class.
        if {label, suggested} <= classes or _plain_name(label) != _plain_name(suggested):
            yield line, row


class _Matcher:
    """Finds a name as it is, or else by its plain form, if no other name has that."""

    def __init__(self, names: Sequence[str], plain: Callable[[str], str]) -> None:
        self.names, self.plain = names, plain
        self.exact = {name: number for number, name in enumerate(names)}

    @cached_property
    def loose(self) -> dict[str, int | None]:
        found: dict[str, int | None] = {}
        for number, form in enumerate(map(self.plain, self.names)):
            found[form] = None if form in found else number
        return found

    def find(self, cell: str) -> int | None:
        return self.exact[cell] if cell in self.exact else self.loose.get(self.plain(cell))


def _plain_path(path: str) -> str:
    written = path.encode("utf-8", "backslashreplace").decode()  # as `write_labels` escapes it
    return _fold(written).replace("\\", "/").removeprefix("./").strip()


def _plain_name(name: str) -> str:
    """Without our apostrophe, and without what a spreadsheet takes from a number: `+1` and `01` come back as `1`."""
    name = re.sub(r"[\s_]", "", _fold(name).removeprefix("'"))
    return repr(float(name.replace(",", "."))) if re.fullmatch(r"[-+]?\d{1,12}([.,]\d+)?", name) else name


def _fold(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\u2019", "'").replace("\xa0", " ")).casefold()
