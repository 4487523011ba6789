import gc
import importlib
import multiprocessing
import os

import breadth
import pretend_cuda
import pytest
from hypothesis import HealthCheck, settings

gc.set_threshold(100_000)  # imports make a million objects that stay, and collecting would look through them in vain
_WHY_NO_GPU = "needs a GPU: `make test` runs it on pretend ones, and `make test-gpu` on real ones"
if "PRETEND_GPUS" in os.environ:
    if reason := pretend_cuda.obstacle():
        _WHY_NO_GPU = reason
        del os.environ["PRETEND_GPUS"]
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    else:
        pretend_cuda.install()

import torch  # noqa: E402  (the pretend GPUs have to come first)

from fulmen.utils.messages import set_process_rank  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
multiprocessing.set_forkserver_preload(["preloaded"])
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]))
os.environ["OMP_NUM_THREADS"] = "1"
if hasattr(os, "SCHED_BATCH"):  # ranks inherit it. With more threads than cores, gloo's collectives are then 5x faster.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _own_folder_and_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)
    set_process_rank(0)  # a test may have played another rank
    if torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(False)


def pytest_collection_modifyitems(config, items):
    left_out = [] if breadth.IS_FULL else [item for item in items if _is_long(item)]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


def _is_long(item):
    case = "[" + item.name.partition("[")[2]
    return any(not any(part in case for part in mark.kwargs.get("but_for", ())) for mark in item.iter_markers("long"))


def pytest_collection_finish(session):
    importlib.import_module("preloaded")  # also for forked ranks


def pytest_runtest_setup(item):
    if not (needs := item.get_closest_marker("gpu")):
        return
    found = torch.cuda.device_count()
    if not found and os.environ.get("REQUIRE_GPU_TESTS"):
        pytest.fail(_WHY_NO_GPU, pytrace=False)
    if not found:
        pytest.skip(_WHY_NO_GPU)
    if found < needs.kwargs.get("count", 1):
        pytest.skip(f"needs {needs.kwargs['count']} GPUs")
    if pretend_cuda.is_on() and (reason := needs.kwargs.get("real")):
        pytest.skip(f"needs a real GPU, for {reason}")
