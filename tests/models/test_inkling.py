"""These tests cover what is particular to Inkling 2. test_conformance.py has the rest."""

import json
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import FIXTURES
from tests.support.judge import gap, judge_of
from tests.support.models import attention, initialise, inkling
from tests.support.scripts.golden import PROMPT, REQUEST
from tests.support.scripts.make_fixtures import INKLING, make_tokenizer, save_model
from tests.support.weights.model_files import FOLDER, OWN_KERNELS, copy_with
from warmstate import Engine
from warmstate.core.backend_choice import find_model
from warmstate.errors import ModelError, RequestError
from warmstate.models.inventory import weight_sizes
from warmstate.models.model import read_memory

LOOPED = FIXTURES / "models/inkling2_loop"
TOKENS = INKLING["unpadded_vocab_size"]


def answer(path, prompt=PROMPT, **options):
    with Engine(path, kv_dtype="float32", cache_memory="16MiB", **options) as engine:
        return engine.generate(prompt, **REQUEST)


@pytest.mark.parametrize("path", [LOOPED, FOLDER / "inkling2_loop-BF16.gguf"], ids=["folder", "gguf"])
def test_padded_rows_are_never_drawn_and_take_no_probability(path):
    assert load_file(LOOPED / "model.safetensors")["model.llm.unembed.weight"][TOKENS:].abs().mean() > 0.5
    with Engine(path, kv_dtype="float32", cache_memory="16MiB") as engine:
        reply = engine.generate(PROMPT, max_tokens=60, temperature=2.0, seed=0, ignore_eos=True, logprobs=20)
        with pytest.raises(RequestError, match="out of range"):
            engine.generate([TOKENS])
    assert max(reply.tokens) < TOKENS and gap(judge_of(LOOPED), PROMPT, reply) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("is_published", [True, False])
def test_a_model_with_a_vision_tower_loads_under_either_set_of_names(tmp_path, is_published):
    text = json.loads((LOOPED / "config.json").read_text())
    tower = {"text_hidden_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    model = transformers.Inkling2LoopForConditionalGeneration(
        transformers.Inkling2LoopConfig(text_config=text, vision_config=tower)
    )
    initialise(model, list(range(TOKENS)))
    model.save_pretrained(tmp_path, save_original_format=is_published)
    make_tokenizer().save_pretrained(tmp_path)
    assert any(".llm." in name for name in load_file(tmp_path / "model.safetensors")) == is_published
    assert gap(model.eval(), PROMPT, answer(tmp_path)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("case", range(8))
def test_other_sizes_match_transformers(tmp_path, case):
    pick = random.Random(case).choice
    block, kv_heads, blocks = pick([1, 2, 3]), pick([1, 2, 3]), pick([2, 3])
    kinds = "".join(pick("SSA") for _ in range(block * blocks - 1)) + "A" + "S" * pick([0, 1])
    sizes = attention(
        0, pick([32, 48, 80]), pick([24, 40]), kv_heads * pick([1, 3]), kv_heads, pick([16, 48])
    )
    loop = (block, block * pick([2, blocks]), pick([1, 2, 4]), pick([4, 40]))
    own = {
        "d_rel": pick([1, 4, 16, 20]),
        "rel_extent": pick([1, 7, 64, 300]),
        "conv_kernel_size": pick([2, 4, 7]),
    }
    own |= {"n_layers_per_attn_res_block": block}
    save_model(
        tmp_path,
        "inkling2_loop_text",
        inkling(sizes, kinds, pick([2, 9, 64, 100]), 5, 2, loop, **INKLING | own),
    )
    prompt = PROMPT * 3
    assert gap(judge_of(tmp_path), prompt, answer(tmp_path, prompt, step_tokens=90, threads=3)) < 1e-3


def test_the_published_sizes_keep_memory_for_every_pass(tmp_path):
    transformers.Inkling2LoopConfig().save_pretrained(tmp_path)
    sizes, row = read_memory(tmp_path / "config.json").sizes("bfloat16"), 2 * 8 * 128 * 2
    assert (sizes.kv_bytes_per_token, sizes.window_bytes_per_token) == (8 * row, 40 * row)
    assert (sizes.window_tokens, sizes.state_bytes) == (1024, 48 * 3 * 4 * 2 * (1024 + 2304))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"attn_res_normalize_values": False}, "attn_res_normalize_values"),
        ({"loop_config": {"core_start": 0}}, "the loop from layer 0"),
        ({"loop_config": {"core_end": 9}}, "within the 4 layers"),
        ({"n_layers_per_attn_res_block": 2}, "whole blocks of 2"),
        ({"unpadded_vocab_size": 400}, "embed_tokens"),
    ],
)
def test_a_config_that_cannot_run_is_named(tmp_path, changes, cause):
    with pytest.raises(ModelError, match=cause):
        weight_sizes(find_model(copy_with(tmp_path, "inkling2_loop", **changes), OWN_KERNELS))


def test_a_tensor_under_both_of_its_names_is_refused(tmp_path):
    file = copy_with(tmp_path, "inkling2_loop") / "model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {"lm_head.weight": tensors["model.llm.unembed.weight"].clone()}, file)
    with pytest.raises(ModelError, match="both the tensors"):
        find_model(file.parent)


def test_the_torch_backend_says_where_the_model_runs():
    with pytest.raises(ModelError, match="lacks the op relative_attention.*--backend cpu"):
        Engine(LOOPED, backend="torch", device="cpu")
