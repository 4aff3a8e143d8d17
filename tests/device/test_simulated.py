import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils import backend_registration


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"), reason="needs a newer torch"
)
@pytest.mark.parametrize("jobs", ["fits tf32 memory budgets", "posterior queries guide"])
def test_on_a_simulated_device(jobs, device):
    if device.type != "cpu":
        pytest.skip("there is a real one")
    command = [sys.executable, "-m", "tests.device.jobs", *jobs.split()]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
