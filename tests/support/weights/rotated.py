"""Folds a Hadamard rotation into a model's matrices, as Ternary Bonsai 2 has it."""

import json
import re
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

FOLDED = re.compile(r"(proj|qkv|_z|lm_head|embed_tokens)(\.weight)?$")


def write_rotated(source, folder, block, with_signs=True, dtype=torch.float32):
    """The rotated model computes what its source does."""
    matrix = torch.ones(1, 1)
    while len(matrix) < block:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    tensors, signs, listed = load_file(source / "model.safetensors"), {}, []
    for name, values in tensors.items():
        if FOLDED.search(name):
            width = values.shape[-1]
            signs[width] = np.random.default_rng(width).choice([1, -1] if with_signs else [1], width).tolist()
            blocks = (values.float() * torch.tensor(signs[width])).unflatten(-1, (-1, block))
            tensors[name] = (blocks @ matrix / block**0.5).flatten(-2).to(dtype)
            role = "inverse-after-lookup" if "embed_tokens" in name else "fold-before-matmul"
            listed.append({"name": name, "axis": -1, "role": role})
    is_tied = "lm_head.weight" not in tensors
    manifest = {
        "schema_version": 3 if is_tied else 2,
        "kind": "hadamard-weight-fold",
        "status": "requires-matching-runtime",
        "tied_output": is_tied,
        "transform": {
            "name": "normalized-signed-sylvester-walsh-hadamard",
            "block_size": block,
            "sign_mode": "explicit" if with_signs else "identity",
        },
        "tensors": listed,
    }
    shutil.copytree(source, folder)
    save_file(tensors, folder / "model.safetensors")
    (folder / "hadamard_packing.json").write_text(
        json.dumps(manifest | {"signs": signs} if with_signs else manifest)
    )
    return folder
