"""Settings that the tests and the benchmarks share."""

import os
from importlib.util import find_spec
from pathlib import Path

import torch

import sota_fast

# A checkout runs without being installed, as on a GPU machine with no compiler or network.
if find_spec("sota_fast.kernels") is None:
    sota_fast.__path__.append(str(Path(__file__).parent))

# Triton reads this when a kernel is decorated. Compilation is therefore tested in a process of its own.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores
