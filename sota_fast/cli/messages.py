"""What the commands print: a summary on standard output, and warnings and errors on standard error."""

import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tqdm import tqdm


def summarise(heading: str, text: object) -> None:
    say(f"{heading + ':':<11}{text}")


def say(line: str = "") -> None:
    """A name that the terminal's encoding lacks is escaped, and does not end the run."""
    encoding = sys.stdout.encoding or "utf-8"
    print(_inert(line).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def say_table(rows: Sequence[Sequence[str]]) -> None:
    """In Markdown, with the columns in line. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows[0], ["-" * width for width in widths], *rows[1:]:
        say(f"| {' | '.join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))} |")


def _inert(text: str) -> str:
    """A file's name must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def summariser(quiet: bool) -> Callable[[str, object], None]:
    return (lambda heading, text: None) if quiet else summarise


def report(level: str, message: object) -> None:
    """A warning or an error, written so that it does not tear a progress bar."""
    tqdm.write(_inert(f"sota-fast: {level}: {message}"), file=sys.stderr)


class _ReportingHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        report(record.levelname.lower(), record.getMessage())


@contextmanager
def reporting_warnings() -> Iterator[None]:
    """Show what the package logs, and Python's warnings without their source lines."""
    logger, handler = logging.getLogger("sota_fast"), _ReportingHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: report("warning", message)
            warnings.filterwarnings("ignore", "Image size")  # Pillow's, from half of the limit on
            yield
    finally:
        logger.removeHandler(handler)
