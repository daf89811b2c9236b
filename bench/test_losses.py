"""The joint loss, forward and backward, beside torch.cdist with POT's exact solver on the host."""

from functools import partial

import pytest
import torch
from torch.nn.functional import normalize

import sota_fast as sf
from bench.plain_prompts import plain_joint_loss

pytestmark = pytest.mark.gpu
WIDTH, CLASSES = 512, 100  # an image's and a text's features join to twice that width


@pytest.mark.parametrize("who", ["ours", "pot"])
@pytest.mark.parametrize("drift", [0.5, 100], ids=["tuned", "unrelated"])  # how far features lie from the frozen ones
@pytest.mark.parametrize("batch", [4, 32, 256])
def test_joint_loss(benchmark, time_call, device, batch, drift, who):
    torch.manual_seed(0)
    frozen = [normalize(torch.randn(rows, WIDTH, device=device)) for rows in (batch, CLASSES)]
    tuned = [normalize(x + drift * normalize(torch.randn_like(x))).requires_grad_() for x in frozen]
    inputs = tuned[0], frozen[0], tuned[1], frozen[1], torch.randint(CLASSES, (batch,), device=device)
    if who == "pot":
        pytest.importorskip("ot")
    loss = sf.JointOTLoss() if who == "ours" else plain_joint_loss
    expected = torch.autograd.grad(sf.JointOTLoss(backend="reference")(*inputs), tuned)
    benchmark.group = f"joint-{batch}-{'tuned' if drift < 1 else 'unrelated'}"
    time_call(lambda: torch.autograd.grad(loss(*inputs), tuned), partial(torch.testing.assert_close, expected))
