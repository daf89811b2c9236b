"""Accuracy on labelled feature sets: python -m bench.accuracy [FILE]... [--models NAME,NAME] [--device cuda]

A file holds `features.MODEL` [N, D], `text.MODEL` [K, D] for the vision-language models, `labels` [N], and optionally
row numbers `subset.SCENARIO.DRAW`. Prints Markdown tables.
"""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

import sota_fast as sf
from bench import shared
from bench.workloads import Problem

DRAWS = 20
KNOWN_A_CLASS = 4
CALIBRATION_BINS = 15

Method = Callable[[Problem], tuple[Tensor, Tensor]]  # labels and confidence


def zero_shot(problem: Problem) -> tuple[Tensor, Tensor]:
    confidence, labels = problem.zero_shot().max(1)
    return labels, confidence


def preset(name: str) -> Method:
    def run(problem: Problem) -> tuple[Tensor, Tensor]:
        solution = sf.solve(problem.features, problem.logits, name)
        return solution.labels, solution.confidence

    return run


def random_scenarios(labels: Tensor) -> dict[str, list[Tensor | slice]]:
    """Seeded draws: a few images, all images of one class, a fifth of the classes, and sizes thinned up to 30 times."""
    generator, classes = torch.Generator().manual_seed(0), int(labels.max()) + 1

    def ranks() -> Tensor:
        """Each image's class, under a random numbering."""
        return torch.randperm(classes, generator=generator)[labels]

    def chance() -> Tensor:
        return torch.rand(len(labels), generator=generator)

    draws: dict[str, Callable[[], Tensor]] = {f"{n} image(s)": lambda n=n: chance().topk(n).indices for n in (1, 5, 20)}
    draws["one class"] = lambda: (ranks() == 0).nonzero()[:, 0]
    draws["fresh few_present"] = lambda: (ranks() < max(1, round(classes / 5))).nonzero()[:, 0]
    draws["fresh longtail"] = lambda: (chance() < 30 ** (-ranks() / (classes - 1))).nonzero()[:, 0]
    return {name: [draw() for _ in range(DRAWS)] for name, draw in draws.items()}


def mean_accuracy(method: Method, problem: Problem, draws: Iterable[Tensor | slice]) -> float:
    return fmean(part.accuracy(method(part)[0]) for part in map(problem.rows, draws))


def confidence_quality(method: Method, problem: Problem) -> tuple[float, float]:
    """The AUROC of confidence for right against wrong labels, and the expected calibration error."""
    labels, confidence = (x.cpu() for x in method(problem))
    right = labels == problem.labels
    wrong = confidence[~right].sort().values
    below = torch.searchsorted(wrong, confidence[right]) + torch.searchsorted(wrong, confidence[right], right=True)
    bins = (confidence * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
    gaps = torch.bincount(bins, confidence - right.to(confidence.dtype))
    return float(below.double().mean()) / 2 / max(len(wrong), 1), float(gaps.abs().sum()) / len(right)


def gain_from_known_labels(problem: Problem, draws: int = 5) -> float:
    """In points of accuracy on the other images, as a mean over draws of KNOWN_A_CLASS images a class."""
    plain, gains = sf.solve(problem.features, problem.logits).labels.cpu(), []
    for seed in range(draws):
        order = torch.randperm(len(plain), generator=torch.Generator().manual_seed(seed))
        chosen = torch.cat([order[problem.labels[order] == c][:KNOWN_A_CLASS] for c in problem.labels.unique()])
        known = torch.full_like(plain, -1).index_copy_(0, chosen, problem.labels[chosen])
        helped, others = sf.solve(problem.features, problem.logits, known_labels=known).labels.cpu(), known < 0
        gains.append(problem.rows(others).accuracy(helped[others]) - problem.rows(others).accuracy(plain[others]))
    return fmean(gains)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=[shared.set_path(name) for name in shared.SET_NAMES])
    parser.add_argument("--models", type=lambda names: tuple(names.split(",")), help="use only these models")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if missing := [str(path) for path in arguments.files if not path.exists()]:
        parser.error(f"no such file: {', '.join(missing)}")
    sets = [shared.feature_set(path, arguments.models) for path in arguments.files]
    problems = [one.problem.to(arguments.device) for one in sets]
    scenarios = [one.scenarios | random_scenarios(one.problem.labels) for one in sets]
    methods = {"zero-shot": zero_shot, "released": preset("released"), "adaptive": preset("adaptive")}

    def row(title: str, cells: list[list[float]], digits: int = 1) -> None:
        cells = [*cells, [fmean(column) for column in zip(*cells, strict=True)]]
        print(f"| {title} |", *(" / ".join(f"{x:.{digits}f}" for x in cell) + " |" for cell in cells), flush=True)

    print("|", " / ".join(methods), "|", *(f"{path.stem} |" for path in arguments.files), "mean |")
    print("|", *["--- |"] * (len(sets) + 2))
    for name in (name for name in scenarios[0] if all(name in others for others in scenarios)):
        pairs = zip(problems, scenarios, strict=True)
        row(name, [[mean_accuracy(method, p, draws[name]) for method in methods.values()] for p, draws in pairs])
    qualities = [[confidence_quality(method, problem) for method in methods.values()] for problem in problems]
    for index, title in enumerate(("AUROC of confidence", "calibration error")):
        row(title, [[quality[index] for quality in of_set] for of_set in qualities], digits=3)
    row(f"gain from {KNOWN_A_CLASS} known labels a class", [[gain_from_known_labels(p)] for p in problems])


if __name__ == "__main__":
    main()
