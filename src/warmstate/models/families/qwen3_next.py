"""Qwen3-Next has the layers of Qwen3.5, with the DeltaNet projections fused and grouped by key head."""

from collections.abc import Collection
from typing import Any

from warmstate.models.families import qwen3, qwen3_5
from warmstate.models.families.family import Family
from warmstate.models.formats.gguf import Metadata
from warmstate.models.formats.gguf_layout import GgufLayout


def _settings(settings: Metadata, tensors: Collection[str], layers: int) -> dict[str, Any]:
    delta_net = qwen3_5.delta_net_settings(settings, tensors, layers)
    return delta_net | qwen3.mixture_settings(settings, tensors, layers)


GGUF_NAMES = {
    **qwen3_5.GGUF_NAMES,
    "ssm_in": "linear_attn.in_proj_qkvz",  # Newer converters take it apart.
    "ssm_ba": "linear_attn.in_proj_ba",
}
FAMILY = Family(
    ("qwen3_next",),
    qwen3_5.DeltaNetConfig,
    GgufLayout(
        {"qwen3next": "qwen3_next"},
        GGUF_NAMES,
        qwen3_5.GGUF_SETTINGS,
        derive=_settings,
        pre_tokenizer="qwen2",
    ),
    sampling={"temperature": 0.7, "top_p": 0.8, "top_k": 20},
)
