"""These helpers store gpt-oss's experts in MXFP4, laid out as its published safetensors are."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

PROJECTIONS = ("gate_up_proj", "down_proj")


def to_blocks(weight):
    """Turns [experts, inputs, outputs] into the codes and the exponents of each 32 inputs."""
    groups = weight.float().transpose(1, 2).unflatten(2, (-1, 32))
    exponents = (groups.abs().amax(dim=3) / 6).log2().ceil()
    scaled = groups / exponents.exp2()[..., None]
    codes = (scaled[..., None] - torch.tensor(FP4_VALUES)).abs().argmin(dim=4).to(torch.uint8)
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous(), (exponents + 127).to(
        torch.uint8
    ).contiguous()


@torch.no_grad()
def round_experts(model):
    """Rounds the experts' weights, so that `pack_experts` loses nothing."""
    for name, weight in model.named_parameters():
        if name.endswith(PROJECTIONS):
            weight.copy_(convert_moe_packed_tensors(*to_blocks(weight)))


def pack_experts(folder):
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(PROJECTIONS)]:
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = to_blocks(tensors.pop(name))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    return folder
