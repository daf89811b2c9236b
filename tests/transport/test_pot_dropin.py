import sys

import numpy as np
import pytest
import torch

import sota_fast as sf
from sota_fast.dropin import miniBatchOT, ot
from tests.support import close, make_transport, uniform
from tests.transport.test_losses import features

pot = pytest.importorskip("ot")
COST, A, B = make_transport(6, 9)
HISTOGRAMS = torch.stack([B, B.flip(0), B.roll(1)], 1)


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.Tensor.clone, lambda x: x.float().numpy()])
@pytest.mark.parametrize("b", [B, HISTOGRAMS], ids=["one", "many"])
@pytest.mark.parametrize("name", ["sinkhorn", "sinkhorn2"])
def test_results_have_pots_type_shape_and_values(name, b, convert):
    ours, theirs = (getattr(module, name)(*map(convert, (A, b, COST)), 0.1, warn=False) for module in (ot, pot))
    assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)
    close(ours, theirs, atol=1e-6)


def test_lists_and_empty_marginals():
    cost = [[0, 1], [1, 0]]
    np.testing.assert_allclose(ot.sinkhorn([], [0.5, 0.5], cost, 1), [[0.365529, 0.134471], [0.134471, 0.365529]], 1e-5)


@pytest.mark.parametrize("method", ["sinkhorn", "sinkhorn_log", "Sinkhorn_Stabilized"])
def test_the_log_rebuilds_the_plan_and_warm_starts_both_solvers(method):
    arguments = A.numpy(), B.numpy(), COST.numpy(), 0.05
    plan, log = ot.sinkhorn(*arguments, method=method, log=True)
    close(log["u"][:, None] * np.exp(-COST.numpy() / 0.05) * log["v"], plan, atol=1e-12)
    assert log["err"][-1] < 1e-9
    assert log["niter"] > 0
    for module in ot, pot:
        assert module.sinkhorn(*arguments, log=True, warmstart=(log["log_u"], log["log_v"]))[1]["niter"] == 0


def test_warn_decides_whether_a_short_run_warns(recwarn):
    ot.sinkhorn(A, B, COST, 0.01, numItermax=2, warn=False)
    assert not recwarn
    with pytest.warns(sf.ConvergenceWarning) as caught:
        ot.sinkhorn(A, B, COST, 0.01, numItermax=2)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("option", [{"method": "greenkhorn"}, {"verbose": True}, {"tau": 1e3}])
def test_no_option_is_ignored(option):
    with pytest.raises(sf.InputError, match=f"{next(iter(option))}.*not supported"):
        ot.sinkhorn(A, B, COST, 0.1, **option)


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("name", ["sinkhorn", "sinkhorn2"])
def test_gradients_equal_pots_through_its_rounds(name, flip):
    gradients = []
    for module in ot, pot:
        cost, a, b = inputs = [x.clone().requires_grad_() for x in ((COST.T, B, A) if flip else (COST, A, B))]
        result = getattr(module, name)(a / a.sum(), b / b.sum(), cost, 0.1, stopThr=1e-13)
        gradients.append(torch.autograd.grad((result * uniform(*result.shape)).sum(), inputs))
    torch.testing.assert_close(*gradients, atol=1e-8, rtol=0)


def test_other_names_are_pots_own(monkeypatch):
    assert ot.emd is pot.emd
    assert ot.unbalanced is pot.unbalanced
    monkeypatch.setitem(sys.modules, "ot", None)
    with pytest.raises(AttributeError, match="pip install pot"):
        ot.dist(A, B)


@pytest.mark.parametrize(
    ("options", "find_plan"),
    [
        ({}, lambda w, cost: pot.emd(w, w, cost)),
        ({"epsilon": 0.1, "eta1": 0.7}, lambda w, cost: pot.sinkhorn(w, w, cost, 0.1, stopThr=1e-13)),
        (
            {"epsilon": 0.1, "tau": 0.4, "methods": "jumbot"},
            lambda w, cost: pot.unbalanced.sinkhorn_knopp_unbalanced(w, w, cost, 0.1, 0.4, stopThr=1e-14),
        ),
    ],
    ids=["exact", "entropic", "jumbot"],
)
def test_mini_batch_ot_is_the_cost_under_a_constant_plan(options, find_plan):
    image, frozen_image, text, frozen_text, labels = features()
    joined = torch.cat([image, text[labels]], 1), torch.cat([frozen_image, frozen_text[labels]], 1)
    cost = options.get("eta1", 0.5) * torch.cdist(*joined).square()
    expected = (torch.from_numpy(find_plan(pot.unif(5), cost.detach().numpy())) * cost).sum()
    found = miniBatchOT(**options)(image, frozen_image[:, None], text, frozen_text, labels, None)
    results = ([value, *torch.autograd.grad(value, [image, text])] for value in (found, expected))
    torch.testing.assert_close(*results, atol=1e-8, rtol=0)


@pytest.mark.parametrize("options", [{"methods": "jpmbot"}, {"methods": "jumbot"}, {"epsilon": -1}])
def test_modes_that_fail_in_the_original_are_refused(options):
    with pytest.raises(sf.InputError, match=r"methods|epsilon"):
        miniBatchOT(**options)
