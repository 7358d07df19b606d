import gc
import logging
import os
import random
from functools import cache
from pathlib import Path

import pytest

from tests.support.reciting import RecitingServer
from tests.support.servers import Server

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_configure():
    # torch's idle threads would spin on the core that the other worker needs.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_collection_finish():
    """Spares the collector the objects of torch and transformers, which live to the end."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def derived_files(tmp_path_factory):
    """Compiled kernels and packed weights start empty, unless WARMSTATE_HOME is set to keep them."""
    base = tmp_path_factory.getbasetemp()
    shared_by_workers = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ.setdefault("WARMSTATE_HOME", str(shared_by_workers / "home"))
    os.environ.pop("WARMSTATE_API_KEY", None)
    logging.getLogger("httpx").setLevel(logging.WARNING)


@pytest.fixture(scope="session", autouse=True)
def reused(derived_files):
    from tests.support.reuse import reuse_kernels, reuse_tokenizers

    with pytest.MonkeyPatch.context() as patch:
        reuse_tokenizers(patch)
        reuse_kernels(patch, os.environ["WARMSTATE_HOME"])
        yield


@pytest.fixture(autouse=True)
def seeded(request):
    """Each test draws text of its own, and the same on every run."""
    random.seed(request.node.nodeid)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """model(name): the folder of one of tests/support/models.py, of `published`, or of the real `smollm2`."""
    from tests.support.models import SMOLLM2, make_model, publish
    from warmstate.models.hub.locate import locate

    root = tmp_path_factory.mktemp("models")

    @cache
    def folder(name):
        if name == "smollm2":
            return locate(SMOLLM2).path
        if name == "published":
            publish(folder("tiny"), root / name)
        else:
            make_model(name, root / name)
        return root / name

    return folder


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the public data in ../shared, which is not part of this repository")
    return SHARED


@pytest.fixture(scope="session")
def server(model):
    """One server on `tiny`. Tests keep out of each other's way with fresh text or salts."""
    with Server(model("tiny"), "--cache-memory", "256MiB", "--max-model-len", "20000") as running:
        yield running


@pytest.fixture(scope="session")
def reciter(model):
    """`tiny` again, with a worker that recites scripts."""
    flags = ["--cache-memory", "256MiB", "--threads", 1, "--max-running", 4, "--max-queue", 4]
    with RecitingServer(model("tiny"), *flags) as running:
        yield running


@pytest.fixture(scope="module")
def decoys(tmp_path_factory):
    """A folder of modules named like those that a server needs. Each leaves the file `imported`."""
    folder = tmp_path_factory.mktemp("decoys")
    for name in ("random", "logging", "numpy", "numba", "tokenizers", "transformers", "llguidance", "gguf"):
        (folder / f"{name}.py").write_text(f"open({str(folder / 'imported')!r}, 'w')\n")
    return folder
