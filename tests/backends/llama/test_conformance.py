"""llama.cpp is a second judge of our GGUF reader and tokenizers, and transformers is a judge of both."""

import json

import gguf
import llama_cpp
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from tests.backends.llama.rig import FLOAT32, Rig
from tests.support import FIXTURES
from tests.support.scripts.golden import FOLDERS, PROMPT, REQUEST
from tests.support.scripts.make_llama_fixtures import AS_PUBLISHED, FOLDER, FOREIGN
from tests.support.weights import gguf_files
from warmstate import Engine
from warmstate.models.families import FAMILIES, family_of_gguf
from warmstate.models.formats.gguf import read_gguf
from warmstate.models.formats.gguf_tokenizer import GgufTokenizer
from warmstate.models.formats.pre_tokenizers import PRE_TOKENIZERS

EXPECTED = json.loads((FOLDER / "expected.json").read_text())
SHARED = [
    *(FOLDER / f"{name}.gguf" for name in AS_PUBLISHED),
    *(FIXTURES / f"gguf/{name}-BF16.gguf" for name in FOLDERS if name not in AS_PUBLISHED),
    *(FIXTURES / f"gguf/{name}-fused-BF16.gguf" for name in ("qwen3_5_moe", "qwen3_next", "gpt_oss")),
    FIXTURES / "gguf/qwen3_5_head-BF16.gguf",
    *(FIXTURES / f"gguf/{name}-rotated.gguf" for name in ("qwen3_5", "qwen3")),
]
TOLERANCE = 5e-3  # llama.cpp keeps some activations in float16, even where the weights are float32.
# llama.cpp only approximates the published patterns of these, and differs on this part of the sample.
APPROXIMATED = {"kimi-k2": " हिन्दी", "tiny_aya": "  1234567", "cohere2moe": "  1234567"}
SAMPLE = (
    "It's camelCase, and HTTPServer's I'LL go/\n/ there!!\r\n\r\n  1234567 + 89.5% <a href=\"x\">(y)</a>\n"
    "\tdef f(x):   return x**2  # größe é 平方根です 🙂 квадрат हिन्दी $5 `q` ~\n\n\n   .end  "
)


def test_every_family_is_compared():
    compared = [family_of_gguf(read_gguf(file)[0]["general.architecture"]) for file in SHARED]
    assert all(family in compared for family in FAMILIES)


@pytest.mark.parametrize("file", SHARED, ids=lambda file: file.stem)
def test_our_kernels_and_llama_cpps_read_a_file_alike(file, widened):
    with Engine(widened(file), backend="cpu", kv_dtype="float32", cache_memory="8MiB", threads=1) as engine:
        ours = engine.generate(PROMPT, **REQUEST | {"logprobs": 20})
    # Flash attention would round to float16, which a deep model such as a looped one magnifies.
    options = {"flash_attn": False, "type_k": 0, "type_v": 0, "logits_all": True, "verbose": False}
    theirs = llama_cpp.Llama(str(widened(file)), n_ctx=256, n_threads=1, n_threads_batch=1, **options)
    theirs.eval(PROMPT + list(ours.tokens))
    rows = theirs.logits_to_logprobs(theirs.scores[len(PROMPT) - 1 : theirs.n_tokens])
    pairs = zip(rows, ours.logprobs, strict=False)
    assert max(abs(row[token] - value) for row, entry in pairs for token, value in entry.top) < TOLERANCE


@pytest.mark.parametrize(
    "name", ["qwen3_5-rotated", "qwen3_5_wide-fp8-tensor", "lfm3-BF16", "muse_glimmer-BF16"]
)
def test_the_llama_backend_takes_the_newer_files(name):
    """Unwidened, llama.cpp rounds its activations."""
    answers = []
    for backend in ("cpu", "llama"):
        with Engine(
            FIXTURES / f"gguf/{name}.gguf", backend=backend, cache_memory="8MiB", max_model_len=256
        ) as engine:
            answers.append(dict(engine.generate(PROMPT, **REQUEST | {"logprobs": 20}).logprobs[0].top))
    assert max(abs(value - answers[1][token]) for token, value in list(answers[0].items())[:5]) < 0.08


@pytest.mark.parametrize("name", [*FOREIGN, *AS_PUBLISHED])
def test_a_converted_file_agrees_with_transformers(name, widened):
    rig = Rig(widened(FOLDER / f"{name}.gguf"), **FLOAT32)
    for _ in ("cold", "from the cache"):
        (sample,) = rig.samples[rig.ask(PROMPT, reply=1)]
        assert max(abs(value - EXPECTED[name][token]) for token, value in sample.top_logprobs) < TOLERANCE


@pytest.fixture(scope="module")
def vocabulary():
    """Its merges cross every boundary in the sample, so any other split of the text gives other tokens."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=3000, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    pieces = [SAMPLE[start : start + length] for start in range(len(SAMPLE)) for length in range(2, 9)]
    trained.train_from_iterator(pieces, trainer)
    stored = json.loads(trained.to_str())["model"]
    tokens = [*sorted(stored["vocab"], key=stored["vocab"].get), "<s>"]
    return {
        "general.architecture": "llama",
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(gguf.TokenType.NORMAL)] * (len(tokens) - 1)
        + [int(gguf.TokenType.CONTROL)],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in stored["merges"]],
        "tokenizer.ggml.bos_token_id": len(tokens) - 1,
        "tokenizer.ggml.eos_token_id": len(tokens) - 1,
    }


@pytest.mark.parametrize("name", [name for name, pre in PRE_TOKENIZERS.items() if not pre.like_sentencepiece])
def test_each_pre_tokenizer_splits_text_as_llama_cpp_does(tmp_path, vocabulary, name):
    file = gguf_files.write(tmp_path / "file", vocabulary | {"tokenizer.ggml.pre": name}, {})
    options = llama_cpp.llama_model_default_params()
    options.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(str(file).encode(), options)
    sample = SAMPLE.replace(APPROXIMATED.get(name, ""), "")
    data, theirs = sample.encode(), (llama_cpp.llama_token * 1000)()
    count = llama_cpp.llama_tokenize(
        llama_cpp.llama_model_get_vocab(model), data, len(data), theirs, 1000, True, False
    )
    ours = GgufTokenizer(read_gguf(file)[0]).build()
    assert ours.encode(sample).tokens == [ours.id_to_token(token) for token in theirs[:count]]
