import math

import numpy as np
import pytest
import torch

import sota_fast as sf
from tests.support import make_problem

X, Y = torch.arange(1.0, 41).reshape(10, 4), torch.arange(30.0).reshape(10, 3)


def read_only(x):
    array = x.numpy().copy()
    array.flags.writeable = False
    return array


FORMS = {
    "numpy": lambda x: x.numpy(),
    "read-only": read_only,
    "big-endian": lambda x: x.numpy().astype(">f4"),
    "reversed strides": lambda x: x.numpy()[::-1].copy()[::-1],
    "column-major": lambda x: x.T.contiguous().T,
    "every other column": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "float64": lambda x: x.double(),
    "float16": lambda x: x.half(),
    "bfloat16": lambda x: x.bfloat16(),
    "int8": lambda x: x.to(torch.int8),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_real_type_and_stride_gives_the_same_plan(form):
    problem = make_problem(vfm_widths=())
    x, y = (100 * problem.features[0]).round(), problem.logits[0].round()  # exact in every type
    assert torch.equal(sf.solve(FORMS[form](x), FORMS[form](y)).probabilities, sf.solve([x], [y]).probabilities)


@pytest.mark.parametrize(
    ("argument", "value", "message"),
    [
        ("features", math.nan, r"features\[1\]: row 149 holds NaN"),
        ("features", math.inf, r"features\[1\]: row 149 holds infinity"),
        ("features", 0, r"features\[1\]: row 149 is all zeros"),
        ("logits", math.nan, r"logits\[0\]: row 149 holds NaN"),
        ("logits", math.inf, r"logits\[0\]: row 149 holds infinity"),
        ("logits", -math.inf, r"logits\[0\]: row 149 holds infinity"),
    ],
)
def test_bad_values_are_named(target, argument, value, message):
    problem = make_problem()
    getattr(problem, argument)[-1][-1, -1 if value else slice(None)] = value
    with pytest.raises(sf.InputError, match=message):
        target.solve(problem)


@pytest.mark.parametrize(
    ("features", "logits", "options", "message"),
    [
        ([X, X[:9]], Y, {}, r"features\[1\] has 9 rows"),
        (X, [Y, Y[:, :2]], {}, r"logits\[1\] has 2 classes"),
        (X, Y.T, {}, r"logits\[0\] has 3 rows"),
        (X[:0], Y[:0], {}, "at least one row"),
        (X[0], Y, {}, r"features\[0\] has shape \[4\]"),
        ([], Y, {}, "features is empty"),
        (X, None, {}, "logits is empty"),
        (X, Y.softmax(1), {}, r"logits\[0\] holds probabilities"),
        (X, Y.softmax(1).bfloat16(), {}, r"logits\[0\] holds probabilities"),
        (X.cfloat(), Y, {}, "dense and real"),
        (X.to_sparse(), Y, {}, "dense and real"),
        (np.array([["a"]]), Y, {}, "real numbers"),
        (X.double() * 1e300, Y, {}, "too large for torch.float32"),
        (X, sf.ZeroShot(X * torch.arange(10)[:, None], X[:3]), {}, r"logits\[0\].image_features: row 0 is all zeros"),
        (X, Y, {"preset": "best"}, "preset must be one of"),
        (X, Y, {"backend": "cuda"}, "backend must be one of"),
        (X, Y, {"device": "cuda:99"}, "device 'cuda:99' cannot be used"),
        (X, Y, {"device": "gpu"}, "device 'gpu' cannot be used"),
        (X, Y, {"eps": 0}, "eps must be"),
        (X, Y, {"eps": math.nan}, "eps must be"),
        (X, Y, {"iterations": 0}, "iterations must be"),
        (X, Y, {"iterations": 2.5}, "iterations must be"),
    ],
)
def test_bad_arguments_are_named(features, logits, options, message):
    with pytest.raises(sf.InputError, match=message):
        sf.solve(features, logits, **options)


@pytest.mark.parametrize(
    ("text", "scale", "message"),
    [(X[:3].T, 100, "width 4 but text_features 3"), (X * math.nan, 100, "text_features: row 0"), (X, -1, "scale")],
)
def test_zero_shot_checks_its_arguments(text, scale, message):
    with pytest.raises(sf.InputError, match=message):
        sf.ZeroShot(X, text, scale)


@pytest.mark.parametrize("k", [0, 4])
def test_top_checks_k(k):
    with pytest.raises(sf.InputError, match="between 1 and"):
        sf.solve(X, Y).top(k)
