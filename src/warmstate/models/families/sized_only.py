"""Families that do not run, but whose memory `warmstate replay` can size."""

from warmstate.models.families.family import Family
from warmstate.models.families.llama import LlamaConfig

# Every layer of these keeps a key and a value for each KV head, as Llama's do.
LIKE_LLAMA = (
    *("mistral", "mixtral", "gemma", "phi3", "olmo2", "smollm3", "glm4", "glm4_moe", "granite", "granitemoe"),
    *("qwen2_moe", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"),
)
FAMILIES = [Family(LIKE_LLAMA, LlamaConfig)]
