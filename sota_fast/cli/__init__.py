"""The `sota-fast` command. Nothing here loads torch before the arguments have been checked."""

import argparse
import os
from collections.abc import Sequence

from sota_fast import __version__
from sota_fast.cli import classify, compare, embed, evaluate, models, predict, solve, tune
from sota_fast.cli.messages import report, reporting_warnings
from sota_fast.errors import InputError

COMMANDS = {
    "classify": classify,
    "embed": embed,
    "solve": solve,
    "predict": predict,
    "evaluate": evaluate,
    "models": models,
    "tune": tune,
    "compare": compare,
}
EXIT_FAILURE = 1
EXIT_BAD_INPUT = 2  # as argparse's own errors
EXIT_INTERRUPTED = 130  # as shells report Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit code."""
    parser = argparse.ArgumentParser(
        prog="sota-fast", description="Label images with SOTA, and tune CLIP's prompts with Prompt-OT."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.SUMMARY, description=module.DESCRIPTION)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        with reporting_warnings():
            arguments.run(arguments)
    except InputError as error:
        report("error", error)
        return EXIT_BAD_INPUT
    except Exception as error:
        if os.environ.get("SOTA_FAST_DEBUG"):
            raise
        if isinstance(error, OSError | RuntimeError | MemoryError):  # torch reports exhausted memory as a RuntimeError
            report("error", str(error) or "out of memory")
        else:
            report("error", f"{type(error).__name__}: {error}. Set SOTA_FAST_DEBUG=1 to see where.")
        return EXIT_FAILURE
    except KeyboardInterrupt:
        report("error", "interrupted")
        return EXIT_INTERRUPTED
    return 0
