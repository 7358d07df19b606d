"""Finds a model's family by its `model_type`, or by its GGUF architecture."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from warmstate.errors import ModelError
from warmstate.models.config import Settings
from warmstate.models.families.family import Family
from warmstate.models.families.llama import LlamaConfig
from warmstate.models.formats.scales import Quantisation

# Each of these modules defines `FAMILY`.
MODULES = (
    *("gemma3", "gemma4", "gpt_oss", "granite", "inkling2", "lfm2", "lfm3", "llama"),
    *("muse_glimmer", "nemotron_h", "qwen2", "qwen3", "qwen3_5", "qwen3_next", "qwen4"),
)
FAMILIES: list[Family] = [import_module(f"{__name__}.{name}").FAMILY for name in MODULES]
GGUF_FAMILIES = {name: family for family in FAMILIES if family.gguf for name in family.gguf.model_types}
# These do not run, but `warmstate replay` can size them, since their layers keep KV as Llama's do.
LIKE_LLAMA = (
    *("mistral", "mixtral", "gemma", "phi3", "olmo2", "smollm3", "glm4", "glm4_moe"),
    *("qwen2_moe", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"),
)


class _Kind(Settings):
    model_type: str
    quantization_config: dict[str, Any] | None = None


def family_of(settings: Mapping[str, Any], to_run: bool = True) -> Family:
    """Returns the model's family. Unless `to_run` is set, one that can only be sized will do."""
    kind = _Kind.parse(settings)
    families = FAMILIES if to_run else [*FAMILIES, Family(LIKE_LLAMA, LlamaConfig)]
    known = {name: family for family in families for name in family.model_types}
    name = kind.model_type.removesuffix("_text")
    if name not in known:
        raise ModelError(f"the architecture {name!r} is not supported; these are: {', '.join(sorted(known))}")
    if to_run and kind.quantization_config:
        Quantisation.of(settings).check(known[name].quantised_safetensors)
    return known[name]


def gguf_family(architecture: str) -> Family | None:
    """Returns None for a language model that our own kernels do not run."""
    if architecture == "clip":
        raise ModelError("this GGUF file is a vision projector (mmproj), not a language model")
    return GGUF_FAMILIES.get(architecture)


def family_of_gguf(architecture: str) -> Family:
    if family := gguf_family(architecture):
        return family
    raise ModelError(
        f"the GGUF architecture {architecture!r} is not supported; these are: {', '.join(GGUF_FAMILIES)}"
    )
