"""The backend under test. A check that it cannot run is skipped, and shows as unsupported."""

import gc
from pathlib import Path

import pytest
from filelock import FileLock

from hwqat.backend import discovery
from hwqat_conformance.haste import hasten

hasten()


def pytest_addoption(parser):
    parser.addoption("--backend", default="cpu", help="The backend to check.")
    parser.addoption("--shared", type=Path, help="A folder in which processes share the CPU's results.")


def pytest_collectstart(collector):
    # As in a run, the backend is loaded before anything imports torch.
    if isinstance(collector, pytest.Session):
        discovery.discover(only=collector.config.getoption("backend"))


def pytest_collection_finish():
    gc.freeze()  # the libraries, which are now imported, and would slow each collection and the exit


@pytest.fixture(scope="session")
def backend(request):
    backend = discovery.select(request.config.getoption("backend"))
    backend.activate()
    return backend


@pytest.fixture(params=["fp32", "bf16"])
def dtype(request, backend):
    from hwqat.kernels.device import DTYPES

    if request.param not in backend.capabilities.dtypes:
        pytest.skip(f"the device has no {request.param}")
    return DTYPES[request.param]


@pytest.fixture(scope="session")
def shared(request, tmp_path_factory):
    return request.config.getoption("shared") or tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="session")
def assets(backend, shared):
    from hwqat.testing import Assets, make_assets
    from hwqat_conformance.remembered import remember_models, remember_trials

    with FileLock(shared / "assets.lock"):
        if not (shared / "assets.done").exists():
            make_assets(shared / "assets")
            (shared / "assets.done").touch()
    with pytest.MonkeyPatch.context() as patch:  # every check that makes a run takes the assets
        remember_models(patch)
        remember_trials(patch)
        yield Assets.at(shared / "assets")
