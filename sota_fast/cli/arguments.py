"""Options that several commands share."""

import argparse
import re
from pathlib import Path

from sota_fast.encoders.catalog import DEFAULT_VFM, DEFAULT_VLM, DOMAINS
from sota_fast.encoders.names import DEFAULT_TEMPLATE
from sota_fast.options import BACKEND_NAMES, DEFAULT_PRESET, PRESET_NAMES

Parser = argparse.ArgumentParser


def add_quiet(parser: Parser) -> None:
    parser.add_argument("--quiet", action="store_true", help="print only warnings and errors")


def add_device(parser: Parser) -> None:
    parser.add_argument("--device", help="such as cpu, cuda or cuda:1 (default: cuda if there is one)")


def add_running(parser: Parser) -> None:
    add_device(parser)
    parser.add_argument(
        "--batch-size", type=int, default=32, metavar="N", help="encoded at once (default: %(default)s)"
    )
    add_quiet(parser)


def add_models(parser: Parser) -> None:
    add = parser.add_argument_group(
        "models",
        f"`sota-fast models` lists them. Without --vlm, a store's own models run, or else {DEFAULT_VLM}, with "
        f"{DEFAULT_VFM} or the --vfm that you name.",
    ).add_argument
    add("--domain", choices=DOMAINS, help="picks the models and the prompts for a kind of image")
    add("--vlm", action="append", default=[], metavar="NAME", help="a vision-language model; can be repeated")
    add("--vfm", action="append", default=[], metavar="NAME", help="a vision-only model; can be repeated")


def add_classes(parser: Parser) -> None:
    add = parser.add_argument
    add("--classes", metavar="A,B,C|FILE", help="names, a file with one a line, or a CSV (default: the subfolders)")
    add(
        "--template",
        action="append",
        default=[],
        metavar="TEXT",
        help=f"prompt; can be repeated (default: {DEFAULT_TEMPLATE!r})",
    )


def add_cache(parser: Parser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--store", type=Path, metavar="DIR", help="where the images' features are kept (default: in ~/.cache/sota-fast)"
    )
    add("--no-store", action="store_true", help="do not keep them")


def add_matrices(parser: Parser) -> None:
    add = parser.add_argument_group("with matrices of your own", "Both can be repeated.").add_argument
    add(
        "--text",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="[classes, width], for the first FEATURES",
    )
    add(
        "--logits", type=Path, action="append", default=[], metavar="FILE", help="[images, classes], before the softmax"
    )


def add_table(parser: Parser) -> None:
    add = parser.add_argument
    add("--output", type=Path, default="labels.csv", metavar="FILE", help="the CSV to write (default: %(default)s)")
    add("--top", type=int, default=1, metavar="K", help="also name the runners-up, to K classes in all")
    add_backend(parser)


def add_backend(parser: Parser) -> None:
    parser.add_argument(
        "--backend", choices=BACKEND_NAMES, default="auto", help="the solver's kernels (default: %(default)s)"
    )


def add_split_images(parser: Parser) -> None:
    parser.add_argument(
        "--images", type=Path, metavar="FOLDER", help="where a split file's paths start (default: beside it)"
    )


def add_solver(parser: Parser) -> None:
    add = parser.add_argument_group("solver").add_argument
    add("--preset", choices=PRESET_NAMES, default=DEFAULT_PRESET, help="the method's variant (default: %(default)s)")
    add("--labels", type=Path, metavar="FILE", help="an earlier output with your corrections, which then stand")
    add("--report", type=Path, metavar="FILE", help="also write an HTML page that shows the result")
    add("--memory-limit", type=byte_count, metavar="SIZE", help="such as 4GB (default: 60%% of what is free)")
    add("--save-model", type=Path, metavar="FILE", help="keep the fitted model, for predict")
    add("--no-checkpoint", action="store_true", help="do not save the state beside the output after each iteration")


def byte_count(text: str) -> int:
    if not (parts := re.fullmatch(r"(\d+\.?\d*(?:e\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB, 4GB or 4GiB")
    return int(float(parts[1]) * (1024 if parts[3] else 1000) ** " kmgt".index(parts[2] or " "))
