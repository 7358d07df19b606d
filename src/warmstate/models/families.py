"""Which file runs which `model_type`."""

from collections.abc import Callable

from warmstate.errors import ModelError
from warmstate.kernels.ops import Ops
from warmstate.models import granite, llama, qwen3, qwen3_5, qwen3_next
from warmstate.models.config import Config
from warmstate.models.decoder import Decoder
from warmstate.models.source import Source

Family = Callable[[Source, Ops], Decoder]

FAMILIES: dict[str, Family] = {
    "granitemoehybrid": granite.load,
    "llama": llama.load,
    "qwen3": qwen3.load,
    "qwen3_5": qwen3_5.load,
    "qwen3_5_moe": qwen3_5.load,
    "qwen3_next": qwen3_next.load,
}


def family_of(config: Config) -> Family:
    name = str(config["model_type"]).removesuffix("_text")
    if name not in FAMILIES:
        raise ModelError(f"the architecture {name!r} is not supported; these are: {', '.join(FAMILIES)}")
    if quantised := config.get("quantization_config"):
        method = quantised.get("quant_method", "quantised")
        raise ModelError(
            f"{method} safetensors are not supported: use the 16-bit model with --quantize, or a GGUF file"
        )
    return FAMILIES[name]
