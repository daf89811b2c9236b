import os

import pytest
import torch

from bench import shared
from sota_fast import InputError
from sota_fast.backends import choose
from tests.support import Target

HUB_HOME = os.environ.get("HF_HOME", os.path.expanduser(f"{os.environ.get('XDG_CACHE_HOME', '~/.cache')}/huggingface"))
TRITON = pytest.param("triton", marks=pytest.mark.gpu)
CPU_VARIANTS = ["cpu-portable", "cpu-avx2", "cpu-avx512"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """Feature stores go to a scratch folder. The model hub's cache, which follows the same variable, stays put."""
    monkeypatch.setenv("HF_HOME", HUB_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


def make_target(name, monkeypatch):
    backend, _, variant = name.partition("-")
    device = torch.device("cuda" if backend == "triton" and torch.cuda.is_available() else "cpu")
    try:
        choose(backend, None, device)
    except InputError as error:
        if backend == "cpu":
            raise
        pytest.skip(str(error))
    if variant:
        from sota_fast.backends import native

        if variant not in native.variants():
            pytest.skip(f"this processor has no {variant}")
        monkeypatch.setenv("SOTA_FAST_CPU", variant)
    return Target(backend, device)


@pytest.fixture(params=["reference", "cpu", TRITON])
def target(request, monkeypatch):
    """Each back end."""
    return make_target(request.param, monkeypatch)


@pytest.fixture(params=[*CPU_VARIANTS, TRITON])
def kernels(request, monkeypatch):
    """Each set of kernels."""
    return make_target(request.param, monkeypatch)


@pytest.fixture(params=["reference", *CPU_VARIANTS, TRITON])
def every_variant(request, monkeypatch):
    return make_target(request.param, monkeypatch)


@pytest.fixture
def gpu(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return make_target("triton", monkeypatch)


@pytest.fixture(params=shared.SET_NAMES)
def real_set(request):
    path = shared.set_path(request.param)
    if not path.exists():
        pytest.skip(f"{path} is absent")
    return shared.feature_set(path)
