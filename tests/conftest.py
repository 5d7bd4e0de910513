"""A test without real data gets an empty cache and data root, and can reach no machine but this one."""

import multiprocessing
import os
import runpy
import shutil
import socket
from pathlib import Path

import forking
import pytest
import torch
from helpers import REAL, ROOT

from nanodg import files, runner, settings
from nanodg.reports import plots
from nanodg.runs import live_code

# The tests run side by side, so each gets one thread.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
STARTUP = ROOT / "tests" / "startup"
runpy.run_path(str(STARTUP / "sitecustomize.py"))


EQUATIONS = ("test_conditional.py", "test_ciddg.py", "test_baselines.py", "test_shallow.py", "test_examples.py")


def pytest_collection_modifyitems(items):
    """`make test-quick`: the tests of the equations, which train nothing, and each method file's script."""
    for item in items:
        is_equation = item.path.name in EQUATIONS and "train" not in item.fixturenames
        if is_equation or item.originalname in ("test_each_script", "test_deep_all_is_unconditional"):
            item.add_marker("quick")


@pytest.fixture(scope="session")
def shared(tmp_path_factory, worker_id):
    """A folder for all tests and workers, for what is slow to make again."""
    base = tmp_path_factory.getbasetemp()
    return base if worker_id == "master" else base.parent


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, shared, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NANODG_DATA", str(tmp_path / "root"))
    monkeypatch.setenv("PYTHONPATH", str(STARTUP), prepend=os.pathsep)
    monkeypatch.setenv("MPLCONFIGDIR", str(shared / "matplotlib"))  # its list of fonts
    cache = (shared if "real" in request.fixturenames else tmp_path) / "user-cache" / "nanodg"
    monkeypatch.setattr(settings.platformdirs, "user_cache_path", lambda *a, **k: cache)
    # Many tests replace a part of nanoDG, which a run would refuse. test_live_code.py has processes of its own.
    monkeypatch.setattr(live_code, "differences", lambda *_: [])
    # A sweep's workers and the grader start quickly too. Those of a script, in another process, are still spawned.
    get_context = multiprocessing.get_context
    monkeypatch.setattr(
        multiprocessing, "get_context", lambda kind=None: forking.CONTEXT if kind == "spawn" else get_context(kind)
    )
    if "real" not in request.fixturenames:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
        lookup = socket.getaddrinfo

        def loopback_only(host, *args, **kwargs):
            if host != "127.0.0.1":
                raise socket.gaierror("tests have no internet")
            return lookup(host, *args, **kwargs)

        monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)


@pytest.fixture
def real():
    if not REAL:
        pytest.skip("set NANODG_DATA to test real data and weights")
    return REAL


@pytest.fixture
def train(monkeypatch):
    """A few steps on the bundled digits, without the plot. Returns the run's folder."""
    monkeypatch.setattr(plots, "curves", lambda *_: b"")

    def train(method, **flags):
        small = dict(
            dataset="rotated-digits", target="90", backbone="digits-small", image_size=12, steps=6, batch_size=12
        )
        (folder,) = runner.train(method, **small | dict(evaluations=2, device="cpu", precision="float32") | flags)
        return folder

    return train


@pytest.fixture
def finished(train, shared):
    """Like `train` with no flags, for a test that only needs a finished run. All tests get copies of one."""

    def finished(method):
        with files.lock(shared / "finished" / method):
            folder = train(method, out=shared / "finished")
        return Path(shutil.copytree(folder, Path("runs", *folder.parts[-3:])))

    return finished
