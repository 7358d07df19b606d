"""Rounds a model's matrices to FP8 or NVFP4, in each layout that publishers use."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

FP8 = torch.float8_e4m3fn
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
ROUNDED = re.compile(r"layers\..*((proj|qkv|_z)(\.weight)?|w\d+_weight)$")


def in_fp8(values, rows, columns, by_powers_of_two=False):
    """Returns the codes, a scale for each block of that size, and the values that these stand for."""
    padded = pad(values, (0, -values.shape[-1] % columns, 0, -values.shape[-2] % rows))
    scales = padded.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows)).abs().amax(dim=(-3, -1)) / 448
    scales = scales.log2().ceil().exp2() if by_powers_of_two else scales
    spread = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    spread = spread[..., : values.shape[-2], : values.shape[-1]]
    codes = (values / spread).clamp(-448, 448).to(FP8)
    return codes, scales, codes.float() * spread


def in_nvfp4(values):
    """Returns the codes, a scale for each 16 of them, a factor for each matrix, and the values."""
    factors = values.abs().amax(dim=(-2, -1)) / (6 * 448)
    blocks = (values / factors[..., None, None]).unflatten(-1, (-1, 16))
    scales = (blocks.abs().amax(-1) / 6).clamp(2**-9, 448).to(FP8)
    codes = ((blocks / scales.float()[..., None])[..., None] - FP4_VALUES).abs().argmin(-1)
    rounded = (FP4_VALUES[codes] * scales.float()[..., None]).flatten(-2) * factors[..., None, None]
    pairs = codes.flatten(-2).to(torch.uint8)
    return pairs[..., ::2] | pairs[..., 1::2] << 4, scales, factors, rounded


def fp8_blocks(name, values, rows=128, columns=128):
    codes, scales, rounded = in_fp8(values, rows, columns)
    return {name: codes, f"{name}_scale_inv": scales}, rounded


def fp8_rows(name, values):
    codes, scales, rounded = in_fp8(values, 1, values.shape[-1])
    return {name: codes, f"{name}_scale": scales}, rounded


def fp8_tensor(name, values):
    codes, scales, rounded = in_fp8(values, *values.shape[-2:])
    return {name: codes, f"{name}_scale": scales[..., 0, 0], **_activation_scale(name, "input")}, rounded


def mxfp8(name, values):
    codes, scales, rounded = in_fp8(values, 1, 32, by_powers_of_two=True)
    return {name: codes, f"{name}_scale": (scales.log2() + 127).to(torch.uint8)}, rounded


def nvfp4_of_modelopt(name, values):
    codes, scales, factors, rounded = in_nvfp4(values)
    stored = {name: codes, f"{name}_scale": scales, f"{name}_scale_2": factors}
    return stored | _activation_scale(name, "input"), rounded


def nvfp4_of_compressed_tensors(name, values):
    codes, scales, factors, rounded = in_nvfp4(values)
    stored = {
        f"{name}_packed": codes,
        f"{name}_scale": scales,
        f"{name}_global_scale": 1 / factors.reshape(-1),
    }
    return stored | _activation_scale(name, "input_global"), rounded


def nvfp4_of_inkling(name, values):
    codes, scales, factors, rounded = in_nvfp4(values)
    outer = {f"{name}_amax": factors * 2688, f"{name}_outer_scale_denominator": torch.tensor([2688.0])}
    return {name: codes, f"{name}_scale": scales, **outer}, rounded


def _activation_scale(name, kind):
    return {f"{name.removesuffix('.weight')}.{kind}_scale": torch.tensor(0.37)}


def compressed_tensors(format_name, **weights):
    groups = {"group_0": {"format": format_name, "weights": {"type": "float", **weights}}}
    return {"quant_method": "compressed-tensors", "format": format_name, "config_groups": groups}


# Each layout has a function that stores one matrix, and a `quantization_config`.
LAYOUTS = {
    "fp8-blocks": (fp8_blocks, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "fp8-small-blocks": (
        lambda name, values: fp8_blocks(name, values, 24, 32),
        compressed_tensors("float-quantized", num_bits=8, strategy="block", block_structure=[24, 32]),
    ),
    "fp8-rows": (fp8_rows, compressed_tensors("float-quantized", num_bits=8, strategy="channel")),
    "fp8-tensor": (fp8_tensor, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "mxfp8": (mxfp8, {"quant_method": "mxfp8", "weight_block_size": [1, 32]}),
    "nvfp4": (nvfp4_of_modelopt, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "nvfp4-compressed": (nvfp4_of_compressed_tensors, compressed_tensors("nvfp4-pack-quantized", num_bits=4)),
    "nvfp4-inkling": (nvfp4_of_inkling, None),
}


def write_scaled(source, folder, layout, only=ROUNDED):
    """Writes the model in that layout, and a twin with the same values in float32. Returns both folders."""
    store, config = LAYOUTS[layout]
    stored, plain = {}, load_file(source / "model.safetensors")
    for name, values in plain.items():
        own = {name: values}
        if only.search(name):
            own, plain[name] = store(name, values.float())
        stored |= own
    folders = [shutil.copytree(source, folder / name) for name in (layout, f"{layout}-twin")]
    for each, tensors in zip(folders, (stored, plain), strict=True):
        save_file({name: values.contiguous() for name, values in tensors.items()}, each / "model.safetensors")
    settings = json.loads((source / "config.json").read_text())
    (folders[0] / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    return folders
