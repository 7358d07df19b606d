"""Describes a BERT-type encoder from its config.json or its GGUF file, and gives its tensors GGUF's names."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from warmstate.errors import ModelError
from warmstate.models.config import Count, Natural, Positive, Settings
from warmstate.models.formats.gguf import Metadata
from warmstate.models.formats.place import Place
from warmstate.models.pooling import GGUF_KINDS, GGUF_RANK, Pooling, check_one_label
from warmstate.models.unapplied import refuse_unapplied

ENCODER_TYPES = ("bert", "roberta", "xlm-roberta")
GGUF_ENCODERS = ("bert", "nomic-bert")
GGUF_SETTINGS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_epsilon": "layer_norm_eps",
}
NAMES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
    **dict.fromkeys(("pooler.dense", "classifier.dense"), "cls"),
    **dict.fromkeys(("classifier", "classifier.out_proj"), "cls.output"),
}
OLD_SUFFIXES = {"gamma": "weight", "beta": "bias"}
NAME = re.compile(r"(?:bert\.|roberta\.)?(?:encoder\.layer\.(\d+)\.)?(.*?)\.?(\w*)")
# These are buffers, and the heads of the pretraining tasks.
UNUSED = re.compile(r"embeddings\.\w+_ids$|^(cls\.(predictions|seq_relationship)|lm_head)\.")

Places = dict[str, Place]


class EncoderConfig(Settings):
    model_type: str
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Annotated[Count, Field(le=4096)]
    num_attention_heads: Count
    max_position_embeddings: Count
    vocab_size: Count
    layer_norm_eps: Positive = 1e-12
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    pad_token_id: Natural = 1
    rope_theta: Positive = 1000.0

    @property
    def is_nomic(self) -> bool:
        """Nomic's BERT has rotary positions, a gated MLP and no biases."""
        return self.model_type == "nomic-bert"

    @property
    def first_position(self) -> int:
        """RoBERTa counts positions from just past its padding token's id."""
        return self.pad_token_id + 1 if self.model_type.endswith("roberta") else 0

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings - self.first_position

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads


def from_safetensors(
    settings: Mapping[str, Any], stored: Places, kind: str | None
) -> tuple[EncoderConfig, Places, Pooling]:
    """Returns a folder's config, tensors and pooling. `kind` is the pooling that the folder declares."""
    places = {}
    for name, place in stored.items():
        if (parts := NAME.fullmatch(name)) and not UNUSED.search(name):
            layer, stem, suffix = parts.groups()
            prefix = f"blk.{layer}." if layer else ""
            places[f"{prefix}{NAMES.get(stem, stem)}.{OLD_SUFFIXES.get(suffix, suffix)}"] = place
    return EncoderConfig.parse(settings), *_without_classifier(places, kind)


def from_gguf(metadata: Metadata, stored: Places) -> tuple[EncoderConfig, Places, Pooling]:
    architecture = metadata["general.architecture"]
    given = metadata.under(f"{architecture}.")
    settings = {ours: given[theirs] for theirs, ours in GGUF_SETTINGS.items()}
    settings |= {"model_type": architecture, "rope_theta": given.get("rope.freq_base")}
    if "token_embd.weight" not in stored:
        raise ModelError("the GGUF file has no token embedding")
    config = EncoderConfig.parse(settings | {"vocab_size": stored["token_embd.weight"].shape[0]})
    neutral: dict[str, tuple[Any, ...]] = {
        "attention.causal": (False,),
        "pooling_type": (-1, 0, *GGUF_KINDS, GGUF_RANK),
        "rope.scaling.type": ("none",),
        "rope.dimension_count": (config.head_dim,),
    }
    refuse_unapplied(given, neutral, "the GGUF file")
    if "cls.output.weight" in stored and "cls.weight" not in stored:
        raise ModelError(
            "this reranker's GGUF file lacks the pooler, which llama.cpp's converter leaves out, so its "
            "scores would not be the model's: serve the original safetensors"
        )
    return config, *_without_classifier(stored, GGUF_KINDS.get(given.get("pooling_type")))


def _without_classifier(stored: Places, kind: str | None) -> tuple[Places, Pooling]:
    """Separates an encoder's own tensors from any classifier's, which go into the pooling that is returned.

    An embedding model that declares no `kind` of pooling gets the mean, as it does in sentence-transformers.
    """
    places = {name: place for name, place in stored.items() if not name.startswith("cls.")}
    if "cls.output.weight" not in stored:
        return places, Pooling(kind or "mean")
    if "cls.weight" not in stored:
        raise ModelError("this model classifies tokens, and so neither embeds nor reranks")
    check_one_label(stored["cls.output.weight"])
    names = {name: name.replace("cls.output", "score").replace("cls", "dense") for name in stored}
    return places, Pooling("cls", {names[name]: stored[name] for name in stored.keys() - places.keys()})
