"""These models are `tiny` with the template and the special tokens of another tool format."""

import json
import shutil
from functools import cache

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

# These are the special tokens of each published template. BOS and EOS come first.
SPECIAL_TOKENS = {
    "gemma_4": [
        *("<bos>", "<eos>", "<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", "<|tool>"),
        *("<tool|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'),
        "<|image|>",
    ],
    "gpt_oss": [
        *("<|startoftext|>", "<|return|>", "<|constrain|>", "<|channel|>", "<|start|>", "<|end|>"),
        *("<|message|>", "<|call|>"),
    ],
    "lfm2_5": ["<|startoftext|>", "<|im_end|>", "<|tool_call_start|>", "<|tool_call_end|>"],
    "nemotron_3_nano": ["<s>", "<|im_end|>"],
    "glm_4_7": ["[gMASK]", "<|user|>", "<sop>", "<|system|>", "<|assistant|>", "<|observation|>"],
    "devstral": [
        *("<s>", "</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[AVAILABLE_TOOLS]"),
        *("[/AVAILABLE_TOOLS]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
        *("[THINK]", "[/THINK]"),
    ],
    "qwen3_8": ["<|endoftext|>", "<|im_end|>"],
    "inkling_2": [
        *("<|endoftext|>", "<|content_model_end_sampling|>", "<|message_user|>", "<|message_model|>"),
        *("<|message_system|>", "<|message_tool|>", "<|content_text|>", "<|content_thinking|>"),
        *("<|content_xml|>", "<|content_invoke_tool_json|>", "<|end_message|>"),
    ],
    "muse_glimmer": [
        "<|begin_of_text|>",
        "<|end_of_text|>",
        "<|start|>",
        "<|message|>",
        "<|eom|>",
        "<|eot|>",
    ],
    "lfm3": ["<|startoftext|>", "<|im_end|>"],
}
# These are the special tokens of each template in tests/fixtures/templates.
OWN_SPECIAL_TOKENS = {
    **dict.fromkeys(("xml_calls", "json_calls", "json_list_calls"), SPECIAL_TOKENS["qwen3_8"]),
    "llama3_calls": [
        "<|begin_of_text|>",
        "<|eot_id|>",
        "<|start_header_id|>",
        "<|end_header_id|>",
        "<|python_tag|>",
    ],
    "gemma_calls": SPECIAL_TOKENS["gemma_4"],
    "harmony_calls": SPECIAL_TOKENS["gpt_oss"],
    "pythonic_calls": SPECIAL_TOKENS["lfm2_5"],
    "glm_calls": SPECIAL_TOKENS["glm_4_7"],
    "mistral_calls": SPECIAL_TOKENS["devstral"],
    "inkling_calls": SPECIAL_TOKENS["inkling_2"],
    "atem_calls": SPECIAL_TOKENS["muse_glimmer"],
}


def special_tokens(name):
    return (SPECIAL_TOKENS | OWN_SPECIAL_TOKENS)[name]


def like_sentencepiece(source):
    """Returns a tokenizer like Gemma's with the same words and ids. All but ASCII falls back to bytes."""
    stored = json.loads(source.to_str())["model"]
    spare = iter([*(f"<0x{byte:02X}>" for byte in range(256)), *(f"<unused{n}>" for n in range(9999))])

    @cache
    def spelled(token):
        text = source.decoder.decode([token])
        return text.replace(" ", "▁") if text.isascii() else None

    vocabulary = {spelled(token) or next(spare): number for token, number in stored["vocab"].items()}
    merges = [(spelled(a), spelled(b)) for a, b in stored["merges"] if spelled(a) and spelled(b)]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return tokenizer


def make_tagged_model(tiny, template, folder):
    """Writes the model for a template file, which is one of ours or a published one."""
    folder.mkdir()
    tokenizer, special = Tokenizer.from_file(str(tiny / "tokenizer.json")), special_tokens(template.stem)
    if template.stem.startswith("gemma"):
        tokenizer = like_sentencepiece(tokenizer)
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in special])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": special[0], "eos_token": special[1]})
    )
    (folder / "chat_template.jinja").write_text(template.read_text())
    config = json.loads((tiny / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"eos_token_id": tokenizer.token_to_id(special[1])})
    )
    for name in ("model.safetensors", "README.md"):
        shutil.copy(tiny / name, folder)
    return folder
