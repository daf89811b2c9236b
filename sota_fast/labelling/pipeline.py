"""From a problem to labels: by solving it, or by a saved model."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from sota_fast.errors import InputError
from sota_fast.labelling.encoding import with_classes
from sota_fast.labelling.problem import Problem
from sota_fast.solver import checkpoints
from sota_fast.solver.api import ITERATIONS, solve
from sota_fast.solver.model import Model, Origin
from sota_fast.team import Team
from sota_fast.tensors import slices


@dataclass(frozen=True)
class Labelling:
    """Of all ranks' rows."""

    problem: Problem
    classes: list[str]
    ranked: Tensor  # [N, top]: the label, then the runners-up
    confidence: Tensor
    model: Model
    backend: str | None = None
    resumed_after: int = 0  # iterations
    zero_shot: Tensor | None = None  # [N], where there is a truth to hold it against

    def accuracy(self, labels: Tensor | None) -> float | None:
        truth = self.problem.truth
        return None if truth is None or labels is None else int((labels == truth).sum()) / len(truth)


def solve_problem(problem: Problem, team: Team, top: int, progress: bool, **options: Any) -> Labelling:
    """`options` are those of `solve`."""
    if not (problem.texts or problem.logits):
        raise InputError("the features come without classes to match. Give text features with --text, or --logits.")
    count = len(problem.texts[0].features) if problem.texts else problem.logits[0].shape[1]
    classes = problem.classes or list(map(str, range(count)))
    if len(classes) != count:
        raise InputError(f"there are {len(classes)} class names, but the text features or logits have {count} classes.")
    features, logits = problem.inputs(team.span(problem.count))
    finished = []
    with tqdm(total=ITERATIONS, desc="Solving", unit="iteration", leave=False, delay=1, disable=not progress) as bar:

        def advance(done: int) -> None:
            finished.append(done)
            bar.update(done - bar.n)

        solution = solve(features, logits, group=team.group, on_iteration=advance, **options)
    ranked = solution.labels[:, None] if top == 1 else solution.top(min(top, count)).classes
    zero_shot = None if problem.truth is None else _join(zero_shot_labels(logits), problem, team)
    model = replace(solution.model, origin=Origin(classes, problem.models, problem.keys, problem.texts))
    results = _join(ranked, problem, team), _join(solution.confidence, problem, team)
    return Labelling(problem, classes, *results, model, solution.backend, finished[0] - 1, zero_shot)


def predict_problem(problem: Problem, model: Model, team: Team, top: int, **options: Any) -> Labelling:
    """The saved model brings its class names and text features, and picks its models' features by name."""
    classes = list(map(str, range(len(model.proportions))))
    if origin := model.origin:
        if set(origin.models) <= set(problem.models):
            features = [problem.features[problem.models.index(name)] for name in origin.models]
            problem = replace(problem, models=origin.models, features=features)
        elif not (problem.models[0] == "0" or origin.models[0] == "0"):  # bare matrices go by their order
            raise InputError(
                f"the model needs features of {', '.join(origin.models)}, not of {', '.join(problem.models)}."
            )
        if len(problem.features) != len(origin.models):
            raise InputError(f"the model needs {len(origin.models)} models' features, not {len(problem.features)}.")
        classes = origin.classes
        problem = with_classes(problem, classes, origin.texts)
    ranked, confidence = torch.empty(0, min(top, len(classes)), dtype=torch.int64), torch.empty(0)
    if rows := team.span(problem.count):
        chances, ranked = model.predict_top(*problem.inputs(rows), ranked.shape[1], **options)
        confidence = chances[:, 0].float()
    return Labelling(problem, classes, _join(ranked, problem, team), _join(confidence, problem, team), model)


def zero_shot_labels(logits: list[Any]) -> Tensor:
    """[N]: the class with the largest mean of the VLMs' softmax, without an [N, K] matrix."""
    count, classes = logits[0].shape
    labels = torch.empty(count, dtype=torch.int64)
    for rows in slices(0, count, (1 << 22) // classes):
        labels[rows] = torch.stack([y[rows].float() for y in logits]).softmax(2).mean(0).argmax(1)
    return labels


def remove_checkpoints(folder: Path) -> None:
    for path in folder.glob(checkpoints.PATTERN):
        path.unlink(missing_ok=True)
    with suppress(OSError):  # it holds something else, or another rank was faster
        folder.rmdir()


def _join(part: Tensor, problem: Problem, team: Team) -> Tensor:
    return team.join(part, [len(team.span(problem.count, rank)) for rank in range(team.size)])
