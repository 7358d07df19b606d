"""These tests load configs, templates and tokenizers as people bring them."""

import json
from pathlib import Path

import pytest
import tokenizers
from safetensors.torch import load_file, save_file

from tests.support.judge import gap, judge_of
from tests.support.scripts.golden import FIXTURES, FOLDERS, PROMPT, REQUEST
from tests.support.servers import Server, cached, run_cli
from tests.support.weights import gguf_files
from tests.support.weights.model_files import copy_with
from warmstate import Engine, WarmstateError
from warmstate.core.backend_choice import find_model
from warmstate.frontend.prompt.template_file import read_template_file
from warmstate.frontend.tokenizer_bundle import TokenizerBundle
from warmstate.models.model import read_memory

QUICK = ("qwen3_5_moe", "granite_dense", "gemma4_shared")
TEMPLATE = "{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}"


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FOLDERS]
)
def test_a_value_of_the_wrong_type_is_named_or_has_no_effect(tmp_path, name):
    good = find_model(FIXTURES / "models" / name)
    settings = {**good.settings, "text_config": None}  # A nested setting would hide the wrong value.
    named = set()
    for key, value in settings.items():
        for wrong in (
            "7" if not isinstance(value, str | None) else [7],
            [[]],
            -1.5 if type(value) is int else {"a": []},
        ):
            if key == "rope_parameters" and isinstance(wrong, dict):
                continue
            try:
                model = find_model(copy_with(tmp_path, name, **settings | {key: wrong}))
                assert (model.config, model.rope) == (good.config, good.rope)
            except WarmstateError as error:
                assert f"'{key}'" in str(error)
                named.add(key)
    (eps,) = {"rms_norm_eps", "norm_eps", "layer_norm_epsilon"} & set(good.settings)
    rope = {"rope_parameters"} if good.config.rotates(0) or name.startswith("granite") else set()
    assert named >= {"model_type", "hidden_size", "vocab_size", "eos_token_id", eps, *rope}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rope_parameters": {"rope_theta": "1e6"}}, "'rope_theta' should be a valid number, not '1e6'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope' is not supported"),
        ({"text_config": []}, None),
        ({"text_config": "x"}, "'text_config' should be an object"),
        ({"eos_token_id": "x"}, "config, 'eos_token_id' should be a valid integer, not 'x'"),
        ({"hidden_size": 32.0}, None),
        ({"hidden_size": None}, "has no 'hidden_size'"),
        ({"vocab_size": None}, "has no 'vocab_size'"),
        ({"num_key_value_heads": 3}, "must be a multiple of 'num_key_value_heads'"),
        ({"num_experts_per_tok": 9}, "'num_experts_per_tok' must be at most 4"),
    ],
)
def test_configs_that_people_edit(tmp_path, changes, cause):
    folder = copy_with(tmp_path, "qwen3_5_moe", **changes)
    if cause is None:
        Engine(folder, cache_memory="1MiB").close()
    else:
        with pytest.raises(WarmstateError, match=cause):
            Engine(folder)


def test_published_configs_are_sized(shared):
    expected = {"Qwen3-30B-A3B": (98304, 0), "qwen2.5_7b": (57344, 0), "Qwen3.8-27B": (65536, 48)}
    for name, sizes in expected.items():
        shape = read_memory(shared / f"data/configs/{name}.config.json")
        assert (shape.kv_bytes_per_token("bfloat16"), shape.state_layers) == sizes
    delta_net = 4 * (3 * 10240 + 48 * 128 * 128)
    expected = {
        "LFM2.5-350M": (6 * 8 * 64 * 4, 10 * 2 * 1024 * 4),
        "gpt-oss-20b": (12 * 8 * 64 * 4, 12 * 128 * 8 * 64 * 4),
        "gemma-4-26B-A4B": (5 * 2 * 512 * 4, 25 * 1024 * 8 * 256 * 4),
        "Qwen3.8-Flash-Next": (12 * (2 * 256 * 4 + 128 * 2), 36 * delta_net + 9 * 10240 * 4 + 64),
    }
    for name, sizes in expected.items():
        found = read_memory(shared / f"data/configs/{name}.config.json").sizes("bfloat16")
        assert (found.kv_bytes_per_token, found.checkpoint_bytes) == sizes


def test_replay_refuses_a_family_that_it_cannot_size_but_not_one_that_only_cannot_run(tmp_path):
    (tmp_path / "trace").write_text('{"prompt": [1, 2, 3]}')
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    results = []
    for config in ({"model_type": "jamba"}, {"model_type": "mistral", "quantization_config": {"bits": 4}}):
        (tmp_path / "c.json").write_text(json.dumps(sizes | config))
        results.append(
            run_cli("replay", tmp_path / "trace", "--model", tmp_path / "c.json", "--cache-memory", "1MB")
        )
    assert results[0].returncode == 1 and "'jamba' is not supported" in results[0].stderr
    assert "512 B a token" in results[1].stdout


def test_yarn_added_to_a_published_config_stretches_the_context(tmp_path):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    old_style = {
        "rope_parameters": None,
        "rope_theta": 1e4,
        "rope_scaling": scaling,
        "max_position_embeddings": 64,
    }
    with Engine(copy_with(tmp_path, "qwen2", **old_style), kv_dtype="float32", cache_memory="1MiB") as engine:
        assert gap(judge_of(FIXTURES / "models/qwen2"), PROMPT, engine.generate(PROMPT, **REQUEST)) < 1e-3


def test_repeated_prefixes_are_accepted_and_mlx_weights_are_not(tmp_path):
    folder, tensors = copy_with(tmp_path, "qwen3_5"), load_file(FIXTURES / "models/qwen3_5/model.safetensors")
    prefixed = {
        "model." + "language_model." * 3 + name.removeprefix("model."): x for name, x in tensors.items()
    }
    save_file(prefixed, folder / "model.safetensors")
    with Engine(folder, kv_dtype="float32", cache_memory="1MiB") as engine:
        assert gap(judge_of(FIXTURES / "models/qwen3_5"), PROMPT, engine.generate(PROMPT, **REQUEST)) < 1e-3
    turned = {name: x.transpose(1, 2).contiguous() if "conv1d" in name else x for name, x in tensors.items()}
    save_file(turned, folder / "model.safetensors")
    with pytest.raises(WarmstateError, match="MLX"):
        Engine(folder)


def test_a_model_with_no_generation_config_gets_its_familys_defaults(tmp_path):
    folder = copy_with(tmp_path, "qwen3_5")
    assert find_model(folder).sampling == {}
    (folder / "generation_config.json").unlink()
    with Server(folder) as server:
        assert "temperature 1, top_p 0.95, top_k 20, from its family's advice" in server.log
        default, same, free = (
            server.post("/v1/completions", prompt=PROMPT, seed=1, ignore_eos=True, **given)["choices"]
            for given in ({}, {"top_k": 20, "top_p": 0.95}, {"top_k": 0, "top_p": 1})
        )
    assert default == same != free
    file = FIXTURES / "gguf/qwen3-BF16.gguf"
    own = gguf_files.changed(file, tmp_path / "own.gguf", **{"general.sampling.temp": 0.5})
    assert [find_model(each).sampling["temperature"] for each in (file, own)] == [0.6, 0.5]


def test_smollm2_splits_digits_first_and_its_gguf_stops_where_llama_cpp_does(model, tmp_path):
    folder, texts = model("smollm2"), ["Steps:\n\n1.", "a  12\t\t345 ½²", Path(__file__).read_text()]
    metadata = gguf_files.tokenizer_metadata(folder, "smollm")
    file = gguf_files.changed(FIXTURES / "gguf/llama3-BF16.gguf", tmp_path / "smol.gguf", **metadata)
    judge = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for source in (folder, file):
        bundle = TokenizerBundle(find_model(source))
        assert [bundle.tokenizer.encode(text).ids for text in texts] == [
            judge.encode(text).ids for text in texts
        ]
    assert set(map(judge.id_to_token, bundle.stop_tokens)) == {"<|im_end|>", "<|endoftext|>", "<reponame>"}


@pytest.mark.parametrize(
    "content",
    [
        TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps({"chat_template": TEMPLATE}).encode(),
        json.dumps(
            {"chat_template": [{"name": "x", "template": "?"}, {"name": "default", "template": TEMPLATE}]}
        ).encode(),
        json.dumps(TEMPLATE).encode(),
    ],
)
def test_every_form_of_a_template_file_gives_the_template(tmp_path, content):
    (tmp_path / "template").write_bytes(content)
    assert read_template_file(tmp_path / "template") == TEMPLATE


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.jinja", "", "drops the messages"),
        ("t.jinja", "chatml\n", "drops the messages"),
        ("t.jinja", "{{ range .Messages }}{{ .Content }}{{ end }}", "drops the messages"),
        (
            "t.jinja",
            "{% for m in messages %}{{ m.role }}{{ m.text }}{% endfor %}",
            "drops the user's message",
        ),
        ("t.json", '{"eos_token": "x"}', "no default chat_template"),
        ("t.json", '{"chat_template": "{{ messages }}",}', "not valid JSON"),
    ],
)
def test_a_template_that_drops_the_messages_is_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(WarmstateError, match=cause):
        Engine(FIXTURES / "models/qwen3_5", chat_template=tmp_path / name, cache_memory="1MiB")


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
@pytest.mark.slow
def test_the_grafted_hybrid_holds_a_cached_chat_and_matches_transformers(model, tmp_path, form):
    folder = model("talking")
    source = (
        folder if form == "safetensors" else gguf_files.convert_talking_hybrid(folder, tmp_path / "t.gguf")
    )
    history, responses = [], []
    with Server(source, "--cache-memory", "512MiB") as server:
        for question in ("What is the capital of France?", "What is the capital of Italy?"):
            history.append({"role": "user", "content": question})
            response = server.openai.chat.completions.create(
                model="m", messages=history, temperature=0, max_tokens=40
            )
            history.append({"role": "assistant", "content": response.choices[0].message.content})
            responses.append(response.model_dump())
    assert "Paris" in history[1]["content"] and "Rome" in history[3]["content"]
    assert cached(responses[1]) >= responses[0]["usage"]["total_tokens"] - 1
    with Engine(source, kv_dtype="float32", cache_memory="256MiB") as engine:
        prompt = list(range(1000, 1080))
        assert gap(judge_of(folder), prompt, engine.generate(prompt, **REQUEST)) < 1e-3


def test_a_model_says_in_its_card_that_its_weights_are_random(model, tmp_path):
    file = FIXTURES / "gguf/qwen3-BF16.gguf"
    folder = copy_with(tmp_path, "qwen3")
    assert all(find_model(each).has_random_weights for each in (model("tiny"), folder, file))
    untagged = gguf_files.changed(file, tmp_path / "m.gguf", **{"general.tags": None})
    assert not find_model(untagged).has_random_weights
    for card in ("It has no random-weights.", "---\ntags: [chat]\n---\n", "---\ntags: [\n---\n"):
        (folder / "README.md").write_text(card)
        assert not find_model(folder).has_random_weights
