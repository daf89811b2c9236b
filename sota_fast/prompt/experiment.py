"""What is to be tuned and tested, worked out and checked before any model loads."""

import hashlib
import json
import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any

from sota_fast.encoders.catalog import find_model
from sota_fast.encoders.datasets import DataSet, LabelledImages, read_data_set
from sota_fast.encoders.images import read_image
from sota_fast.errors import InputError
from sota_fast.files import write_json
from sota_fast.prompt.recipe import Recipe

logger = logging.getLogger(__name__)

SETTINGS_FILE, METRICS_FILE = "settings.json", "metrics.json"
PROMPTS_FILE, CHECKPOINT_FILE = "prompts.safetensors", "checkpoint.safetensors"
VERSION = 1  # of the two JSON files


@dataclass(frozen=True)
class Run:
    seed: int
    folder: Path
    shots: LabelledImages
    tests: dict[str, LabelledImages]  # "base" and "novel", or "accuracy"


@dataclass(frozen=True)
class Experiment:
    output: Path
    recipe: Recipe
    settings: dict[str, Any]  # all that the prompts depend on
    runs: list[Run]
    transfers: dict[str, LabelledImages]  # further test sets, by the names given

    def check_output(self) -> None:
        """The output folder may hold this same experiment, which then resumes, but no other."""
        record = self.output / SETTINGS_FILE
        if self.output.exists() and not self.output.is_dir():
            raise InputError(f"the output {self.output} is a file. Name a folder.")
        if not record.exists():
            names = METRICS_FILE, PROMPTS_FILE, CHECKPOINT_FILE
            for path in (f / name for f in (self.output, *(run.folder for run in self.runs)) for name in names):
                if path.exists():
                    raise InputError(f"{path} would be overwritten. Choose another output folder.")
            return
        try:
            earlier = dict(json.loads(record.read_bytes()))
        except (ValueError, TypeError):
            raise InputError(f"{record} is not the record of a tuning run. Choose another output folder.") from None
        for name, value in self.settings.items():
            if earlier.get(name) != value:
                raise InputError(
                    f"{self.output} holds another run, whose {name} is {earlier.get(name)!r}, not {value!r}. "
                    "Choose another output folder, or delete that one."
                )

    def claim_output(self) -> None:
        for run in self.runs:
            run.folder.mkdir(parents=True, exist_ok=True)
        write_json(self.output / SETTINGS_FILE, self.settings)


def plan_experiment(
    data: Path, vlm: str, output: Path, recipe: Recipe, seeds: Sequence[int], images: Path | None, tests: Sequence[Path]
) -> Experiment:
    if not seeds or not all(isinstance(seed, Integral) and 0 <= int(seed) < 2**32 for seed in seeds):
        raise InputError(f"seeds must be whole numbers from 0 to 2^32 - 1, not {seeds!r}")
    seeds = sorted(set(map(int, seeds)))
    model, data_set = find_model(vlm).name, read_data_set(data, images)
    count = len(data_set.train.classes)
    groups = {"accuracy": range(count)}
    if recipe.setting == "base-to-novel":
        if count < 4:
            raise InputError(
                f"base-to-novel needs two classes in each half, and {data} has {count}. Use the setting all."
            )
        groups = {"base": range((count + 1) // 2), "novel": range((count + 1) // 2, count)}
    readable = cache(partial(_is_readable, data_set.train.folder))
    runs = []
    for seed in seeds:
        shots = _draw_shots(data_set.train.of_classes(next(iter(groups.values()))), recipe.shots, seed, readable)
        folder = output if len(seeds) == 1 else output / f"seed-{seed}"
        runs.append(Run(seed, folder, shots, _test_sets(data_set, shots, groups)))
    _warn_of_small_classes(runs[0], recipe.shots)

    settings = {"format": "sota-fast-tuning", "version": VERSION, "model": model, **asdict(recipe), "seeds": seeds}
    sizes = [[(run.shots.folder / path).stat().st_size for path in run.shots.paths] for run in runs]
    settings["data_digest"] = _digest([(part.classes, part.paths, part.labels) for part in data_set])
    settings["shots_digest"] = _digest([[run.shots.paths for run in runs], sizes])
    experiment = Experiment(output, recipe, settings, runs, {str(path): read_data_set(path).test for path in tests})
    experiment.check_output()
    return experiment


def _draw_shots(pool: LabelledImages, shots: int, seed: int, readable: Callable[[str], bool]) -> LabelledImages:
    members: list[list[int]] = [[] for _ in pool.classes]
    for row, label in enumerate(pool.labels):
        members[label].append(row)
    chance, chosen = random.Random(seed), []
    for name, rows in zip(pool.classes, members, strict=True):
        chance.shuffle(rows)
        if not (drawn := list(islice((row for row in rows if readable(pool.paths[row])), shots))):
            raise InputError(f"the class {name!r} has no readable training image in {pool.folder}.")
        chosen += drawn
    return pool.rows(chosen)


def _is_readable(folder: Path, path: str) -> bool:
    try:
        read_image(folder / path)
    except InputError as error:
        logger.warning("skipped %s: %s", path, error)
        return False
    return True


def _test_sets(data_set: DataSet, shots: LabelledImages, groups: dict[str, range]) -> dict[str, LabelledImages]:
    trained = set(shots.paths)
    rest = data_set.test.rows(row for row, path in enumerate(data_set.test.paths) if path not in trained)
    tests = {name: rest.of_classes(classes) for name, classes in groups.items()}
    for test in tests.values():
        if not test.paths:
            raise InputError(
                f"the shots leave no test image of {test.classes[0]!r} or the others. Ask for fewer shots."
            )
    return tests


def _warn_of_small_classes(run: Run, shots: int) -> None:
    tested = set(next(iter(run.tests.values())).labels)
    for label, name in enumerate(run.shots.classes):
        count = run.shots.labels.count(label)
        if count < shots or label not in tested:
            untested = "" if label in tested else ", and has none left to be tested on"
            logger.warning("the class %r trains on %d images for %d shots%s", name, count, shots, untested)


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
