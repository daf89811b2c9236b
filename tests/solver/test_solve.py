import pickle
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import normalize

import sota_fast as sf
from bench.contract import check_contract
from bench.workloads import Problem, Shape, Workload
from sota_fast.options import PRESET_NAMES
from sota_fast.solver.presets import PRESETS
from tests.support import make_problem, solve_exactly

each_preset = pytest.mark.parametrize("preset", PRESET_NAMES)


@each_preset
def test_the_whole_solver_keeps_the_contract(kernels, preset):
    kernels.check(make_problem(301, 21, (70, 130), (37,)), preset, iterations=10)


@each_preset
def test_absent_classes_whose_columns_underflow(target, preset):
    problem = make_problem(600, 30)
    problem = problem.rows(problem.labels < 4)
    problem.logits[0][:, 20:] -= 30
    target.check(problem, preset)


@each_preset
def test_logits_so_sharp_that_probabilities_round_to_one(target, preset):
    problem = make_problem(600, 6)
    problem.logits[0] *= 3
    assert (problem.zero_shot() == 1).sum(0).median() > 8
    target.check(problem, preset)


def test_it_corrects_prompts_that_favour_some_classes():
    problem = make_problem(2000, 40, (256,), (384,))
    problem.logits[0] += torch.linspace(-4, 4, 40)
    solution = sf.solve(problem.features, problem.logits)
    assert problem.accuracy(solution.labels) > problem.accuracy(problem.zero_shot().argmax(1)) + 2


@each_preset
def test_blocks_of_rows_give_the_same_answer(target, preset, monkeypatch):
    problem = make_problem(103, 7, (20,), (23,))
    exact = solve_exactly(problem, preset, iterations=target.iterations())
    monkeypatch.setattr("sota_fast.solver.memory.BLOCK_ELEMENTS", 50 * 50)  # 50 + 50 + 3 rows
    solution = target.solve(problem, preset)
    check_contract(solution.labels, solution.probabilities, exact.probabilities)
    assert [step.changed for step in solution.history] == [step.changed for step in exact.history]
    assert torch.equal(solution.top(1).classes[:, 0], exact.labels)


def test_a_second_call_repeats_the_first_and_inputs_are_untouched(target):
    problem, copy = make_problem(), make_problem()
    assert torch.equal(target.solve(problem).probabilities, target.solve(problem).probabilities)
    assert all(map(torch.equal, problem.features + problem.logits, copy.features + copy.logits))


@each_preset
@pytest.mark.parametrize("rows", [[3], [5] * 20], ids=["one image", "twenty copies"])
def test_a_lone_image_gets_its_zero_shot_label(target, preset, rows):
    problem = make_problem().rows(torch.tensor(rows))
    solution = target.solve(problem, preset)
    assert torch.equal(solution.labels, problem.zero_shot().argmax(1))
    torch.testing.assert_close(solution.probabilities.sum(1).float(), torch.ones(len(rows)))


@each_preset
@pytest.mark.parametrize(("images", "classes"), [(5, 12), (30, 1), (1, 1)])
def test_fewer_images_than_classes_or_one_class(target, preset, images, classes):
    target.check(make_problem(images, classes), preset)


@each_preset
def test_constant_feature_columns(target, preset):
    problem = make_problem()
    problem.features[0][:, :2] = torch.tensor([0, 0.5])
    problem.features[0][:, 2:] = normalize(problem.features[0][:, 2:]) * 0.75**0.5
    target.check(problem, preset)


def test_the_length_of_features_does_not_matter(target):
    problem = make_problem()
    lengths = torch.logspace(-30, 30, len(problem.labels))[:, None]
    scaled = Problem([x * lengths for x in problem.features], problem.logits, problem.labels)
    solution = target.solve(scaled)
    exact = solve_exactly(problem, iterations=target.iterations())
    check_contract(solution.labels, solution.probabilities, exact.probabilities)


def test_zero_shot_stands_in_for_logits(target):
    workload = Workload(Shape(150, 7, (70,), (133,)))
    problem = workload.problem()
    lazy = replace(problem, logits=[sf.ZeroShot(problem.features[0].half(), 7 * workload.texts[0].numpy())])
    solution, exact = target.solve(lazy), solve_exactly(problem, iterations=target.iterations())
    check_contract(solution.labels, solution.probabilities, exact.probabilities)


def test_the_solution_is_consistent(target):
    problem = make_problem()
    solution = target.solve(problem, "released")
    plan, top = solution.probabilities, solution.top(3)
    assert solution.labels.dtype == torch.int64
    assert torch.equal(solution.labels, plan.argmax(1))
    assert torch.equal(top.classes[:, 0], solution.labels)
    torch.testing.assert_close(top.probabilities, plan.topk(3).values)
    torch.testing.assert_close(solution.proportions, plan.mean(0))
    assert 0 < solution.confidence.min() <= solution.confidence.max() <= 1
    assert [float(group.sum()) for group in solution.weights] == pytest.approx([1, 1])
    assert len(solution.history) == target.iterations()
    assert (
        solution.history[0].changed
        == (target.solve(problem, "released", iterations=1).labels != problem.logits[0].argmax(1)).sum()
    )
    assert all(1 <= step.rounds <= 15 and step.objective is None for step in solution.history)


def test_the_objective_never_falls_with_fixed_mixtures_and_converged_sinkhorn():
    problem = make_problem(60, 5, (30, 30, 30), ())
    problem = replace(problem, features=[torch.ones(60, 4)])  # every class gets the same mean, for good
    converged = replace(PRESETS["paper"], rounds=3000, tolerance_per_row=1e-14)
    objectives = [step.objective for step in solve_exactly(problem, converged, eps=0.5, objective=True).history]
    assert objectives[-1] > objectives[0] + 1e-3
    assert torch.tensor(objectives, dtype=torch.float64).diff().min() > -1e-8


def test_the_objective_is_the_same_on_every_back_end(target):
    problem = make_problem()
    found, exact = (solve(problem, "released", iterations=2, objective=True) for solve in (target.solve, solve_exactly))
    assert found.history[-1].objective == pytest.approx(exact.history[-1].objective, rel=1e-3)


def test_autocast_and_autograd_do_not_reach_the_solver():
    problem = make_problem()
    expected = sf.solve(problem.features, problem.logits, backend="reference").probabilities
    with torch.autocast("cpu"):
        plan = sf.solve(
            [x.requires_grad_() for x in problem.features], problem.logits, backend="reference"
        ).probabilities
    assert torch.equal(plan, expected)
    assert not plan.requires_grad


def test_a_solution_can_go_to_another_process(target):
    solution = target.solve(make_problem(20), iterations=1)
    assert torch.equal(pickle.loads(pickle.dumps(solution)).probabilities, solution.probabilities)
