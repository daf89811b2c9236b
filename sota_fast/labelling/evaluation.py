"""Accuracy, time and memory of every method on one labelled problem: the SOTA paper's Tables 1 and 2."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from sota_fast.errors import InputError
from sota_fast.labelling.pipeline import zero_shot_labels
from sota_fast.labelling.problem import Problem
from sota_fast.matrices import ShardedMatrix
from sota_fast.solver.api import solve
from sota_fast.solver.heap import PeakMemory
from sota_fast.solver.solution import Solution

FITTED_SHARE = 0.7  # of the images, in the inductive setting
QUICK_SECONDS = 10.0  # a solve under this is timed again: warm, and with nothing watching its memory


@dataclass(frozen=True)
class Score:
    method: str
    transductive: float  # percent right of all images
    inductive: float  # of the images that were held out
    seconds: float | None = None  # of the transductive solve
    peak_bytes: int | None = None


def score_methods(problem: Problem, presets: Sequence[str], **kernels: Any) -> Iterator[Score]:
    truth = _truth(problem)
    order = torch.randperm(problem.count, generator=torch.Generator().manual_seed(0))
    fitted, held = (rows.sort().values for rows in order.tensor_split([int(FITTED_SHARE * problem.count)]))
    features, logits = problem.inputs(range(problem.count))

    baselines = {
        f"zero-shot {problem.models[t.model]}": ([y], torch.mean) for t, y in zip(problem.texts, logits, strict=True)
    }
    if len(logits) > 1:
        baselines |= {"mean ensemble": (logits, torch.mean), "max ensemble": (logits, torch.amax)}  # type: ignore[dict-item]
    for name, (some, pool) in baselines.items():
        labels = zero_shot_labels(some, pool)
        yield Score(name, _percent(labels, truth), _percent(labels[held], truth[held]))

    seen, unseen = (_rows_of(problem, rows).inputs(range(len(rows))) for rows in (fitted, held))
    for preset in presets:
        run: Callable[..., Solution] = partial(solve, preset=preset, class_prior=problem.proportions, **kernels)
        with PeakMemory(torch.device(kernels["device"])) as peak:
            start = time.perf_counter()
            labels = run(features, logits).labels.cpu()
        if (seconds := time.perf_counter() - start) < QUICK_SECONDS:
            start = time.perf_counter()
            run(features, logits).labels.cpu()
            seconds = time.perf_counter() - start
        predicted = run(*seen).model.predict(*unseen, **kernels)
        yield Score(preset, _percent(labels, truth), _percent(predicted, truth[held]), seconds, peak.bytes)


def score_subsets(
    problem: Problem, presets: Sequence[str], **kernels: Any
) -> Iterator[tuple[list[str], dict[str, float]]]:
    """For every combination of models that has a VLM: its names, and each preset's transductive accuracy."""
    truth, count = _truth(problem), len(problem.models)
    features, logits = problem.inputs(range(problem.count))
    for subset in (some for size in range(1, count + 1) for some in combinations(range(count), size)):
        if own := [y for text, y in zip(problem.texts, logits, strict=True) if text.model in subset]:
            some = [features[m] for m in subset]
            run: Callable[..., Solution] = partial(solve, some, own, class_prior=problem.proportions, **kernels)
            yield (
                [problem.models[m] for m in subset],
                {preset: _percent(run(preset).labels, truth) for preset in presets},
            )


def _truth(problem: Problem) -> Tensor:
    if problem.truth is None:
        raise InputError("the true classes are missing. Give images in class folders, or features with labels.")
    if problem.count < 2:
        raise InputError("one image cannot be split into a fitted part and a held-out part. Give more.")
    return problem.truth


def _rows_of(problem: Problem, rows: Tensor) -> Problem:
    features = [x.pick(rows) if isinstance(x, ShardedMatrix) else x[rows] for x in problem.features]
    return replace(problem, features=features)


def _percent(labels: Tensor, truth: Tensor) -> float:
    return 100 * int((labels.cpu() == truth).sum()) / len(truth)
