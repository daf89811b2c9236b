import math
import re

import numpy as np
import pytest
import torch

import sota_fast as sf
from bench.contract import check_contract
from bench.workloads import Shape, Workload
from sota_fast.backends import load
from sota_fast.backends.compact import Compaction, CompactScores
from sota_fast.options import PRESET_NAMES
from sota_fast.solver import api, memory
from sota_fast.solver.memory import Plan, plan_memory
from tests.support import close, make_problem, solve_exactly

pytestmark = pytest.mark.filterwarnings("error::sota_fast.ConvergenceWarning")


@pytest.fixture
def plans(monkeypatch):
    """The plans that the solves have made."""
    made = []
    monkeypatch.setattr(api, "plan_memory", lambda *arguments: made.append(plan_memory(*arguments)) or made[-1])
    return made


def least_limit(*arguments, **options):
    with pytest.raises(sf.InputError, match="needs at least") as refusal:
        sf.solve(*arguments, memory_limit=1, **options)
    return float(re.search(r"at least ([\d.]+) MB", str(refusal.value))[1]) * 1e6


@pytest.mark.parametrize("kept", [(0, 0), (48, 103)], ids=["nothing", "scores"])
@pytest.mark.parametrize("preset", PRESET_NAMES)
def test_what_is_not_kept_is_made_again(target, preset, kept, monkeypatch):
    problem = make_problem(103, 7, (20,), (23,))
    options = {"known_labels": problem.labels.where(torch.arange(103) % 9 == 0, -1), "objective": True}
    options["iterations"] = min(target.iterations(), 4)
    whole = target.solve(problem, preset, **options)
    monkeypatch.setattr(api, "plan_memory", lambda *_: Plan(103, 48, *kept))
    streamed = target.solve(problem, preset, **options)
    assert torch.equal(streamed.labels, whole.labels)
    assert torch.equal(streamed.top(2).classes, whole.top(2).classes)
    assert [(s.rounds, s.changed) for s in streamed.history] == [(s.rounds, s.changed) for s in whole.history]
    close(streamed.probabilities, whole.probabilities, atol=2e-3)
    close(streamed.confidence, whole.confidence, atol=1e-3)
    assert streamed.history[-1].objective == pytest.approx(whole.history[-1].objective, rel=1e-4)


@pytest.mark.parametrize("eps", [0.01, 1e-4])
@pytest.mark.parametrize("preset", ["adaptive", "released"])
def test_a_prior_is_met_without_a_matrix_of_all_scores(preset, eps, monkeypatch):
    problem, prior = make_problem(600), torch.tensor([40, 20, 10, 10, 10, 10, 0]) / 100
    options = {"class_prior": prior, "known_labels": torch.tensor([2] * 20 + [-1] * 580), "eps": eps, "iterations": 3}
    whole = sf.solve(problem.features, problem.logits, preset, **options)
    monkeypatch.setattr(api, "plan_memory", lambda *_: Plan(600, 250, 0, 600))
    streamed = sf.solve(problem.features, problem.logits, preset, **options)
    assert (streamed.probabilities.mean(0) - prior).abs().sum() <= 1e-3
    assert (streamed.labels == whole.labels).double().mean() >= 0.998  # a tolerance of 1e-3 is most of an image here


@pytest.mark.parametrize("present", [1, 5], ids=["even", "a fifth present"])
@pytest.mark.parametrize("preset", ["adaptive", "released"])
def test_the_smallest_compaction_keeps_the_labels(preset, present, monkeypatch):
    workload = Workload(Shape(3000 * present, 400, (128,), (256,)))
    problem = workload.problem()
    features = [x[problem.labels % present == 0].half() for x in problem.features]
    logits = [sf.ZeroShot(features[0], workload.texts[0])]
    whole = sf.solve(features, logits, preset)
    monkeypatch.setattr(api, "plan_memory", lambda *_: Plan(3000, 768, 0, 0, Compaction(64, 512 / (1600 - 512))))
    compact = sf.solve(features, logits, preset)
    assert (compact.labels == whole.labels).double().mean() >= 0.999
    ours, exact = compact.top(2), whole.top(2)
    assert (ours.classes == exact.classes)[exact.probabilities > 1e-6].double().mean() >= 0.995


def test_logits_that_are_computed_again_are_the_same(monkeypatch):
    workload = Workload(Shape(500, 400, (128,), ()))
    (x,) = workload.problem().features
    whole = sf.solve([x], [sf.ZeroShot(x, workload.texts[0])], iterations=1)
    monkeypatch.setattr(api, "plan_memory", lambda *_: Plan(500, 192, 0, 500))
    close(
        sf.solve([x], [sf.ZeroShot(x, workload.texts[0])], iterations=1).probabilities, whole.probabilities, atol=3e-4
    )


def test_compaction_on_every_back_end(target, monkeypatch):
    monkeypatch.setattr(api, "plan_memory", lambda *_: Plan(90, 48, 0, 0, Compaction(18, 0.25)))
    problem = make_problem(90, 19)  # the mean of one other entry is that entry
    solution = target.solve(problem, "released")
    monkeypatch.undo()
    exact = solve_exactly(problem, "released", iterations=target.iterations())
    check_contract(solution.labels, solution.probabilities, exact.probabilities)


@pytest.mark.parametrize(("rows", "classes", "entries", "share"), [(1, 2, 1, 0), (50, 301, 64, 0.3), (9, 1003, 7, 1)])
def test_the_compaction_kernels_against_their_twin(kernels, rows, classes, entries, share):
    scores = torch.rand(rows, classes, generator=torch.Generator().manual_seed(0)).pow(8).mul(200)
    scores[1::3], scores[2::7, 5:] = 0.25, 0  # ties
    results = []
    for kind in load(kernels.backend).block_type.compact_type, CompactScores:
        compact = kind(scores, Compaction(entries, share))
        compact.store(scores)
        compact.expand(expanded := torch.full_like(scores, math.nan))
        results.append(expanded)
    close(*results, atol=0, rtol=1e-5)
    close(results[0].sum(1), scores.sum(1), atol=0, rtol=1e-5)
    assert torch.equal(results[0].topk(entries).values, scores.topk(entries).values)


@pytest.mark.parametrize("preset", ["adaptive", "released"])
def test_the_need_that_a_refusal_states_is_enough_for_mapped_features(preset, tmp_path, plans):
    workload = Workload(Shape(9000, 200, (64,), ()))
    np.save(tmp_path / "x.npy", workload.problem().features[0].half().numpy())
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    arguments = [x], [sf.ZeroShot(x, workload.texts[0])], preset
    whole = sf.solve(*arguments, iterations=3)
    tight = sf.solve(*arguments, iterations=3, memory_limit=least_limit(*arguments))
    assert (plans[0].with_inputs, plans[1].with_inputs < 9000) == (9000, True)
    assert (tight.labels == whole.labels).double().mean() >= 0.999


def test_a_tight_limit_on_real_data(real_set, monkeypatch):
    problem = real_set.problem
    whole = sf.solve(problem.features, problem.logits)
    monkeypatch.setattr(api, "plan_memory", lambda demand, _: Plan(demand.rows, 480, 0, demand.rows // 2))
    assert (sf.solve(problem.features, problem.logits).labels == whole.labels).double().mean() >= 0.999


@pytest.mark.parametrize("limit", [0, -1, math.nan, "4GB"])
def test_a_bad_limit_is_named(limit):
    with pytest.raises(sf.InputError, match="memory_limit must be a positive number"):
        sf.solve([torch.eye(3)], [5 * torch.eye(3)], memory_limit=limit)


def test_the_default_limit_follows_the_free_memory(monkeypatch, plans):
    monkeypatch.setattr(memory, "free_memory", lambda device: 100e6)
    problem = make_problem(6000, 600, (16,), ())
    sf.solve(problem.features, problem.logits, "released", iterations=1)
    assert plans[0].block_rows < 6000


def test_a_limit_on_a_parent_control_group_counts(tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    for folder, limit in ("job", 1000), ("job/step", "max"):
        (tmp_path / folder / "memory.max").write_text(f"{limit}\n")
        (tmp_path / folder / "memory.stat").write_text("anon 300\nfile 650\n")
    assert memory._free_in_cgroups(tmp_path, tmp_path / "cgroup") == 700
