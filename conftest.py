import os

import pyro
import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    max_examples=25,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests make their tensors")


@pytest.fixture(autouse=True)
def device(request):
    torch.manual_seed(0)
    pyro.clear_param_store()
    chosen = request.config.getoption("--device")
    torch.set_default_device(None if chosen == "cpu" else chosen)
    yield torch.empty(0).device
    torch.set_default_device(None)
