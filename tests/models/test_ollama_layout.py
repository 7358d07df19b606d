"""Files rewritten as Ollama's converters write them give the bits of llama.cpp's."""

import gguf
import numpy as np
import pytest

from tests.support.weights import gguf_files
from tests.support.weights.model_files import FOLDER, top
from warmstate import Engine
from warmstate.core.backend_choice import find_model
from warmstate.frontend.tokenizer_bundle import TokenizerBundle


def rewritten(tmp_path, name, architecture=None, keys=(), names=(), extra=()):
    """The `keys` go under the architecture unless they are the tokenizer's, and None removes one."""
    metadata, tensors = gguf_files.read(FOLDER / f"{name}-BF16.gguf")
    old = metadata["general.architecture"]
    new = metadata["general.architecture"] = architecture or old
    metadata = {key.replace(f"{old}.", f"{new}."): value for key, value in metadata.items()}
    metadata |= {key if "tokenizer" in key else f"{new}.{key}": value for key, value in dict(keys).items()}
    for ours, theirs in dict(names).items():
        assert any(ours in key for key in tensors)
        tensors = {key.replace(ours, theirs): value for key, value in tensors.items()}
    tensors |= dict.fromkeys(extra, tensors["blk.0.attn_norm.weight"])
    return gguf_files.write(tmp_path / f"sha256-{name}", metadata, tensors)


def words(file):
    pre_tokenizer = TokenizerBundle(find_model(file)).tokenizer.backend.pre_tokenizer
    return [word for word, _ in pre_tokenizer.pre_tokenize_str("It's camelCase 12345")]


def test_gpt_oss(tmp_path):
    keys = {
        f"rope.scaling.{key}": None for key in ("type", "yarn_truncate", "yarn_beta_fast", "yarn_beta_slow")
    }
    keys |= {"expert_feed_forward_length": None, "tokenizer.ggml.pre": "default"}
    names = {"attn_output": "attn_out", "post_attention_norm": "ffn_norm", "attn_sinks.weight": "attn_sinks"}
    file = rewritten(tmp_path, "gpt_oss", "gptoss", keys, names)
    assert top(file) == top("gpt_oss-BF16.gguf") and "Ġcamel" in words(file)


def test_gemma4(tmp_path):
    keys = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "gemma4", "audio.block_count": 1}
    names = {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}
    towers = ("a.blk.0.attn_out.weight", "v.std_bias", "mm.a.fc.weight", "model.vision_tower.std_scale")
    file = rewritten(tmp_path, "gemma4_moe", None, keys, names, towers)
    assert top(file) == top("gemma4_moe-BF16.gguf")
    ours, theirs = (
        TokenizerBundle(find_model(each)).tokenizer for each in (FOLDER / "gemma4_moe-BF16.gguf", file)
    )
    assert ours.backend.to_str() == theirs.backend.to_str()


def test_gemma3_with_its_defaults_left_out_and_no_template(tmp_path):
    tokens = gguf_files.read(FOLDER / "gemma3-BF16.gguf")[0]
    keys = dict.fromkeys(("rope.scaling.type", "rope.scaling.factor", "rope.freq_base", "rope.freq_base_swa"))
    keys |= {
        "attention.layer_norm_rms_epsilon": None,
        "rope.local.freq_base": 1e3,
        "mm.tokens_per_image": 256,
    }
    keys |= {"tokenizer.chat_template": None, "tokenizer.ggml.bos_token_id": 0}
    keys["tokenizer.ggml.tokens"] = [*tokens["tokenizer.ggml.tokens"], "<image_soft_token>"]
    keys["tokenizer.ggml.token_type"] = [*tokens["tokenizer.ggml.token_type"], 4]
    file = rewritten(
        tmp_path, "gemma3", None, keys, extra=("v.post_layernorm.weight", "mm.mm_soft_emb_norm.weight")
    )
    assert top(file) == top("gemma3-BF16.gguf")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    tokenizer = TokenizerBundle(find_model(file)).tokenizer
    text = "<|im_start|><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\n"
    with Engine(file, cache_memory="4MiB") as engine:
        assert engine.chat(messages, max_tokens=1).prompt_tokens == len(tokenizer.encode(text))
    assert tokenizer.single_token("<image_soft_token>") is None


@pytest.mark.parametrize("name", ["nemotron_h", "nemotron_h_moe"])
def test_nemotron_with_its_towers(tmp_path, name):
    towers = ("a.blk.0.norm.weight", "v.cls_embd", "mm.norm.weight", "mtp.layers.0.norm.weight")
    file = rewritten(tmp_path, name, "nemotron_h_omni", {"vision.block_count": 1}, extra=towers)
    assert top(file) == top(f"{name}-BF16.gguf")


def test_nemotron_with_latent_experts(tmp_path):
    metadata, tensors = gguf_files.read(FOLDER / "nemotron_h_moe-BF16.gguf")
    random = np.random.default_rng(0)
    shapes = {"{down}": (16, 32), "{up}": (32, 16), "ffn_up_exps": (4, 32, 16), "ffn_down_exps": (4, 16, 32)}
    weights = {name: random.standard_normal(shape, np.float32) / 5 for name, shape in shapes.items()}
    answers = []
    for down, up, size in (
        ("ffn_latent_down", "ffn_latent_up", 16),
        ("ffn_latent_in", "ffn_latent_out", None),
    ):
        latent = {
            f"blk.1.{name.format(down=down, up=up)}.weight": (values, gguf.GGMLQuantizationType.F32)
            for name, values in weights.items()
        }
        keys = metadata | {"nemotron_h_moe.moe_latent_size": size}
        answers.append(top(gguf_files.write(tmp_path / down, keys, tensors | latent)))
    assert answers[0] == answers[1] != top("nemotron_h_moe-BF16.gguf")


def test_lfm2(tmp_path):
    keys = {"feed_forward_length": 48, "tokenizer.ggml.pre": "default"}
    file = rewritten(tmp_path, "lfm2", None, keys, {"token_embd_norm": "output_norm"})
    assert top(file) == top("lfm2-BF16.gguf") and words(file)[-2:] == ["123", "45"]


@pytest.mark.parametrize("pre", ["default", None])
def test_llama3(tmp_path, pre):
    tokens = gguf_files.read(FOLDER / "llama3-BF16.gguf")[0]["tokenizer.ggml.tokens"]
    keys = {"tokenizer.ggml.pre": pre, "tokenizer.ggml.tokens": ["<|eot_id|>", *tokens[1:]]}
    file = rewritten(tmp_path, "llama3", None, keys)
    assert words(file)[-2:] == ["123", "45"] and 0 in TokenizerBundle(find_model(file)).stop_tokens
