import pytest
import torch

import sota_fast as sf
from sota_fast.dropin import OptimalTrans, evalute_test
from tests.support import make_problem

pytestmark = pytest.mark.gpu
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test_transductive(capsys):
    problem = make_problem()
    plan, softmaxes = OptimalTrans(problem.features, problem.labels, problem.logits, {"eps": 0.05, "dataset": "any"})
    expected = sf.solve(problem.features, problem.logits, "released", eps=0.05, device=DEVICE)
    assert plan.device.type == softmaxes[0].device.type == DEVICE
    assert torch.equal(plan.cpu(), expected.probabilities)
    torch.testing.assert_close(softmaxes[0].cpu(), problem.logits[0].softmax(1))
    assert f"{problem.accuracy(expected.labels):.2f}" in capsys.readouterr().out


def test_inductive(capsys):
    problem, cfg = make_problem(400), {"setting": "Inductive", "device": DEVICE}
    old, new = problem.rows(slice(300)), problem.rows(slice(300, None))
    mixtures, alpha, beta = OptimalTrans(old.features, y_hats=old.logits, cfg=cfg)
    assert capsys.readouterr().out == ""
    assert [(m.mu.shape, m.std.shape) for m in mixtures] == [((7, 1, 70), (70,)), ((7, 1, 133), (133,))]
    accuracy = evalute_test(cfg, new.features, new.labels, new.logits, mixtures, alpha, beta)
    model = sf.solve(old.features, old.logits, "released", device=DEVICE).model
    assert accuracy == pytest.approx(new.accuracy(model.predict(new.features, new.logits)))
    assert f"{accuracy:.2f}" in capsys.readouterr().out


def test_labels_of_another_length_are_refused():
    problem = make_problem()
    with pytest.raises(sf.InputError, match="true_labels has 3 entries for 150 images"):
        OptimalTrans(problem.features, problem.labels[:3], problem.logits)
