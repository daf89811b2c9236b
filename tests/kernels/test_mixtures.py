import pytest
import torch

from sota_fast.backends import cpu
from sota_fast.solver.mixtures import Mixtures, _unit_means
from tests.support import close, uniform


@pytest.mark.parametrize("classes", [1, 7, 150])
def test_the_fused_mixture_steps(kernels, classes):
    if kernels.backend != "cpu":
        pytest.skip("only the CPU fuses them")
    sums, anchors, counts = uniform(3, classes, 128), uniform(3, classes, 128, seed=1), uniform(classes, seed=2)
    sums[:, -1] = 0  # an empty class
    means, spreads = _unit_means(sums, counts, anchors, 1e-12)
    for found, exact in zip(
        cpu.unit_means(sums.float(), counts.float(), anchors.float(), 1e-12), (means, spreads), strict=True
    ):
        close(found, exact, atol=1e-7, rtol=2e-6)
    close(means[:, -1], torch.nn.functional.normalize(anchors[:, -1]), atol=1e-12)

    variances, temperatures = 0.01 + uniform(3, 128, seed=3), 1 + uniform(3, seed=4)
    fused = Mixtures(means.float(), variances.float(), (128,) * 3, fused=True).linear_form(temperatures.float())
    for found, exact in zip(fused, Mixtures(means, variances, (128,) * 3).linear_form(temperatures), strict=True):
        close(found, exact, atol=2e-6, rtol=1e-5)
