"""Reading the user's classes: names with commas, one name a line, or a table with prompts and proportions."""

import logging
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from sota_fast.encoders.names import MOST_NAME_LENGTH, check_class_count, distinct_classes, spoken
from sota_fast.errors import InputError
from sota_fast.labelling.sheets import Sheet, Table, heading

logger = logging.getLogger(__name__)

MOST_BYTES = 32_000_000
HEADINGS = {
    "class": (
        "classname",
        "classnames",
        "name",
        "names",
        "class",
        "classes",
        "label",
        "labels",
        "category",
        "categories",
    ),
    "prompt": ("prompt", "prompts", "prompttext", "text"),
    "proportion": ("proportion", "proportions", "share", "fraction", "prior", "percent", "percentage", "count"),
}

_FILE_NAME = re.compile(r"[^,]*[/\\][^,]*|.*\.(txt|csv|tsv|json|names|xlsx?)", re.IGNORECASE)
_QUOTED_NAME = re.compile(r'"((?:[^"\x00-\x1f]|"")*)"')
# Tabs and other control characters, a separator at the end, the start of JSON, a code fence, an open quote or a bullet.
_NOT_A_NAME = re.compile(r'[\x00-\x1f]|[,;]$|^["`\[{]|^([-*•]|\d+[.)]) |^[-=]{3,}$|^sep=.?$')
_TITLE = re.compile(
    r":$|^#|\b(classes|labels|categories|class (list|names)|list of|exported|generated)\b", re.IGNORECASE
)
_NUMBER = re.compile(r"((?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[-+]?\d{1,2})?)\s*(%?)", re.IGNORECASE)


@dataclass(frozen=True)
class ClassList:
    names: list[str]  # as the user spelled them
    prompts: dict[str, list[str]] = field(default_factory=dict)  # by spoken name; they take the templates' place
    proportions: list[float] | None = None


def read_classes(source: str, keep_repeats: bool = False) -> ClassList:
    """From a file, or else from a list with commas."""
    if os.path.exists(source) and not os.path.isdir(source):
        if os.path.getsize(source) > MOST_BYTES:
            raise InputError(f"--classes: {source} is over {MOST_BYTES // 10**6} MB, too much for a list of classes.")
        sheet = Sheet.read(Path(source), "--classes")
        found = _from_table(table) if (table := sheet.table(HEADINGS, ["class"])) else ClassList(_from_lines(sheet))
    elif _FILE_NAME.fullmatch(source):
        raise InputError(f"--classes: there is no file {source}. Give a text file, or names such as cat,dog.")
    else:
        found = ClassList([name.strip() for name in source.split(",") if name.strip()])
    check_class_count(len(found.names))
    names = found.names if keep_repeats else distinct_classes(found.names)
    if not names:
        raise InputError(f"--classes: {source!r} holds no class names. Give names such as cat,dog, or one name a line.")
    if len(longest := max(names, key=len)) > MOST_NAME_LENGTH:
        raise InputError(
            f"--classes: {longest[:40]!r}... is over {MOST_NAME_LENGTH} characters. Give names, not a text."
        )
    if len(names) == 1:
        logger.warning("%r is the only class, so every image gets it; separate several names with commas", *names)
    return ClassList(names, found.prompts, found.proportions)


def _from_lines(sheet: Sheet) -> list[str]:
    written = {
        n: line.strip() for n, line in enumerate(re.split(r"\r\n?|\n", sheet.text), 1) if line.strip(',;" \t\xa0')
    }
    is_csv = sheet.path.suffix.lower() == ".csv"
    lines = {n: line.rstrip(",; " if is_csv else "") for n, line in written.items() if line[:2] != "# "}
    check_class_count(len(lines) - 1)
    _drop_header(sheet, lines, [at for at, n in enumerate(lines) if at and n - 1 not in written])
    # In a plain list a comma is part of the name, as in ImageNet's "tench, Tinca tinca".
    commas_separate = len(lines) == 1 or is_csv
    names = []
    for number, line in lines.items():
        if quoted := _QUOTED_NAME.fullmatch(line):
            names.append(quoted[1].replace('""', '"').strip())
        elif _NOT_A_NAME.search(line) or re.search("[,;]" if commas_separate else r"[,;]\s*[\d.]+%?$", line):
            raise sheet.error(
                number,
                f"{line[:60]!r} does not look like one name. Write one name a line, with double quotes round one that "
                "has a comma; or give a table the header class,prompt,proportion.",
            )
        else:
            names.append(line)
    return names


def _drop_header(sheet: Sheet, lines: dict[int, str], gaps: list[int]) -> None:
    """A heading such as `class` goes, with a title that stands apart above it. Any other likely title is an error.

    `gaps` are the places in `lines` that follow a blank line.
    """
    numbers = list(lines)
    header = next((at for at, n in enumerate(numbers[:4]) if heading(lines[n]) in HEADINGS["class"]), None)
    if header is not None and (header == 0 or gaps[:1] == [header]):
        for number in numbers[: header + 1]:
            del lines[number]
    elif numbers:
        first, stands_apart = lines[numbers[0]], gaps in ([1], [2]) and len(numbers) > gaps[0] + 1
        if header or stands_apart or _TITLE.search(first):
            raise sheet.error(
                numbers[0],
                f"{first[:60]!r} could be a title or a class. Put '# ' before a title; if it is a class, put the "
                "header 'class' above it.",
            )


def _from_table(table: Table) -> ClassList:
    sheet, rows = table.sheet, dict(table)
    check_class_count(len(rows))
    if unused := [cell for at, cell in enumerate(table.header) if cell.strip() and at not in table.columns.values()]:
        logger.warning("%s: not used: %s. The columns are class, prompt and proportion", sheet.path, ", ".join(unused))
    prompts: dict[str, list[str]] = {}
    for line, row in rows.items():
        if not spoken(row["class"]):
            raise sheet.error(line, "it has no class name. Give it one, or delete the row.")
        if any("\n" in row.get(column, "") and table.separator in row[column].partition("\n")[2] for column in row):
            raise sheet.error(line, "a cell runs on over the next rows. Is a double quote left open?")
        if line == next(reversed(rows)) and heading(row["class"]) in ("total", "sum", "grandtotal"):
            raise sheet.error(
                line, f"{row['class']!r} looks like a sum. Delete the row or, if it is a class, move it up."
            )
        if prompt := " ".join(row.get("prompt", "").split()):
            prompts.setdefault(spoken(row["class"]), []).append(prompt)
    has_proportions = any(row.get("proportion") for row in rows.values())
    return ClassList(
        [row["class"] for row in rows.values()], prompts, _proportions(sheet, rows) if has_proportions else None
    )


def _proportions(sheet: Sheet, rows: dict[int, dict[str, str]]) -> list[float]:
    values, seen, units = [], set(), set()
    has_whole_numbers = any(re.fullmatch(r"[1-9]\d*", row["proportion"]) for row in rows.values())
    for line, row in rows.items():
        name, cell = row["class"], row["proportion"]
        if not (parts := _NUMBER.fullmatch(cell)):
            raise sheet.error(
                line, f"the proportion of {name!r} is {cell!r}. Give every class a number such as 0.25 or 25%, or none."
            )
        if has_whole_numbers and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell):
            raise sheet.error(
                line, f"{cell} could be in thousands or a decimal. Leave the separator out, or add a 0 at the end."
            )
        if spoken(name) in seen:
            raise sheet.error(line, f"{name!r} has a proportion already. Give each class one row.")
        seen.add(spoken(name))
        values.append(float(parts[1].replace(",", ".")))
        units |= {parts[2]} if values[-1] else set()
        if len(units) > 1:
            raise sheet.error(
                line, f"some proportions are percentages and some are not, as {cell} shows. Write all alike."
            )
    if not any(values):
        raise sheet.error(min(rows), "every proportion is 0. Correct them, or delete the column.")
    return values
