"""The `paper` preset's E-step and M-step are those of scikit-learn's tied Gaussian mixture."""

import numpy as np
import pytest
import torch

import sota_fast as sf
from sota_fast.solver.rule import Rule
from tests.support import make_problem

mixture = pytest.importorskip("sklearn.mixture._gaussian_mixture")


def test_m_step(target):
    problem = make_problem(400, 6, (24,), ())
    solution = target.solve(problem, "paper", eps=0.3, iterations=1)
    x, plan = problem.features[0].double().numpy(), solution.probabilities.double().numpy()
    plan /= plan.sum(1, keepdims=True)
    assert np.median(plan.max(1)) < 0.999  # soft, so that the weighting counts
    _, means, covariance = mixture._estimate_gaussian_parameters(x, plan, 0, "tied")
    covariance += 1e-4 * np.trace(covariance) / 24 * np.eye(24)
    np.testing.assert_allclose(solution.model.means[0], means, atol=2e-5)
    np.testing.assert_allclose(solution.model.covariances[0], covariance, atol=2e-6)


def test_e_step(target):
    problem = make_problem(400, 6, (24,), ())
    x = problem.features[0].double().numpy()
    tied = mixture.GaussianMixture(6, covariance_type="tied", random_state=0).fit(x)
    tied.weights_[:] = 1 / 6  # SOTA has no class prior
    only_mixture = Rule(alpha=torch.ones(1), beta=torch.zeros(1), temperatures=torch.ones(1))
    model = sf.Model(
        [torch.from_numpy(tied.means_)], [torch.from_numpy(tied.covariances_)], only_mixture, torch.ones(6) / 6
    )
    posterior = model.predict_proba(problem.features, problem.logits, **target.options)
    np.testing.assert_allclose(posterior, tied.predict_proba(x), atol=2e-5)
