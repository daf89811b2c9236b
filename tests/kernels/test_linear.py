"""The int16 linear layer, through `MixedPrecision`, against float64."""

import pytest
import torch
from torch.nn.functional import linear
from torch.testing import assert_close

import sota_fast as sf
from tests.conftest import CPU_VARIANTS, make_target

hypothesis = pytest.importorskip("hypothesis")
given, settings, st = hypothesis.given, hypothesis.settings, hypothesis.strategies


@pytest.fixture(params=CPU_VARIANTS)
def precision(request, monkeypatch):
    make_target(request.param, monkeypatch)
    return sf.MixedPrecision("cpu", torch.int16)


def assert_within_fixed_point(result, x, weight, bias=0):
    """Rounding moves a product by about 1e-5 of the two rows' lengths."""
    x, weight = x.double(), weight.double()
    bound = 8e-5 * x.norm(dim=-1, keepdim=True) * weight.norm(dim=1) + 1e-6 * abs(bias)
    assert ((result - (x @ weight.T + bias)).abs() <= bound).all()


@settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture],
)
@given(st.integers(1, 500), st.integers(1, 200), st.integers(1, 130), st.sampled_from([1e-25, 1, 1e20]))
def test_products_and_gradients_at_any_shape_and_scale(precision, rows, width, outputs, scale):
    torch.manual_seed(rows)
    layer = torch.nn.Linear(width, outputs).requires_grad_(False)
    x = (torch.randn(width, rows).T * torch.randn(width).mul(2).exp() * scale).requires_grad_()
    with precision():
        result = layer(x)
    direction = torch.randn(rows, outputs) * scale
    assert_within_fixed_point(result, x, layer.weight, layer.bias)
    assert_within_fixed_point(torch.autograd.grad(result, x, direction)[0], direction, layer.weight.T)
    assert type(result.grad_fn).__name__ == "_FixedPointProductBackward"


def test_parallel_rows_do_not_overflow_and_special_rows_stay_special(precision):
    weight = torch.nn.Parameter(torch.stack([torch.ones(4096), torch.zeros(4096)]), requires_grad=False)
    x = torch.tensor([1.0, 0, torch.nan, torch.inf])[:, None].expand(-1, 4096)
    with precision():
        result = linear(x, weight)
    assert_close(result[:2], torch.tensor([[4096.0, 0], [0, 0]]), rtol=1e-3, atol=0)
    assert not result[2:].isfinite().any()


@pytest.mark.parametrize("dtype", [torch.int16, torch.bfloat16])
def test_layers_that_learn_or_change_are_not_served_stale(dtype):
    precision, layer, x = sf.MixedPrecision("cpu", dtype), torch.nn.Linear(8, 3, bias=False), torch.ones(2, 8)
    with precision():
        layer(x).sum().backward()
    assert_close(layer.weight.grad, torch.full((3, 8), 2.0))
    for value in 1, 2:
        with torch.no_grad(), precision():
            layer.weight.fill_(value)
            assert_close(layer(x).float(), torch.full((2, 3), 8.0 * value), rtol=1e-3, atol=0)


@pytest.mark.parametrize("dtype", [torch.int16, torch.bfloat16])
def test_weights_that_were_converted_during_inference_serve_training_too(dtype):
    precision, layer = sf.MixedPrecision("cpu", dtype), torch.nn.Linear(8, 3).requires_grad_(False)
    with torch.inference_mode(), precision():
        layer(torch.ones(2, 8))
    with precision():
        layer(x := torch.ones(2, 8, requires_grad=True)).sum().backward()
    assert_close(x.grad[0], layer.weight.sum(0), atol=0.01, rtol=0)
