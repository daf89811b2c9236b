import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import sota_fast as sf
from sota_fast.options import PRESET_NAMES
from tests.support import full_disk, make_problem, solve_exactly


@pytest.fixture
def saved(tmp_path):
    problem = make_problem()
    sf.solve(problem.features, problem.logits).model.save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("preset", PRESET_NAMES)
def test_a_saved_model_scores_each_new_image_on_its_own(target, preset, tmp_path):
    problem = make_problem(500)
    new, model = problem.rows(slice(450, None)), solve_exactly(problem.rows(slice(450)), preset).model
    model.save(tmp_path / "model.safetensors")
    loaded = sf.load(tmp_path / "model.safetensors")
    scores = loaded.predict_proba(new.features, new.logits, **target.options)
    assert torch.equal(scores, model.predict_proba(new.features, new.logits, **target.options))
    exact = model.predict_proba([x.double() for x in new.features], new.logits, backend="reference")
    torch.testing.assert_close(scores.double(), exact, atol=5e-4, rtol=0)
    torch.testing.assert_close(scores.sum(1), torch.ones(50), atol=1e-4, rtol=0)
    last = new.rows(slice(-1, None))
    assert loaded.predict(last.features, last.logits, **target.options) == exact[-1].argmax()


def test_other_models_are_refused(saved):
    problem = make_problem()
    with pytest.raises(
        sf.InputError, match=r"fitted on features of widths \[70, 133\].*got features of widths \[133, 70"
    ):
        sf.load(saved).predict(problem.features[::-1], problem.logits)


def test_a_failed_save_keeps_the_earlier_file(saved):
    before, model = saved.read_bytes(), sf.load(saved)

    with full_disk(100), pytest.raises(OSError, match="cannot write"):
        model.save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_a_cut_file_is_refused(saved):
    saved.write_bytes(saved.read_bytes()[:-10])
    with pytest.raises(sf.InputError, match="damaged"):
        sf.load(saved)


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"version": "2"}, {}, "format version 2; upgrade"),
        ({"format": "pt"}, {}, "not a sota-fast model"),
        ({}, {"logit_bias": torch.ones(7)}, "damaged"),
        ({}, {"alpha": torch.ones(3)}, "damaged"),
        ({}, {"covariance.0": torch.ones(3)}, "damaged"),
        ({}, {"beta": torch.tensor([torch.nan])}, "damaged"),
    ],
)
def test_other_files_are_refused(saved, metadata, tensors, message):
    with safe_open(saved, "pt") as file:
        metadata = file.metadata() | metadata
    save_file(load_file(saved) | tensors, saved.with_name("other"), metadata)
    with pytest.raises(sf.InputError, match=message):
        sf.load(saved.with_name("other"))
