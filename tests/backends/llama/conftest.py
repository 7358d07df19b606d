import math
from functools import cache

import pytest

from tests.support.weights import gguf_files
from warmstate.backends.llama import sizing


@pytest.fixture(autouse=True)
def drafts_always_pay(monkeypatch):
    """No test in this process may depend on the speed of the machine."""
    monkeypatch.setattr(sizing, "MAX_TIMED_COST", math.inf)


@pytest.fixture(scope="session")
def widened(tmp_path_factory):
    """widened(file) is a copy in float32, so that rounding hides no mistake."""
    # llama.cpp always rounds the range of YaRN's ramp, which gpt-oss was trained without.
    changes = {"gpt-oss.rope.scaling.yarn_truncate": True}
    folder = tmp_path_factory.mktemp("widened")
    return cache(lambda file: gguf_files.widened(file, folder / file.name, **changes))
