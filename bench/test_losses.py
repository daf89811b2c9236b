"""The joint loss, forward and backward, beside torch.cdist with POT's exact solver on the host."""

from functools import partial

import pytest
import torch
from torch.nn.functional import normalize

import sota_fast as sf

pytestmark = pytest.mark.gpu
WIDTH, CLASSES = 512, 100  # an image's and a text's features join to twice that width


def with_pot(ot, image, frozen_image, text, frozen_text, labels):
    cost = torch.cdist(torch.cat([image, text[labels]], 1), torch.cat([frozen_image, frozen_text[labels]], 1)) ** 2 / 2
    weights = ot.unif(len(cost))
    return (torch.from_numpy(ot.emd(weights, weights, cost.detach().cpu().numpy())).to(cost) * cost).sum()


@pytest.mark.parametrize("who", ["ours", "pot"])
@pytest.mark.parametrize("drift", [0.5, 100], ids=["tuned", "unrelated"])  # how far features lie from the frozen ones
@pytest.mark.parametrize("batch", [4, 32, 256])
def test_joint_loss(benchmark, time_call, device, batch, drift, who):
    torch.manual_seed(0)
    frozen = [normalize(torch.randn(rows, WIDTH, device=device)) for rows in (batch, CLASSES)]
    tuned = [normalize(x + drift * normalize(torch.randn_like(x))).requires_grad_() for x in frozen]
    inputs = tuned[0], frozen[0], tuned[1], frozen[1], torch.randint(CLASSES, (batch,), device=device)
    loss = sf.JointOTLoss() if who == "ours" else partial(with_pot, pytest.importorskip("ot"))
    expected = torch.autograd.grad(sf.JointOTLoss(backend="reference")(*inputs), tuned)
    benchmark.group = f"joint-{batch}-{'tuned' if drift < 1 else 'unrelated'}"
    time_call(lambda: torch.autograd.grad(loss(*inputs), tuned), partial(torch.testing.assert_close, expected))
