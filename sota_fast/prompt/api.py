"""`sota_fast.tune` and `sota_fast.evaluate_prompts`."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from sota_fast.encoders.catalog import DEFAULT_VLM
from sota_fast.encoders.datasets import read_data_set
from sota_fast.encoders.devices import choose_device
from sota_fast.encoders.precision import MixedPrecision
from sota_fast.files import write_json
from sota_fast.prompt.evaluation import Evaluator, PromptedEncoder
from sota_fast.prompt.experiment import CHECKPOINT_FILE, METRICS_FILE, PROMPTS_FILE, Experiment, plan_experiment
from sota_fast.prompt.model import PromptedCLIP
from sota_fast.prompt.recipe import PRECISIONS, Recipe, check_choice
from sota_fast.prompt.results import summarise_runs, with_harmonic_mean
from sota_fast.prompt.training import Trainer

PathLike = str | os.PathLike[str]


def tune(
    data: PathLike,
    vlm: str = DEFAULT_VLM,
    *,
    output: PathLike,
    seed: int | Iterable[int] = 1,
    images: PathLike | None = None,
    test: PathLike | Sequence[PathLike] = (),
    device: torch.device | str | None = None,
    precision: str = "mixed",
    progress: bool = True,
    **recipe: Any,
) -> dict[str, Any]:
    """Tune CLIP's prompts with Prompt-OT, test them, and return the content of `output`/metrics.json.

    Args:
        data: a folder of class folders, or a CoOp split file.
        output: a folder for the prompts, the metrics and a checkpoint. The same call again resumes there.
        seed: one or several. It decides the shots, the prompts' start, and the order and crops of the images.
        images: the folder that a split file's paths start from, if it is not beside the file.
        test: further folders or split files, with any classes, to test the prompts on.
        precision: "mixed" or "float32". The prompts are float32 either way.
        recipe: setting, shots, epochs, loss, depth, loss_weight, learning_rate, batch_size and template.
    """
    seeds = list(seed) if isinstance(seed, Iterable) else [seed]
    tests = [Path(path) for path in ([test] if isinstance(test, str | os.PathLike) else test)]
    folder = None if images is None else Path(images)
    experiment = plan_experiment(Path(data), vlm, Path(output), Recipe.of(**recipe), seeds, folder, tests)
    return run_experiment(experiment, device, precision, progress)


def run_experiment(
    experiment: Experiment, device: torch.device | str | None, precision: str, progress: bool
) -> dict[str, Any]:
    recipe, arithmetic = experiment.recipe, _arithmetic(device, precision)
    plain = PromptedCLIP.from_pretrained(
        experiment.settings["model"], arithmetic.device, progress, depth=0, template=recipe.template
    )
    experiment.claim_output()
    zero_shot, results = Evaluator(PromptedEncoder(plain), arithmetic, progress), []
    for run in experiment.runs:
        start = torch.Generator().manual_seed(run.seed)
        model = PromptedCLIP(
            plain.clip, plain.tokenizer, recipe.depth, recipe.template, name=plain.name, generator=start
        )
        model.transform = plain.transform
        trainer = Trainer(model, run.shots.classes, recipe, arithmetic)
        trainer.train(run.shots, run.seed, run.folder / CHECKPOINT_FILE, progress)
        model.save(run.folder / PROMPTS_FILE)

        evaluators = {"zero_shot": zero_shot, "tuned": Evaluator(PromptedEncoder(model), arithmetic, progress)}
        scores: dict[str, Any] = {
            who: with_harmonic_mean({name: evaluator.accuracy(images) for name, images in run.tests.items()})
            for who, evaluator in evaluators.items()
        }
        scores["transfer"] = {
            name: {who: evaluator.accuracy(images) for who, evaluator in evaluators.items()}
            for name, images in experiment.transfers.items()
        }
        results.append((run.seed, scores, trainer.losses))
    metrics = summarise_runs(results) | {"settings": experiment.settings}
    write_json(experiment.output / METRICS_FILE, metrics)
    return metrics


def evaluate_prompts(
    prompts: PathLike,
    data: PathLike,
    *,
    images: PathLike | None = None,
    device: torch.device | str | None = None,
    precision: str = "mixed",
    progress: bool = True,
) -> dict[str, float]:
    """The `zero_shot` and `tuned` accuracy in percent on a folder of class folders, or a split file's test images."""
    test = read_data_set(Path(data), None if images is None else Path(images)).test
    arithmetic = _arithmetic(device, precision)
    model = PromptedCLIP.from_pretrained(prompts, arithmetic.device, progress)
    return {
        who: Evaluator(PromptedEncoder(model, frozen), arithmetic, progress).accuracy(test)
        for who, frozen in (("zero_shot", True), ("tuned", False))
    }


def _arithmetic(device: torch.device | str | None, precision: str) -> MixedPrecision:
    check_choice(precision, "precision", PRECISIONS)
    return MixedPrecision(choose_device(device), torch.float32 if precision == "float32" else None)
