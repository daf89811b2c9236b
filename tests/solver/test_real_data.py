import pytest
import torch

import sota_fast as sf
from sota_fast.options import PRESET_NAMES


def test_reference_gives_the_authors_plan(real_set):
    plan = sf.solve(real_set.problem.features, real_set.problem.logits, "released", backend="reference").probabilities
    torch.testing.assert_close(plan, real_set.tensors["expected.released"], atol=2e-3, rtol=0)


def test_inductive_scores_are_the_authors(real_set, target):
    target.skip_if_interpreted()
    split = int(0.7 * len(real_set.problem.labels))
    new = real_set.problem.rows(slice(split, None))
    model = target.solve(real_set.problem.rows(slice(split)), "released").model
    scores = model.predict_proba(new.features, new.logits, **target.options)
    torch.testing.assert_close(scores, real_set.tensors["expected.inductive"], atol=2e-3, rtol=0)


@pytest.mark.parametrize("preset", PRESET_NAMES)
def test_every_subset_keeps_the_contract(real_set, target, preset):
    target.skip_if_interpreted()
    if target.backend == "reference":
        pytest.skip("the contract is measured against it")
    for draws in real_set.scenarios.values():
        for rows in draws:
            target.check(real_set.problem.rows(rows), preset)
