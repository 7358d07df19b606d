from functools import cache

import pytest

from tests.support.weights import gguf_files


@pytest.fixture(scope="session")
def widened(tmp_path_factory):
    """widened(file) is a copy in float32, so that rounding hides no mistake."""
    # llama.cpp always rounds the range of YaRN's ramp, which gpt-oss was trained without.
    changes = {"gpt-oss.rope.scaling.yarn_truncate": True}
    folder = tmp_path_factory.mktemp("widened")
    return cache(lambda file: gguf_files.widened(file, folder / file.name, **changes))
