"""Without llama.cpp, a model that needs it says how to install it."""

from importlib import metadata

import pytest

from tests.support import FIXTURES
from tests.support.weights import gguf_files
from warmstate.api.options import EngineOptions
from warmstate.core.backend_choice import find_model
from warmstate.errors import ModelError
from warmstate.models.hub.locate import Location
from warmstate.models.model import read_gguf_metadata

OURS, FOREIGN = FIXTURES / "gguf/qwen3-BF16.gguf", FIXTURES / "llama/falcon_h1.gguf"


@pytest.fixture(params=[None, "0.3.1"], ids=["absent", "another version"])
def without_llama(request, monkeypatch):
    def version(name):
        if request.param is None:
            raise metadata.PackageNotFoundError(name)
        return request.param

    monkeypatch.setattr(metadata, "version", version)


@pytest.mark.parametrize(
    ("file", "options", "cause"),
    [
        (FOREIGN, {}, "'falcon-h1' is not supported"),
        (OURS, {"backend": "llama"}, "--backend llama was given"),
        (OURS, {"n_gpu_layers": 99}, "--n-gpu-layers was given"),
    ],
)
def test_the_refusal_says_how_to_install_the_extra(without_llama, file, options, cause):
    with pytest.raises(ModelError, match=rf'{cause}.*pip install ".\[llama\]"'):
        find_model(file, EngineOptions(**options))


def test_our_own_kernels_run_what_they_can_and_the_reason_names_the_extra(without_llama):
    model = find_model(OURS)
    assert model.config.vocab_size == 320 and "a GPU would need" in model.backend_reason


@pytest.mark.parametrize(("stated", "meant"), [(128, 128), (1 << 20, 0), ([1, 2], 0)])
def test_a_window_counts_only_if_it_is_shorter_than_the_context(tmp_path, stated, meant):
    file = gguf_files.changed(FOREIGN, tmp_path / "file", **{"falcon-h1.attention.sliding_window": stated})
    assert read_gguf_metadata(Location("file", file)).window_tokens == meant
