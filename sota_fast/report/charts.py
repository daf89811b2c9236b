"""The numbers behind the report's map, its curves and its confusion matrix."""

from dataclasses import dataclass

import torch
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from torch import Tensor
from torch.nn.functional import normalize

from sota_fast.labelling.pipeline import Labelling
from sota_fast.labelling.problem import Problem
from sota_fast.matrices import take_rows

MAP_POINTS, MAP_WIDTH = 1500, 50
MOST_CONFUSED = 30


def draw_map(problem: Problem) -> list[tuple[int, float, float]]:
    """A row, x and y from 0 to 1 for a sample of the images: t-SNE on all models' features side by side."""
    rows = torch.randperm(problem.count, generator=torch.Generator().manual_seed(0))[:MAP_POINTS]
    points = torch.cat([normalize(take_rows(x, rows).float()) for x in problem.features], 1).numpy()
    if len(rows) < 4 or points.shape[1] < 2 or (points == points[0]).all():
        return []
    points = PCA(min(MAP_WIDTH, *points.shape), random_state=0).fit_transform(points)
    places = torch.from_numpy(
        TSNE(perplexity=min(30, len(rows) / 4), max_iter=500, random_state=0).fit_transform(points)
    )
    places = places - (places.amin(0) + places.amax(0)) / 2
    places = places / (2 * places.abs().max()).clamp(min=1e-30) + 0.5
    return [(row, x, y) for row, (x, y) in zip(rows.tolist(), places.tolist(), strict=True)]


def weight_curves(result: Labelling) -> list[tuple[str, list[float]]]:
    """Each mixture's and each set of logits' share of all weight, after each iteration."""
    problem = result.problem
    names = [f"{model}: images" for model in problem.models]
    names += [f"{problem.models[text.model]}: text" for text in problem.texts]
    names += [f"logits {number}" for number in range(len(problem.logits))]
    weights = torch.stack([torch.cat(tuple(step.weights)) for step in result.history])
    return list(zip(names, normalize(weights, p=1).T.tolist(), strict=True))


@dataclass(frozen=True)
class Confusion:
    classes: list[int]
    counts: list[list[int]]  # a row for each true class. If some are left out, a last column counts those


def confusion(truth: Tensor, labels: Tensor, classes: int) -> Confusion:
    """Of the classes that take part in the most errors. Rows without a true class do not count."""
    has_truth = (truth >= 0) & (truth < classes)
    truth, labels = truth[has_truth].long(), labels[has_truth]
    wrong = truth != labels
    errors = torch.cat([truth[wrong], labels[wrong]]).bincount(minlength=classes)
    shown = errors.argsort(descending=True, stable=True)[:MOST_CONFUSED].sort().values
    size = len(shown)
    place = torch.full((classes,), size).index_copy_(0, shown, torch.arange(size))
    counts = (place[truth] * (size + 1) + place[labels]).bincount(minlength=(size + 1) ** 2).view(size + 1, -1)
    return Confusion(shown.tolist(), counts[:size, : size + (size < classes)].tolist())
