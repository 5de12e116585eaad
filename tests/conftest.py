import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this once, as it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Parallel workers already fill the cores. The tests of threading ask for their own count.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

pytest.register_assert_rewrite("tests.support")

from tests.support import targets  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def _fixture_over(chosen):
    @pytest.fixture(params=chosen, ids=lambda target: target.id)
    def fixture(request, monkeypatch):
        return request.param.activate(monkeypatch)

    return fixture


engine = _fixture_over(targets.ENGINES)
backend = _fixture_over(targets.BACKENDS)
gpu = _fixture_over(targets.GPUS)
shimmed = _fixture_over([targets.SHIM])
