"""Files that llama.cpp's own tools wrote: see make_gguf_fixtures.py."""

import json
import shutil
from pathlib import Path

import pytest

from tests.servers import Server, cached, run_cli
from warmstate import Engine
from warmstate.chat.tokenizer import Tokenizer
from warmstate.engine.assets import find_model
from warmstate.errors import ModelError
from warmstate.models.locate import choose_gguf_files

FOLDER = Path(__file__).parent / "fixtures/gguf"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
SPLIT = "moe-BF16-00001-of-00002.gguf"


def top(file, **options):
    with Engine(FOLDER / file, kv_dtype="float32", cache_memory="8MiB", **options) as engine:
        cold, warm = (engine.generate(EXPECTED["tokens"], max_tokens=1, logprobs=20) for _ in range(2))
    assert warm.cached_tokens and ("backend" in options or warm.logprobs[0].top == cold.logprobs[0].top)
    return cold.logprobs[0].top


@pytest.mark.parametrize(
    ("name", "file"), [("dense", "dense-F16.gguf"), ("moe", SPLIT), ("llama", "llama-F16.gguf")]
)
def test_a_converted_file_agrees_with_its_source(name, file):
    assert max(abs(value - EXPECTED[name][token]) for token, value in top(file)) < 1e-3


def test_a_quantised_file_agrees_with_its_own_values_in_floats():
    """The torch backend expands them with the gguf package.

    Ours differs by rounding activations to 8 bits.
    """
    exact = dict(top("llama-Q4_K_M.gguf", backend="torch", device="cpu"))
    assert max(abs(value - exact[token]) for token, value in top("llama-Q4_K_M.gguf")[:10]) < 0.08


def test_tokenizer_and_template_come_from_the_file():
    tokenizer = Tokenizer(find_model(FOLDER / "dense-F16.gguf"))
    assert tokenizer.encode(EXPECTED["text"]).ids == EXPECTED["tokens"]
    assert tokenizer.decode(EXPECTED["tokens"]) == EXPECTED["text"]
    with Server(FOLDER / "dense-F16.gguf") as server:
        responses = [server.chat([{"role": "user", "content": "Hello there"}]) for _ in range(2)]
    assert cached(responses[1]) == responses[0]["usage"]["prompt_tokens"] - 1


@pytest.mark.parametrize(
    ("file", "kept_bytes", "cause"),
    [
        ("dense-F16.gguf", 3000, "truncated"),
        ("dense-F16.gguf", -100, "truncated"),
        ("expected.json", None, "not a GGUF file"),
        ("dense-IQ4_NL.gguf", None, "IQ4_NL"),
        (SPLIT, None, "00002-of-00002.gguf"),
    ],
)
def test_a_cut_or_foreign_file_gets_one_line(tmp_path, file, kept_bytes, cause):
    path = Path(shutil.copy(FOLDER / file, tmp_path))
    path.write_bytes(path.read_bytes()[:kept_bytes])
    result = run_cli("serve", path, "--port", 0)
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1 and cause in result.stderr


def test_a_quantisation_name_picks_its_files_in_a_repository():
    parts = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    names = [
        "README.md",
        "mmproj-F16.gguf",
        "m-BF16.gguf",
        "m-F16.gguf",
        "m-Q4_K_M.gguf",
        "m-UD-Q4_K_M.gguf",
        *parts,
    ]
    assert [choose_gguf_files(names, "r", kind) for kind in ("f16", "Q4_K_M", "Q8_0")] == [
        ["m-F16.gguf"],
        ["m-Q4_K_M.gguf"],
        parts,
    ]
    with pytest.raises(ModelError, match="no Q4_K GGUF file; it has: .*m-Q4_K_M.gguf"):
        choose_gguf_files(names, "r", "Q4_K")
