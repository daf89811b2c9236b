"""The CSV file of labels."""

import csv
import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from sota_fast.errors import InputError
from sota_fast.files import atomic_write

_FORMULA_STARTS = ("=", "+", "-", "@")


def check_output(output: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse now an output that could not be written, or that would replace an input. Nothing is left behind."""
    try:
        tempfile.TemporaryFile(dir=output.resolve().parent).close()
        if not output.exists():
            return
    except OSError as error:
        raise InputError(f"--output: cannot write {output}: {error.strerror}. Choose another folder.") from error
    if not output.is_file():
        raise InputError(f"--output: {output} is a folder or a device. Name a file, such as labels.csv.")
    if not os.access(output, os.W_OK):
        raise InputError(f"--output: {output} is read-only. Choose another name.")
    if any(os.path.exists(path) and output.samefile(path) for path in inputs):
        raise InputError(f"--output: {output} is one of the inputs. Choose another name.")


def write_labels(output: Path, paths: Sequence[str], labels: Sequence[str], confidence: Sequence[float]) -> None:
    """Write UTF-8 rows of path, label and confidence. An earlier file stays whole until the new one is complete."""
    # A file name need not be valid Unicode; escaping it keeps the other rows readable.
    with (
        atomic_write(output) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        table = csv.writer(file)
        table.writerow(["path", "label", "confidence"])
        for path, label, chance in zip(paths, labels, confidence, strict=True):
            table.writerow([_as_text(path, prefix="./"), _as_text(label, prefix="'"), f"{chance:.4f}"])


def _as_text(cell: str, prefix: str) -> str:
    """Put a prefix before what a spreadsheet would run as a formula."""
    return prefix + cell if cell.lstrip().startswith(_FORMULA_STARTS) else cell
