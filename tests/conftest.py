import gc
import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from fusedopt.step import inputs

# Triton reads this once, as it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# The tests compile hundreds of libraries, which do not belong in the user's own cache.
os.environ.setdefault("FUSEDOPT_CACHE", str(Path(__file__).parents[1] / "build/cache"))

# Parallel workers already fill the cores. The tests of threading ask for their own count.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

pytest.register_assert_rewrite("tests.support")

from tests.support import gpusim, targets  # noqa: E402
from tests.support.cases import ONE_FOR_EACH_HOOK, REPRESENTATIVES, TILED, TYPICAL  # noqa: E402
from tests.support.gpusim import runtime  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=HealthCheck,
    # Shrinking a failure takes minutes on Triton's interpreter, and the examples are short anyway.
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also run the tests that need 17 GiB")
    parser.addoption("--exhaustive", action="store_true", help="every optimizer on every target")
    parser.addoption("--shard", default="1/1", help="K/N: run the Kth of every N tests")


def _parameters_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _targets_of(item):
    """Those among the test's parameters, alone or in a list."""
    lists = (each if isinstance(each, list) else [each] for each in _parameters_of(item).values())
    return [value for values in lists for value in values if isinstance(value, targets.Target)]


def pytest_itemcollected(item):
    if item.get_closest_marker("simulated") or any(target.on_gpu for target in _targets_of(item)):
        item.add_marker("gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulated") and not gpusim.is_active():
        pytest.skip("needs the simulated GPU: `make test-simulated` runs it")
    needed = max((mark.kwargs.get("devices", 1) for mark in item.iter_markers("gpu")), default=0)
    if torch.cuda.device_count() < needed:
        pytest.skip(f"needs {needed} GPU(s): `make test-simulated` runs it on simulated ones")


@pytest.fixture(autouse=True)
def _finish_gpu_work(request):
    """An error in queued work comes late, and would otherwise fail some later test."""
    yield
    if request.node.get_closest_marker("gpu"):
        for index in range(torch.cuda.device_count()):
            torch.cuda.synchronize(index)
        runtime.raise_failures()


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A worker process may have been started with SIGINT ignored."""
    old = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, old)


def _is_worth_simulating(item):
    """The simulator is there for the host's code, and it interprets Triton's kernels slowly."""
    chosen = _targets_of(item)
    if "engine" in _parameters_of(item) and chosen[0].on_gpu:
        # The shim and Triton's interpreter run these tables on the same kernels.
        return False
    return targets.GPU_TRITON not in chosen or item.get_closest_marker("simulate_triton")


def _runs_by_default(item):
    """Optimizers share a base class and the back ends, so most combinations add nothing."""
    if item.get_closest_marker("exhaustive"):
        return False
    if gpusim.is_active() and not _is_worth_simulating(item):
        return False
    given = _parameters_of(item)
    if item.get_closest_marker("base_class") and given.get("name") not in (
        None,
        *ONE_FOR_EACH_HOOK,
    ):
        return False
    chosen = [value for value in given.values() if isinstance(value, targets.Target)]
    if not chosen or "name" not in given:
        return True
    # The shim's second thread order can only show a race, and that lies in the engine or its tiles.
    if item.get_closest_marker("everywhere") and (
        chosen[0].id != "shim-reversed" or given["name"] in TILED
    ):
        return True
    return given["name"] in REPRESENTATIVES or chosen[0].id in ("cpu", "cpu-avx2")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if not _runs_by_default(item)])
        items[:] = filter(_runs_by_default, items)
    # They take minutes, and at the end the other workers would sit idle beside them.
    items.sort(key=lambda item: item.path.name != "test_sanitizers.py")
    shard, shards = map(int, config.getoption("--shard").split("/"))
    items[:] = items[shard - 1 :: shards]


def pytest_collection_finish():
    # Otherwise every full garbage collection would walk through all the collected tests again.
    gc.collect()
    gc.freeze()


@pytest.fixture
def exhaustive(request):
    """Whether a test should try all its inputs, and not only a sample."""
    return request.config.getoption("--exhaustive")


def _fixture_over(chosen):
    @pytest.fixture(params=chosen, ids=lambda target: target.id)
    def fixture(request, monkeypatch):
        return request.param.activate(monkeypatch)

    return fixture


@pytest.fixture(params=TYPICAL)
def name(request):
    """Every optimizer class, by name."""
    return request.param


@pytest.fixture(params=TYPICAL)
def every_name(request):
    """The same, but on every target, where `name` takes only the representatives by default."""
    return request.param


@pytest.fixture(params=["native", "python"])
def either_snapshot(request, monkeypatch):
    """Both ways of noticing what has changed since the last step."""
    if request.param == "python":
        monkeypatch.setattr(inputs, "native_reader", lambda: None)
    elif hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        assert inputs.native_reader()
    else:
        pytest.skip("this torch lacks DLPack's C interface")


engine = _fixture_over(targets.ENGINES)
backend = _fixture_over(targets.BACKENDS)
gpu = _fixture_over(targets.GPUS)
shimmed = _fixture_over([targets.SHIM])
