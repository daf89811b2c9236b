"""The figures of tuning runs: their mean and spread over seeds, and the comparison of two methods."""

import json
import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sota_fast.errors import InputError
from sota_fast.prompt.experiment import METRICS_FILE, VERSION


def with_harmonic_mean(accuracies: dict[str, float]) -> dict[str, float]:
    if "novel" not in accuracies:
        return accuracies
    return accuracies | {"harmonic_mean": statistics.harmonic_mean([accuracies["base"], accuracies["novel"]])}


def summarise_runs(runs: Sequence[tuple[int, dict[str, Any], list[float]]]) -> dict[str, Any]:
    """From each run's seed, nested scores and losses. The spread is the sample standard deviation."""
    scores = [scores for _, scores, _ in runs]
    return _across(scores, statistics.fmean) | {
        "spread": _across(scores, statistics.stdev) if len(runs) > 1 else None,
        "runs": [{"seed": seed, **scores, "losses": losses} for seed, scores, losses in runs],
    }


def _across(trees: list[Any], reduce: Callable[[list[float]], float]) -> Any:
    if isinstance(trees[0], dict):
        return {key: _across([tree[key] for tree in trees], reduce) for key in trees[0]}
    return reduce(trees)


@dataclass(frozen=True)
class Comparison:
    metric: str  # "harmonic_mean", or "accuracy" for the setting `all`
    paired_by: str  # "data set" or "seed"
    first: list[float]
    second: list[float]
    p_value: float  # two-sided


def compare(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> Comparison:
    """The Wilcoxon signed-rank test between two methods. Each is a folder that holds outputs of `tune`, at any depth.

    With several data sets, the pairs are each one's mean over its seeds, as in the paper. With one, they are the seeds.
    """
    from scipy.stats import wilcoxon

    methods = _read_scores(Path(first)), _read_scores(Path(second))
    for (ours, theirs), other in (methods, second), (methods[::-1], first):
        for key, (_, path) in ours.items():
            if key not in theirs:
                raise InputError(f"{other} has no run with the images, the setting and the seed {key[2]} of {path}.")
    keys = sorted(methods[0])
    if len({metric for metric, _, _ in keys}) > 1:
        raise InputError(f"{first} mixes the two settings. Compare one at a time.")
    data_sets = dict.fromkeys(data for _, data, _ in keys)
    groups = (
        [[key for key in keys if key[1] == data] for data in data_sets] if len(data_sets) > 1 else [[k] for k in keys]
    )
    a, b = ([statistics.fmean(method[key][0] for key in group) for group in groups] for method in methods)
    p_value = 1.0 if a == b else float(wilcoxon(a, b).pvalue)
    return Comparison(keys[0][0], "data set" if len(data_sets) > 1 else "seed", a, b, p_value)


def _read_scores(source: Path) -> dict[tuple[str, str, int], tuple[float, Path]]:
    """The tuned score and its file, by metric, data set and seed."""
    scores: dict[tuple[str, str, int], tuple[float, Path]] = {}
    for path in [source] if source.is_file() else sorted(source.rglob(METRICS_FILE)):
        try:
            content = json.loads(path.read_bytes())
            version, data = content["settings"]["version"], str(content["settings"]["data_digest"])
            metric = "harmonic_mean" if "harmonic_mean" in content["tuned"] else "accuracy"
            runs = [((metric, data, int(run["seed"])), float(run["tuned"][metric])) for run in content["runs"]]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged, or was not written by tune ({error!r}).") from None
        if version != VERSION:
            raise InputError(f"{path} has format version {version}; upgrade sota-fast to read it")
        for key, score in runs:
            if key in scores:
                raise InputError(f"{scores[key][1]} and {path} both hold seed {key[2]} on the same images. Keep one.")
            scores[key] = score, path
    if not scores:
        raise InputError(f"{source} holds no {METRICS_FILE}. Give the output folder of tune, or a folder of them.")
    return scores
