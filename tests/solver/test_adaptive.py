from statistics import fmean

import pytest
import torch

import sota_fast as sf
from bench import accuracy, shared
from bench.workloads import Problem
from sota_fast.backends import load
from sota_fast.backends.block import Layout
from sota_fast.solver import neighbours
from sota_fast.solver.inputs import Inputs
from sota_fast.solver.rows import Rows
from sota_fast.solver.sums import Sums
from sota_fast.team import Team
from tests.support import make_problem

ADAPTIVE = accuracy.preset("adaptive")
REQUIRED = {"all": 89.5, "longtail": 87, "few_present": 86, "batch64": 79}


@pytest.fixture
def real_sets():
    paths = [shared.set_path(name) for name in shared.SET_NAMES]
    if not all(path.exists() for path in paths):
        pytest.skip(f"{paths[0].parent} is absent")
    return [shared.feature_set(path) for path in paths]


@pytest.mark.parametrize("scenario", REQUIRED)
def test_mean_accuracy_on_real_data(real_sets, scenario):
    assert (
        fmean(accuracy.mean_accuracy(ADAPTIVE, s.problem, s.scenarios[scenario]) for s in real_sets)
        >= REQUIRED[scenario]
    )


def test_it_is_never_a_point_below_zero_shot_on_real_data(real_set):
    drawn = accuracy.random_scenarios(real_set.problem.labels)
    for name, draws in (real_set.scenarios | {k: v for k, v in drawn.items() if "fresh" not in k}).items():
        ours, plain = (
            accuracy.mean_accuracy(method, real_set.problem, draws) for method in (ADAPTIVE, accuracy.zero_shot)
        )
        assert ours >= plain - 1, name


def test_confidence_on_real_data(real_sets):
    ours, plain = (
        [accuracy.confidence_quality(m, s.problem) for s in real_sets] for m in (ADAPTIVE, accuracy.zero_shot)
    )
    assert all(auroc >= plain_auroc for (auroc, _), (plain_auroc, _) in zip(ours, plain, strict=True))
    assert fmean(error for _, error in ours) <= 0.08


def test_known_labels_help_the_other_images(real_sets):
    for name in "eurosat", "flowers102":
        assert accuracy.gain_from_known_labels(real_sets[shared.SET_NAMES.index(name)].problem) >= 4


@pytest.mark.parametrize("vfm_widths", [(), (384,)], ids=["one model", "two models"])
def test_it_holds_its_own_on_even_data_and_gains_where_classes_are_absent(vfm_widths):
    problem = make_problem(4000, 50, (512,), vfm_widths)
    problem.logits[0] += torch.linspace(-2, 2, 50)
    few = problem.rows(problem.labels % 5 == 0)
    even, uneven = (
        [part.accuracy(method(part)[0]) for method in (ADAPTIVE, accuracy.preset("released"), accuracy.zero_shot)]
        for part in (problem, few)
    )
    assert even[0] >= max(even[1:]) - 1
    assert uneven[0] >= max(uneven[1:]) + 3


def test_the_model_carries_the_proportions_to_new_images(tmp_path):
    problem = make_problem(4000, 20, (256,), (256,))
    problem = problem.rows(problem.labels < 4)
    old, new = problem.rows(slice(500)), problem.rows(slice(500, None))
    solution = sf.solve(old.features, old.logits)
    solution.model.save(tmp_path / "model")
    model = sf.load(tmp_path / "model")
    assert torch.equal(model.proportions, solution.proportions)
    assert solution.proportions[:4].sum() > old.zero_shot()[:, :4].sum(1).mean() + 0.05
    assert new.accuracy(model.predict(new.features, new.logits)) > new.accuracy(new.zero_shot().argmax(1)) + 3


@pytest.mark.parametrize("images", [1, 5, 8])
def test_a_handful_of_images_gets_zero_shots_labels_and_confidence(target, images):
    problem = make_problem(images, 12, (70, 50))
    solution, (confidence, labels) = target.solve(problem), problem.zero_shot().max(1)
    assert torch.equal(solution.labels, labels)
    torch.testing.assert_close(solution.confidence, confidence)


def graph_of(problem, target):
    inputs = Inputs.of(problem.features, problem.logits)
    layout = Layout(inputs.widths, inputs.classes, target.device, torch.float32, precise=False, keep_visual=False)
    rows = Rows(layout, load(target.backend).block_type, Team(), [inputs.rows])
    return neighbours.find_graph(inputs, Sums(inputs, rows, None, inputs.rows).sample(512), rows)


@pytest.mark.parametrize("copies", [1, 590])  # copies cannot be told apart, which leaves regions tiny or empty
def test_regions_keep_the_neighbours_in_their_classes(target, copies, monkeypatch):
    problem = make_problem(600, 3, (130,), ())
    problem = problem.rows((torch.arange(600) - copies + 1).clamp(min=0))
    whole = problem.labels[graph_of(problem, target).neighbours.cpu()]
    monkeypatch.setattr(neighbours, "REGION_ROWS", 200)
    split = problem.labels[graph_of(problem, target).neighbours.cpu()]
    agreements = [(labels == problem.labels[:, None]).double().mean() for labels in (whole, split)]
    assert agreements[1] > agreements[0] - 0.03 > 0.6


def test_the_search_is_exact_on_few_images(target):
    problem = make_problem(90, 5, (130,), ())
    points = torch.nn.functional.normalize(problem.features[0] - problem.features[0].mean(0))
    assert torch.equal(graph_of(problem, target).neighbours.cpu().long(), (points @ points.T).topk(9).indices[:, 1:])


def test_groups_keep_neighbours_of_the_same_class(target, monkeypatch):
    problem = make_problem(1003, 5)
    whole = graph_of(problem, target)
    monkeypatch.setattr(neighbours, "GROUP_ROWS", 300)  # four groups, with one filler point
    grouped = graph_of(problem, target)
    purity = [(problem.labels[g.neighbours.cpu()] == problem.labels[:, None]).float().mean() for g in (whole, grouped)]
    assert purity[1] > purity[0] - 0.05
    assert not (grouped.neighbours.cpu() == torch.arange(1003)[:, None]).any()


def test_many_copies_of_a_few_images(target):
    problem = make_problem(3, 7).rows(torch.arange(300) % 3)
    solution = target.solve(Problem(problem.features, [3 * problem.logits[0]], problem.labels))
    assert torch.equal(solution.labels, problem.zero_shot().argmax(1))
    assert solution.confidence.isfinite().all()
