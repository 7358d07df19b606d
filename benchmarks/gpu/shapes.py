"""Makes models of published shapes with random weights, in seconds and with no network."""

import json
import math
import shutil
from pathlib import Path
from unittest.mock import patch

import torch
import transformers

from tests.support.models import MODELS, attention, delta, initialise, mamba, mixture

VOCABULARY = {"vocab_size": 248320, "tie_word_embeddings": False}
LLAMA_8B = attention(2, 4096, 14336, 32, 8, 128)
SHAPES = {
    "27b": ("qwen3_5_text", delta(attention(64, 5120, 17408, 24, 4, 256), 16, 48, 128, **VOCABULARY)),
    "0.8b": MODELS["0.8b"],
    "27b-cut": MODELS["27b-cut"],
    "35b-a3b-cut": MODELS["35b-a3b-cut"],
    "moe-cut": (
        "qwen3_5_moe_text",
        delta(attention(4, 2048, 512, 16, 2, 256), 16, 32, 128, **mixture(32, 8, 512)),
    ),
    "granite-cut": (
        "granitemoehybrid",
        mamba(
            attention(3, 1536, 512, 12, 4, 128), "MAM", 48, 128, num_local_experts=64, num_experts_per_tok=6
        ),
    ),
    "llama-cut": ("llama", LLAMA_8B),
    # This is small enough for Triton's interpreter.
    "rehearsal": (
        "qwen3_5_text",
        delta(attention(2, 32, 32, 2, 1, 32), 1, 1, 16, vocab_size=320, full_attention_interval=2),
    ),
}
TOKENIZER = Path(__file__).parents[2] / "tests/fixtures/models/qwen3_5"
NOISE_VALUES = 10_000_019  # This is a prime, so that no two rows of a matrix are the same.


def config_of(name):
    model_type, settings = SHAPES[name]
    common = {"vocab_size": 4096, "max_position_embeddings": 262144, "eos_token_id": 1}
    return transformers.AutoConfig.for_model(model_type, **common | settings)


def random_model(name, device):
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config_of(name), dtype=torch.bfloat16)
        initialise(model, slice(None))
    return model.eval()


def add_tokenizer(folder):
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "README.md"):
        shutil.copy(TOKENIZER / name, folder)


# A model with overlapping tensors loads only under this patch.
allow_overlap = patch("warmstate.models.formats.safetensors.check_apart", lambda extents: None)


def write_overlapping(name, folder, noise=True):
    """All tensors begin at one place, so the file is as long as the largest. Returns their shapes."""
    config = config_of(name)
    with torch.device("meta"):
        shapes = {
            key: each.shape
            for key, each in transformers.AutoModelForCausalLM.from_config(config).named_parameters()
        }
    config.save_pretrained(folder)
    add_tokenizer(folder)
    entries = {
        key: {"dtype": "BF16", "shape": list(shape), "data_offsets": [0, 2 * math.prod(shape)]}
        for key, shape in shapes.items()
    }
    header = json.dumps(entries).encode()
    end = 8 + len(header) + 2 * max(map(math.prod, shapes.values()))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        if noise:
            values = (
                torch.randn(NOISE_VALUES, generator=torch.Generator().manual_seed(0))
                * config.hidden_size**-0.5
            )
            while file.tell() < end:
                file.write(values.bfloat16().view(torch.uint8).numpy().data)
        file.truncate(end)
    return shapes
