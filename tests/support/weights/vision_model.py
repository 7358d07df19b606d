"""These helpers make a small Qwen3.5 with a vision tower like the published ones, and pictures to show it.

    python -m tests.support.weights.vision_model LLAMA_CPP_SOURCE

writes tests/fixtures/vision.
"""

import base64
import io
import json
import re
import subprocess
import sys

import numpy as np
import torch
import transformers
from PIL import Image

from tests import support
from tests.support.weights.ties import with_ties_by_position

FIXTURES = support.FIXTURES / "vision"
TAGS = {
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
}
# Neither the head size nor the MLP's width is a multiple of 32, as in the larger published towers.
TOWER = {
    "depth": 2,
    "hidden_size": 144,
    "num_heads": 2,
    "intermediate_size": 208,
    "num_position_embeddings": 64,
}
PROCESSOR = {
    "size": {"shortest_edge": 4096, "longest_edge": 1 << 24},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.4, 0.6],
    "image_std": [0.5, 0.3, 0.4],
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "processor_class": "Qwen3VLProcessor",
}


def make_vision_model(folder, seed=0, language_model="tiny"):
    from tests.support import models

    tokenizer = transformers.AutoTokenizer.from_pretrained(models.SMOLLM2)
    tokenizer.add_tokens(models.TAGS)
    tokenizer.chat_template = (models.TEMPLATES / "xml_calls.jinja").read_text()
    tokenizer.model_max_length = 262144
    words = [number for token, number in tokenizer.get_vocab().items() if re.fullmatch("Ġ[a-z]{3,}", token)]
    model_type, text = models.MODELS[language_model]
    text = text | {"vocab_size": 49216, "max_position_embeddings": 262144}
    torch.manual_seed(seed)
    _save(folder, tokenizer, words, text, TOWER, PROCESSOR, model_type.removesuffix("_text"))


def write_fixtures(llama_cpp_source):
    """Writes a far smaller model, and what llama.cpp's converter makes of it."""
    from tests.support.scripts.make_fixtures import HYBRID, Tools, delta, make_tokenizer

    text = delta(HYBRID, 2, 4, 16, vocab_size=320)
    tower = TOWER | {"hidden_size": 32, "intermediate_size": 64, "patch_size": 4}
    # An mmproj does not state the bounds, so they are the published ones.
    processor = PROCESSOR | {"patch_size": 4, "size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}}
    torch.manual_seed(0)
    _save(FIXTURES / "model", make_tokenizer(), list(range(300)), text, tower, processor)
    tools = Tools(llama_cpp_source, "")
    (FIXTURES / "gguf").mkdir(exist_ok=True)
    tools.convert(FIXTURES / "model", FIXTURES / "gguf/m-BF16.gguf", "bf16")
    for kind in ("bf16", "q8_0"):
        command = [
            sys.executable,
            f"{llama_cpp_source}/convert_hf_to_gguf.py",
            FIXTURES / "model",
            "--mmproj",
        ]
        file = FIXTURES / f"gguf/mmproj-{kind.upper()}.gguf"
        subprocess.run([*command, "--outfile", file, "--outtype", kind], check=True)


def _save(folder, tokenizer, words, text, tower, processor, model_type="qwen3_5"):
    from tests.support.models import initialise, mark_as_random

    tokenizer.add_tokens(list(TAGS.values()), special_tokens=True)
    # The sections are unusual, and the base is so low that even a small image's positions turn every pair.
    rope = {"rope_theta": 50.0, "partial_rotary_factor": 0.5, "mrope_section": [4, 2, 2]}
    own = {"rope_parameters": text["rope_parameters"] | rope, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text | own | {"tie_word_embeddings": True},
        vision_config=tower | {"out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=True,
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(tag) for name, tag in TAGS.items()},
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    initialise(model, words)
    with torch.no_grad():
        patches = model.model.visual.patch_embed.proj.weight
        patches.normal_(std=patches[0].numel() ** -0.5)
        model.model.visual.pos_embed.weight.normal_(std=0.5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    mark_as_random(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor, indent=2) + "\n")


def picture(width, height, seed=0):
    """Returns a picture of blotches with noise on them."""
    random = np.random.default_rng([width, height, seed])
    blotches = Image.fromarray(random.integers(0, 200, (6, 6, 3), np.uint8)).resize((width, height))
    return Image.fromarray(
        np.asarray(blotches) // 5 * 4 + random.integers(0, 50, (height, width, 3), np.uint8)
    )


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def base64_of(image):
    return base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{base64_of(image)}"


def image_part(image):
    return {"type": "image_url", "image_url": {"url": data_url(image)}}


def user(*parts):
    """Returns a message of texts, pictures and files."""
    content = [
        {"type": "text", "text": each} if isinstance(each, str) else image_part(each) for each in parts
    ]
    return {"role": "user", "content": content}


class Judge:
    """This runs the model in transformers, with transformers' own image processor."""

    def __init__(self, folder):
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

        model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.model = with_ties_by_position(model)
        self.processor = Qwen2VLImageProcessorPil.from_pretrained(folder)
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    def prompt(self, *parts):
        """Returns the tokens of one user message, and what else the model needs for it."""
        inputs = self.processor([each for each in parts if not isinstance(each, str)], return_tensors="pt")
        counts = iter((inputs["image_grid_thw"].prod(dim=1) // 4).tolist())
        start, end, pad, _ = TAGS.values()
        text = "".join(each if isinstance(each, str) else start + pad * next(counts) + end for each in parts)
        rendered = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": text}],
            add_generation_prompt=True,
            tokenize=False,
            enable_thinking=False,
        )
        return self.tokenizer.encode(rendered, add_special_tokens=False), inputs

    @torch.no_grad()
    def gap(self, parts, completion):
        """Returns the largest difference among the reply's log-probabilities."""
        prompt, inputs = self.prompt(*parts)
        assert completion.prompt_tokens == len(prompt)
        tokens = torch.tensor([prompt + list(completion.tokens[:-1])])
        kinds = (tokens == self.model.config.image_token_id).int()
        logits = self.model(
            tokens, mm_token_type_ids=kinds, logits_to_keep=len(completion.tokens), **inputs
        ).logits
        rows = zip(logits[0].log_softmax(dim=-1), completion.logprobs, strict=True)
        return max(abs(float(row[token]) - value) for row, entry in rows for token, value in entry.top)


if __name__ == "__main__":
    write_fixtures(sys.argv[1])
