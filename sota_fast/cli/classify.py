"""`sota-fast classify`: its arguments and what it prints."""

import argparse
import textwrap
from contextlib import nullcontext
from pathlib import Path

from sota_fast.cli.arguments import add_device, add_quiet
from sota_fast.cli.messages import summariser
from sota_fast.encoders.catalog import DEFAULT_VFM, DEFAULT_VLM, VFMS, VLMS
from sota_fast.encoders.names import DEFAULT_TEMPLATE
from sota_fast.options import BACKEND_NAMES, DEFAULT_PRESET, PRESET_NAMES

SUMMARY = "label a folder of images"
DESCRIPTION = "Give each image in a folder one of your class names, and write the labels to a CSV file."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", nargs="?", type=Path, metavar="FOLDER", help="images at any depth (default: a few sample drawings)")
    add("--classes", metavar="A,B,C|FILE", help="names, or a file with one name a line (default: the subfolders)")
    add("--output", type=Path, default="labels.csv", metavar="FILE", help="the CSV to write (default: %(default)s)")
    add_device(parser)
    add_quiet(parser)

    add = parser.add_argument_group(
        "models",
        f"The first three options can be repeated. Without --vlm, {DEFAULT_VLM} runs, with {DEFAULT_VFM} or the "
        "--vfm that you name.",
    ).add_argument
    add("--vlm", action="append", default=[], metavar="NAME", help=f"{', '.join(VLMS)}, or a file of tuned prompts")
    add("--vfm", action="append", default=[], metavar="NAME", help=f"vision-only model: {', '.join(VFMS)}")
    add("--template", action="append", default=[], metavar="TEXT", help=f"prompt (default: {DEFAULT_TEMPLATE!r})")
    add("--batch-size", type=int, default=32, metavar="N", help="images encoded at once (default: %(default)s)")

    add = parser.add_argument_group("solver").add_argument
    add("--preset", choices=PRESET_NAMES, default=DEFAULT_PRESET, help="the method's variant (default: %(default)s)")
    add("--backend", choices=BACKEND_NAMES, default="auto", help="the kernels that run it (default: %(default)s)")


def run(arguments: argparse.Namespace) -> None:
    from sota_fast.labelling.job import plan_job
    from sota_fast.labelling.sample import sample_folder
    from sota_fast.labelling.table import check_output, write_labels

    show = summariser(arguments.quiet)
    with sample_folder() if arguments.folder is None else nullcontext(arguments.folder) as folder:
        job = plan_job(folder, arguments.classes, arguments.template, arguments.vlm, arguments.vfm)
        check_output(arguments.output, inputs=job.input_files())
        show("Folder", arguments.folder or "none given, so a sample of drawings")
        show("Classes", f"{len(job.classes)} ({textwrap.shorten(', '.join(job.classes), 60, placeholder=' ...')})")
        show("Models", ", ".join(job.model_names()))

        from sota_fast.labelling.pipeline import label_images  # loads torch, so after the quick checks

        result = label_images(
            job,
            preset=arguments.preset,
            backend=arguments.backend,
            device=arguments.device,
            batch_size=arguments.batch_size,
            progress=not arguments.quiet,
        )
    write_labels(arguments.output, result.paths, result.labels, result.confidence)
    show("Images", f"{len(result.paths)} labelled, {len(job.paths) - len(result.paths)} skipped")
    show("Solver", f"preset {arguments.preset} on the {result.backend} back end")
    if result.accuracy is not None:
        show("Accuracy", f"{result.accuracy:.1%} (zero-shot {result.zero_shot_accuracy:.1%})")
    show("Output", arguments.output)
