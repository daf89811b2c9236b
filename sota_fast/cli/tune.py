"""`sota-fast tune`: its arguments and what it prints."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from sota_fast.cli.arguments import add_device, add_quiet, add_split_images
from sota_fast.cli.messages import summariser
from sota_fast.cli.steps import rank_count
from sota_fast.encoders.catalog import DEFAULT_VLM
from sota_fast.errors import InputError
from sota_fast.prompt.recipe import LOSSES, PRECISIONS, SETTINGS, Recipe

SUMMARY = "tune CLIP's prompts on a few labelled images"
DESCRIPTION = "Tune CLIP's prompts with Prompt-OT and test them. Run it again to resume. The defaults are the paper's."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="a folder of class folders, or a CoOp split file")
    add("--output", type=Path, required=True, metavar="DIR", help="for the prompts, metrics.json and a checkpoint")
    add("--vlm", default=DEFAULT_VLM, metavar="NAME", help="a CLIP with a vision transformer (default: %(default)s)")
    add("--seed", type=int, nargs="+", action="extend", metavar="S", help="several give a mean and spread (default: 1)")
    add("--test", type=Path, action="append", default=[], metavar="DATA", help="also test on this; can be repeated")
    add_split_images(parser)
    add("--precision", choices=PRECISIONS, default=PRECISIONS[0], help="of the encoders (default: %(default)s)")
    add_device(parser)
    add_quiet(parser)

    def by_setting(name: str) -> str:
        return ", ".join(f"{values[name]} for {setting}" for setting, values in SETTINGS.items())

    add = parser.add_argument_group("recipe").add_argument
    usual = " (default: %(default)s)"
    add(
        "--setting",
        choices=SETTINGS,
        default=Recipe.setting,
        help="train on the first half of the classes, or all" + usual,
    )
    add("--shots", type=int, default=Recipe.shots, metavar="N", help="training images a class" + usual)
    add("--epochs", type=int, metavar="E", help=f"(default: {by_setting('epochs')})")
    add("--depth", type=int, metavar="N", help=f"blocks with prompts (default: {by_setting('depth')})")
    add("--loss", choices=LOSSES, default=Recipe.loss, help="what keeps the features near CLIP's own" + usual)
    add("--loss-weight", type=float, default=Recipe.loss_weight, metavar="W", help="beside cross-entropy" + usual)
    add("--learning-rate", type=float, default=Recipe.learning_rate, metavar="RATE", help="of SGD" + usual)
    add("--batch-size", type=int, default=Recipe.batch_size, metavar="N", help="images a step" + usual)
    add("--template", default=Recipe.template, metavar="TEXT", help="the words before {} become the prompts" + usual)


def run(arguments: argparse.Namespace) -> None:
    from sota_fast.prompt.experiment import plan_experiment

    if rank_count() > 1:
        raise InputError("tune runs in one process. Start it without torchrun.")
    show = summariser(arguments.quiet)
    recipe = Recipe.of(**{field.name: getattr(arguments, field.name) for field in fields(Recipe)})
    experiment = plan_experiment(
        arguments.data, arguments.vlm, arguments.output, recipe, arguments.seed or [1], arguments.images, arguments.test
    )
    shots = experiment.runs[0].shots
    show(
        "Training",
        f"{len(shots.paths)} images of {len(shots.classes)} classes, {recipe.epochs} epochs, loss {recipe.loss}",
    )

    from sota_fast.prompt.api import run_experiment  # loads torch, so after the quick checks

    metrics = run_experiment(experiment, arguments.device, arguments.precision, progress=not arguments.quiet)
    spread = metrics["spread"] or {}
    for heading, who in ("Zero-shot", "zero_shot"), ("Tuned", "tuned"):
        show(heading, _figures(metrics[who], spread.get(who)))
    for name, scores in metrics["transfer"].items():
        show("Transfer", f"{name}: {_figures(scores, spread.get('transfer', {}).get(name))}")
    show("Output", arguments.output)


def _figures(means: dict[str, float], spreads: dict[str, Any] | None) -> str:
    return ", ".join(
        f"{name.replace('_', ' ')} {mean:.1f}%" + (f" +- {spreads[name]:.1f}" if spreads else "")
        for name, mean in means.items()
    )
