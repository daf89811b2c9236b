import pytest
import torch

from bench.ceilings import measure_ceilings


def pytest_addoption(parser):
    parser.addoption("--yardstick-inputs", action="store_true", help="time the solvers on yardstick.workload's inputs")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def ceilings(device):
    return measure_ceilings(device)


@pytest.fixture
def time_call(benchmark, device):
    """Times a call that has already run once, and returns the median in seconds."""

    def finished(call):
        call()
        if device.type == "cuda":
            torch.cuda.synchronize()

    def run(call):
        benchmark(finished, call)
        return benchmark.stats.stats.median

    return run


def pytest_benchmark_update_machine_info(machine_info):
    machine_info.update(torch=torch.__version__, threads=torch.get_num_threads())
    if torch.cuda.is_available():
        import triton

        machine_info.update(gpu=torch.cuda.get_device_name(), triton=triton.__version__)
