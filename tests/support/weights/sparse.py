"""A sparse model of any size takes no room on the disk, since all its weights are zero.

    python -m tests.support.weights.sparse OUT_DIR LAYERS

A layer is 0.44 GB.
"""

import json
import math
import shutil
import sys
from pathlib import Path

from tests.support import FIXTURES

SOURCE = FIXTURES / "models/llama3"
HIDDEN, MLP, KEYS = 4096, 14336, 1024
LAYER = {
    **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (HIDDEN,)),
    **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (HIDDEN, HIDDEN)),
    **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (KEYS, HIDDEN)),
    **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (MLP, HIDDEN)),
    "mlp.down_proj": (HIDDEN, MLP),
}


def sparse_model(folder, layers):
    shutil.copytree(SOURCE, folder)
    config = json.loads((folder / "config.json").read_text())
    config |= {"hidden_size": HIDDEN, "intermediate_size": MLP, "num_hidden_layers": layers}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"embed_tokens": (config["vocab_size"], HIDDEN), "norm": (HIDDEN,)}
    shapes |= {f"layers.{layer}.{name}": shape for layer in range(layers) for name, shape in LAYER.items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return folder


if __name__ == "__main__":
    sparse_model(Path(sys.argv[1]), int(sys.argv[2]))
