"""From a problem to labels: by solving it, or by a saved model."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from sota_fast.errors import InputError
from sota_fast.labelling.classes import ClassList
from sota_fast.labelling.encoding import with_classes
from sota_fast.labelling.problem import Problem, numbered
from sota_fast.solver import checkpoints
from sota_fast.solver.api import ITERATIONS, solve
from sota_fast.solver.model import Model, Origin
from sota_fast.solver.solution import Iteration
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
    zero_shot: Tensor | None = None  # [N], where something is to be held against it
    history: Sequence[Iteration] = ()

    def accuracy(self, labels: Tensor | None) -> float | None:
        truth = self.problem.truth
        return None if truth is None or labels is None else int((labels == truth).sum()) / len(truth)


def solve_problem(
    problem: Problem, team: Team, top: int, progress: bool, with_zero_shot: bool = False, **options: Any
) -> Labelling:
    """`options` are those of `solve`."""
    classes, rows = problem.class_names(), team.span(problem.count)
    features, logits = problem.inputs(rows)
    if problem.known:
        known = [problem.known.get(name, -1) for name in islice(problem.row_names(), rows.start, rows.stop)]
        options["known_labels"] = torch.tensor(known, dtype=torch.int64)
    finished = []
    with tqdm(total=ITERATIONS, desc="Solving", unit="iteration", leave=False, delay=1, disable=not progress) as bar:

        def advance(done: int) -> None:
            finished.append(done)
            bar.update(done - bar.n)

        solution = solve(
            features, logits, class_prior=problem.proportions, group=team.group, on_iteration=advance, **options
        )
    ranked = solution.labels[:, None] if top == 1 else solution.top(min(top, len(classes))).classes
    zero_shot = _join(zero_shot_labels(logits), problem, team) if with_zero_shot or problem.truth is not None else None
    model = replace(solution.model, origin=Origin(classes, problem.models, problem.keys, problem.texts))
    results = _join(ranked, problem, team), _join(solution.confidence, problem, team)
    return Labelling(problem, classes, *results, model, solution.backend, finished[0] - 1, zero_shot, solution.history)


def predict_problem(problem: Problem, model: Model, team: Team, top: int, **options: Any) -> Labelling:
    """The saved model brings its class names and text features, and picks its models' features by name."""
    classes = numbered(len(model.proportions))
    if origin := model.origin:
        by_order = any(models == numbered(len(models)) for models in (problem.models, origin.models))  # bare matrices
        if not by_order and set(origin.models) <= set(problem.models):
            features = [problem.features[problem.models.index(name)] for name in origin.models]
            problem = replace(problem, models=origin.models, features=features)
        elif not by_order:
            raise InputError(
                f"the model needs features of {', '.join(origin.models)}, not of {', '.join(problem.models)}."
            )
        if len(problem.features) != len(origin.models):
            raise InputError(f"the model needs {len(origin.models)} models' features, not {len(problem.features)}.")
        classes = origin.classes
        problem = with_classes(problem, ClassList(classes), origin.texts)
    ranked, confidence = torch.empty(0, min(top, len(classes)), dtype=torch.int64), torch.empty(0)
    if rows := team.span(problem.count):
        chances, ranked = model.predict_top(*problem.inputs(rows), ranked.shape[1], **options)
        confidence = chances[:, 0].float()
    return Labelling(problem, classes, _join(ranked, problem, team), _join(confidence, problem, team), model)


def zero_shot_labels(logits: Sequence[Any], pool: Callable[[Tensor, int], Tensor] = torch.mean) -> Tensor:
    """[N]: the class with the largest mean, or other `pool`, of the VLMs' softmax, without an [N, K] matrix."""
    count, classes = logits[0].shape
    labels = torch.empty(count, dtype=torch.int64)
    for rows in slices(0, count, (1 << 22) // classes):
        labels[rows] = pool(torch.stack([y[rows].float() for y in logits]).softmax(2), 0).argmax(1)
    return labels


def remove_checkpoints(folder: Path) -> None:
    for path in folder.glob(checkpoints.PATTERN):
        path.unlink(missing_ok=True)
    with suppress(OSError):  # it holds something else, or another rank was faster
        folder.rmdir()


def _join(part: Tensor, problem: Problem, team: Team) -> Tensor:
    return team.join(part, [len(team.span(problem.count, rank)) for rank in range(team.size)])
