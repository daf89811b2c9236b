import math

import pytest
import torch

import sota_fast as sf
from bench.workloads import Problem
from sota_fast.options import PRESET_NAMES
from tests.support import make_problem, solve_exactly

pytestmark = pytest.mark.filterwarnings("error::sota_fast.ConvergenceWarning")
each_preset = pytest.mark.parametrize("preset", PRESET_NAMES)


def some_known(problem, every=10):
    return problem.labels.where(torch.arange(len(problem.labels)) % every == 0, -1)


@each_preset
def test_nine_cats_and_a_dog(target, preset):
    problem = make_problem(18, 2, seed=1)
    problem = problem.rows(torch.cat([(problem.labels == 0).nonzero()[:, 0], (problem.labels == 1).nonzero()[0]]))
    assert target.solve(problem, preset, class_prior=(0.9, 0.1)).labels.bincount().tolist() == [9, 1]


@each_preset
@pytest.mark.parametrize("prior", ["uniform", [40, 20, 10, 10, 10, 10, 0]], ids=["uniform", "counts"])
def test_the_columns_meet_the_prior_with_known_labels_counted_in(target, preset, prior):
    problem = make_problem(210)
    known = torch.full((210,), -1)
    known[:21], known[21:25] = 2, 0  # wrong for the most part, and all that the second prior allows in class 2
    solution = target.solve(problem, preset, prior, known)
    wanted = torch.full((7,), 1 / 7) if prior == "uniform" else torch.tensor(prior) / 100
    assert (solution.probabilities.mean(0) - wanted).abs().sum() <= 1e-3
    assert (solution.proportions - wanted).abs().sum() <= 1e-3
    assert torch.equal(solution.labels[:25], known[:25])
    assert solution.confidence.isfinite().all()


def test_true_proportions_are_met_on_real_data(real_set):
    for draws in real_set.scenarios.values():
        problem = real_set.problem.rows(draws[0])
        truth = torch.bincount(problem.labels, minlength=problem.logits[0].shape[1]) / len(problem.labels)
        solution = sf.solve(problem.features, problem.logits, class_prior=truth, known_labels=some_known(problem))
        assert (solution.probabilities.mean(0) - truth).abs().sum() <= 1e-3


@each_preset
def test_known_labels_are_kept_and_every_back_end_agrees(target, preset):
    problem = make_problem(200)
    known = some_known(problem)
    known[1] = problem.logits[0][1].argmin()
    solution = target.check(problem, preset, known_labels=known.numpy())
    assert torch.equal(solution.labels[known >= 0], known[known >= 0])
    assert (solution.confidence[known >= 0] == 1).all()


@each_preset
def test_known_labels_across_blocks(preset, monkeypatch):
    problem = make_problem(103, 7, (20,), (23,))
    whole = solve_exactly(problem, preset, "uniform", some_known(problem, 7))
    monkeypatch.setattr("sota_fast.solver.memory.BLOCK_ELEMENTS", 50 * 50)
    split = solve_exactly(problem, preset, "uniform", some_known(problem, 7))
    torch.testing.assert_close((split.probabilities, split.confidence), (whole.probabilities, whole.confidence))


@pytest.mark.parametrize("prior", [None, "uniform"])
def test_every_label_known(target, prior):
    problem = make_problem(70)
    assert torch.equal(target.solve(problem, class_prior=prior, known_labels=problem.labels).labels, problem.labels)


def test_a_few_corrections_undo_swapped_class_names():
    problem = make_problem(1000, 5, (256,), (256,))
    swapped = Problem(problem.features, [problem.logits[0][:, [1, 0, 2, 3, 4]]], problem.labels)
    plain, helped = (
        sf.solve(swapped.features, swapped.logits, known_labels=k).labels for k in (None, some_known(problem, 20))
    )
    assert problem.accuracy(helped) > problem.accuracy(plain) + 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_prior": "even"}, "'uniform' or 3 proportions"),
        ({"class_prior": [0.5, 0.5]}, "one proportion for each of 3 classes"),
        ({"class_prior": [1.5, -0.5, 0]}, "0 or more"),
        ({"class_prior": [math.nan, 1, 1]}, "finite proportions"),
        ({"class_prior": [0, 0, 0]}, "not only zeros"),
        ({"known_labels": [0, 1]}, r"pass \[6\]"),
        ({"known_labels": [0, 3, 0, 0, 0, 0]}, "holds 3 in row 1"),
        ({"known_labels": [0, 0, -2, 0, 0, 0]}, "holds -2 in row 2"),
        ({"known_labels": [0.5, 0, 0, 0, 0, 0]}, "holds 0.5 in row 0"),
        ({"known_labels": [True] * 6}, "true or false"),
        (
            {"known_labels": [1, 1, 1, -1, -1, -1], "class_prior": "uniform"},
            "3 images in class 1, but class_prior allows 2",
        ),
        ({"known_labels": [2, -1, -1, -1, -1, -1], "class_prior": [1, 1, 0]}, "in class 2, but class_prior allows 0"),
    ],
)
def test_bad_knowledge_is_named(options, message):
    problem = make_problem(6, 3)
    with pytest.raises(sf.InputError, match=message):
        sf.solve(problem.features, problem.logits, **options)
