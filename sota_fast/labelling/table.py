"""The CSV file of labels."""

import csv
import os
import tempfile
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import Any

from sota_fast.errors import InputError
from sota_fast.files import atomic_write

_FORMULA_STARTS = ("=", "+", "-", "@")


def check_output(output: Path, inputs: Iterable[Path | str] = (), option: str = "--output") -> None:
    """Refuse now an output that could not be written, or that would replace an input. Nothing is left behind."""
    try:
        tempfile.TemporaryFile(dir=output.resolve().parent).close()
        if not output.exists():
            return
    except OSError as error:
        raise InputError(f"{option}: cannot write {output}: {error.strerror}. Choose another folder.") from error
    if not output.is_file():
        raise InputError(f"{option}: {output} is a folder or a device. Name a file.")
    if not os.access(output, os.W_OK):
        raise InputError(f"{option}: {output} is read-only. Choose another name.")
    if any(os.path.exists(path) and (output.samefile(path) or _is_in_store(output, path)) for path in inputs):
        raise InputError(f"{option}: {output} is one of the inputs. Choose another name.")


def _is_in_store(output: Path, source: Path | str) -> bool:
    return output.suffix == ".safetensors" and output.resolve().is_relative_to(Path(source).resolve())


def write_labels(
    output: Path, paths: Iterable[str], classes: Sequence[str], ranked: Any, confidence: Any, known: Container[str] = ()
) -> None:
    """UTF-8 rows of path, label, confidence and runners-up, from arrays [N, top] of class numbers and [N].

    The column `suggested` repeats each label but the `known` ones, so that a correction can be told from the rest.
    An earlier file stays whole until the new one is complete.
    """
    names = [_as_text(name, prefix="'") for name in classes]
    # A file name need not be valid Unicode; escaping it keeps the other rows readable.
    with (
        atomic_write(output) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        table = csv.writer(file)
        table.writerow(
            ["path", "label", "confidence", "suggested", *(f"label_{n + 1}" for n in range(1, ranked.shape[1]))]
        )
        for path, numbers, chance in zip(paths, ranked, confidence, strict=True):
            label, *others = (names[number] for number in numbers.tolist())
            table.writerow(
                [_as_text(path, prefix="./"), label, f"{chance:.4f}", "" if path in known else label, *others]
            )


def _as_text(cell: str, prefix: str) -> str:
    """Put a prefix before what a spreadsheet would run as a formula."""
    return prefix + cell if cell.lstrip().startswith(_FORMULA_STARTS) else cell
