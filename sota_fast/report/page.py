"""Filling in the page. It holds no script and fetches nothing, and the template escapes every value."""

import math
from pathlib import Path

import jinja2

from sota_fast import __version__
from sota_fast.files import atomic_write
from sota_fast.labelling.pipeline import Labelling
from sota_fast.report.charts import confusion, draw_map, weight_curves
from sota_fast.report.galleries import changed_rows, class_galleries, make_thumbnails

LONGEST_NAME = 64
GOLDEN_ANGLE = 137.508  # between the hues of neighbours in a list


def write_report(path: Path, result: Labelling, preset: str) -> None:
    problem, labels, zero_shot = result.problem, result.ranked[:, 0], result.zero_shot
    assert zero_shot is not None
    galleries = class_galleries(labels, result.confidence, len(result.classes))
    changed_count, changed = changed_rows(labels, zero_shot, result.confidence)
    side, thumbnails = make_thumbnails(result, {*changed, *(row for g in galleries for row in g.surest + g.least_sure)})
    curves = weight_curves(result)
    views = {"Zero-shot": zero_shot, "sota-fast": labels, "True classes": problem.truth}

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "short": _shorten,
        "colour": lambda k: f"hsl({k * GOLDEN_ANGLE % 360:.0f} 70% {(45, 62, 33)[k % 3]}%)",
        "class_name": lambda k: _shorten(result.classes[k]) if 0 <= k < len(result.classes) else "none",
        "row_name": lambda row: _shorten(problem.paths[row]) if problem.paths else f"row {row}",
        "grouped": "{:,}".format,
        "percent": "{:.1%}".format,
    }
    page = environment.get_template("page.html").render(
        version=__version__,
        preset=preset,
        problem=problem,
        class_count=len(result.classes),
        label_of=lambda row: int(labels[row]),
        zero_shot_of=lambda row: int(zero_shot[row]),
        confidence_of=lambda row: float(result.confidence[row]),
        mean_confidence=float(result.confidence.mean()),
        accuracy=result.accuracy(labels),
        zero_shot_accuracy=result.accuracy(zero_shot),
        zero_shot_counts=zero_shot.bincount(minlength=len(result.classes)).tolist(),
        galleries=galleries,
        changed=changed,
        changed_count=changed_count,
        side=side,
        thumbnails=thumbnails,
        curves=curves,
        highest_weight=math.ceil(10 * max(max(shares) for _, shares in curves)) / 10 or 1,
        points=draw_map(problem),
        views={title: classes.long().numpy() for title, classes in views.items() if classes is not None},
        confusion=None if problem.truth is None else confusion(problem.truth, labels, len(result.classes)),
    )
    with atomic_write(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="backslashreplace")  # a file name need not be valid Unicode


def _shorten(name: str) -> str:
    half = LONGEST_NAME // 2
    return name if len(name) <= LONGEST_NAME else f"{name[:half]}…{name[1 - half :]}"
