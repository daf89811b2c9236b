"""Tables as spreadsheets save them: any of the usual separators, a title above the header, and empty rows."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Self

from sota_fast.errors import InputError

SEPARATORS = ",;\t|"
HEADER_WITHIN = 20  # rows


@dataclass(frozen=True)
class Sheet:
    path: Path
    option: str
    text: str

    @classmethod
    def read(cls, path: Path, option: str, errors: str = "strict") -> Self:
        try:
            return cls(path, option, path.read_bytes().decode("utf-8-sig", errors))
        except UnicodeDecodeError as error:
            raise InputError(
                f"{option}: {path} is not UTF-8 text. Save it as UTF-8; in Excel, as CSV UTF-8."
            ) from error
        except OSError as error:
            raise InputError(f"{option}: cannot read {path}: {error.strerror}.") from error

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.option}: line {line} of {self.path}: {problem}")

    def table(self, headings: Mapping[str, Sequence[str]], required: Sequence[str]) -> "Table | None":
        """`headings` gives each column's possible headings, the likeliest first. None if no row has the required."""
        found = []
        for separator in SEPARATORS:
            rows = list(islice(self.rows(separator, strict=False), 2 * HEADER_WITHIN))
            for number, (line, cells) in enumerate(rows[:HEADER_WITHIN]):
                words = list(map(heading, cells))
                places = {column: [words.index(h) for h in known if h in words] for column, known in headings.items()}
                columns = {column: at[0] for column, at in places.items() if at}
                # Further down, one known word could also be a name in a plain list, such as "label, sticker".
                is_header = (
                    number == 0 or len(columns) > 1 or {len(row) for _, row in rows[number + 1 :]} == {len(cells)}
                )
                if is_header and len(cells) > 1 and columns.keys() >= set(required):
                    found.append(Table(self, separator, line, cells, columns))
        return max(found, key=lambda table: (len(table.columns), -table.line), default=None)

    def rows(self, separator: str, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
        """Those that hold something, each with the number of its first line."""
        reader, line = csv.reader(io.StringIO(self.text, newline=""), delimiter=separator, skipinitialspace=True), 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise self.error(line, f"{error}. Is a double quote left open?") from None


@dataclass(frozen=True)
class Table:
    sheet: Sheet
    separator: str
    line: int  # of the header
    header: list[str]
    columns: dict[str, int]

    def __iter__(self) -> Iterator[tuple[int, dict[str, str]]]:
        """The rows under the header, by column."""
        words = list(map(heading, self.header))
        for at in self.columns.values():
            if words.count(words[at]) > 1:
                raise self.sheet.error(self.line, f"two columns are called {self.header[at]!r}. Keep one.")
        for line, cells in self.sheet.rows(self.separator):
            is_comment = cells[0].startswith("# ") and not any(cells[1:])
            if line <= self.line or cells == self.header or is_comment:
                continue
            if any(map(str.strip, cells[len(self.header) :])):
                raise self.sheet.error(
                    line,
                    f"it has more cells than the header. Put double quotes round a cell that holds {self.separator!r}.",
                )
            yield line, {column: cells[at].strip() if at < len(cells) else "" for column, at in self.columns.items()}


def heading(cell: str) -> str:
    """`Class name:` and `class_name (EN)` -> `classname`."""
    return re.sub(r"\(.*?\)|[\W_]", "", cell[:100].casefold())
