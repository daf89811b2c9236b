"""What the commands print: a summary on standard output, and warnings and errors on standard error."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm


def summarise(heading: str, text: object) -> None:
    """One line of the summary. A name that the terminal's encoding lacks is escaped, and does not end the run."""
    encoding = sys.stdout.encoding or "utf-8"
    print(f"{heading + ':':<11}{text}".encode(encoding, "backslashreplace").decode(encoding), flush=True)


def summariser(quiet: bool) -> Callable[[str, object], None]:
    return (lambda heading, text: None) if quiet else summarise


def report(level: str, message: object) -> None:
    """A warning or an error, written so that it does not tear a progress bar."""
    tqdm.write(f"sota-fast: {level}: {message}", file=sys.stderr)


class _ReportingHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        report(record.levelname.lower(), record.getMessage())


@contextmanager
def reporting_warnings() -> Iterator[None]:
    """Show what the package logs."""
    logger, handler = logging.getLogger("sota_fast"), _ReportingHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
