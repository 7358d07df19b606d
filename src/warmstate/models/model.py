"""Describes a model from a safetensors folder or a GGUF file alike, without reading any weight."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from warmstate.backends.memory import MemoryShape
from warmstate.errors import ModelError
from warmstate.models import encoder
from warmstate.models.encoder import ENCODER_TYPES, GGUF_ENCODERS, EncoderConfig
from warmstate.models.families import family_of, family_of_gguf, gguf_family
from warmstate.models.families.family import Config, Family
from warmstate.models.formats.generation_config import (
    end_tokens,
    gguf_sampling_defaults,
    sampling_defaults,
    suppressed_tokens,
)
from warmstate.models.formats.gguf import Metadata, read_gguf
from warmstate.models.formats.gguf_tokenizer import GgufTokenizer
from warmstate.models.formats.hadamard import with_folder_rotations
from warmstate.models.formats.json_file import read_json
from warmstate.models.formats.model_card import read_tags
from warmstate.models.formats.ollama_layout import from_ollama
from warmstate.models.formats.place import Place
from warmstate.models.formats.safetensors import read_places
from warmstate.models.formats.scales import Quantisation, with_safetensors_scales
from warmstate.models.hub.locate import Location
from warmstate.models.layers.rope import Rope
from warmstate.models.pooling import (
    Pooling,
    decoder_pooling,
    folder_pooling,
    gguf_decoder_pooling,
    yes_or_no_pooling,
)
from warmstate.models.unapplied import check_config, check_weight_transforms

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model")


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    """This is what the frontend needs of a model. llama.cpp reads the rest from the file by itself."""

    name: str
    path: Path
    vocab_size: int
    sampling: Mapping[str, Any] = field(default_factory=dict)
    sampling_source: str = ""
    end_tokens: list[int] = field(default_factory=list)
    suppressed_tokens: list[int] = field(default_factory=list)  # These are never drawn.
    gguf_tokenizer: GgufTokenizer | None = None
    window_tokens: int = 0  # The longest sliding window has this length.
    context_length: int = 0
    architecture: str = ""
    pooling: Pooling | None = None  # A model that embeds or reranks has this.
    generates: bool = True
    backend_reason: str = ""  # This clause says why the model gets its backend.

    @property
    def from_gguf(self) -> bool:
        return self.gguf_tokenizer is not None

    @property
    def has_random_weights(self) -> bool:
        """A model that was never trained says so by a tag in its model card."""
        return "random-weights" in read_tags(self.path)

    def describe_sampling(self) -> str:
        if not self.sampling:
            return "temperature 1, since the model gives none"
        values = ", ".join(f"{name} {value:g}" for name, value in self.sampling.items())
        return f"{values}, from {self.sampling_source}"


@dataclass(frozen=True, kw_only=True)
class Model(ModelMetadata):
    """Our own kernels also need to know the layers, and where their weights lie."""

    settings: Mapping[str, Any]  # These are as config.json has them, unchecked.
    config: Config
    rope: Rope
    places: Mapping[str, Place]
    projector: Path | None = None

    @property
    def memory(self) -> MemoryShape:
        return self.config.memory(self.rope)


@dataclass(frozen=True, kw_only=True)
class Encoder(ModelMetadata):
    """A BERT-type encoder only embeds or reranks, on our CPU kernels."""

    config: EncoderConfig
    places: Mapping[str, Place]


def read_settings(path: Path) -> dict[str, Any]:
    """Returns the language model's settings, which multimodal repositories keep under `text_config`."""
    outer = read_json(path)
    inner = outer.get("text_config") or {}
    if not isinstance(inner, dict):
        raise ModelError(f"in the model's config, 'text_config' should be an object, not {inner!r:.80}")
    return outer | inner


def read_memory(config_file: Path) -> MemoryShape:
    """Returns a model's memory, for its sizes alone. The model need not be one that runs."""
    settings = read_settings(config_file)
    return family_of(settings, to_run=False).config.parse(settings).memory()


def read_model(location: Location) -> Model | Encoder:
    return _from_folder(location) if location.path.is_dir() else _from_gguf(location)


def _check_tokenizer(folder: Path) -> None:
    if not any((folder / name).exists() for name in TOKENIZER_FILES):
        raise ModelError(f"{folder} has no tokenizer files")


def _encoder(
    location: Location,
    config: EncoderConfig,
    places: Mapping[str, Place],
    pooling: Pooling,
    tokenizer: GgufTokenizer | None = None,
) -> Encoder:
    return Encoder(
        name=location.name,
        path=location.path,
        vocab_size=config.vocab_size,
        gguf_tokenizer=tokenizer,
        context_length=config.context_length,
        architecture=config.model_type,
        pooling=pooling,
        generates=False,
        config=config,
        places=places,
    )


def _from_folder(location: Location) -> Model | Encoder:
    folder = location.path
    settings, path = read_settings(folder / "config.json"), folder / "generation_config.json"
    if settings.get("model_type") in ENCODER_TYPES:
        _check_tokenizer(folder)
        return _encoder(
            location, *encoder.from_safetensors(settings, read_places(folder), folder_pooling(folder))
        )
    family = family_of(settings)
    config, rope = _parse(family, settings)
    check_config(settings, set(family.config.model_fields), rope.context_length)
    places = family.renamed(
        with_folder_rotations(folder, with_safetensors_scales(read_places(folder), Quantisation.of(settings)))
    )
    _check_tokenizer(folder)
    is_qwen3 = settings["model_type"].startswith("qwen3")
    declared = decoder_pooling(folder, places, is_qwen3)
    # Nothing but its name tells Qwen3-Reranker from a chat model.
    is_reranker = is_qwen3 and "reranker" in Path(location.name.split("/snapshots/")[0]).name.lower()
    ends = end_tokens(settings, "the model's config")
    suppressed = suppressed_tokens(settings, "the model's config")
    sampling, source = family.sampling, "its family's advice"
    if path.exists():
        generation = read_json(path)
        sampling, source = sampling_defaults(generation, path.name), path.name
        ends += end_tokens(generation, path.name)
        suppressed = suppressed_tokens(generation, path.name)
    return Model(
        name=location.name,
        path=folder,
        vocab_size=config.vocab_size,
        sampling=sampling,
        sampling_source=source,
        end_tokens=ends,
        suppressed_tokens=suppressed,
        window_tokens=config.memory(rope).window_tokens,
        context_length=rope.context_length,
        architecture=settings["model_type"],
        pooling=declared or (yes_or_no_pooling(places) if is_reranker else None),
        generates=not declared,
        settings=settings,
        config=config,
        rope=rope,
        places=places,
    )


def read_gguf_metadata(location: Location) -> ModelMetadata:
    """Reads a GGUF file of any architecture."""
    metadata, _ = read_gguf(location.path)
    check_weight_transforms(metadata)
    architecture = metadata.typed("general.architecture", str)
    if architecture in GGUF_ENCODERS or metadata.get(f"{architecture}.pooling_type") not in (None, -1, 0):
        raise ModelError(f"{location.name} embeds or reranks, which only the cpu backend does")
    return _gguf_metadata(metadata, location, gguf_family(architecture))


def _from_gguf(location: Location) -> Model | Encoder:
    metadata, stored = from_ollama(*read_gguf(location.path))
    architecture, stored = metadata.typed("general.architecture", str), dict(stored)
    check_weight_transforms(metadata, is_decoder=architecture not in GGUF_ENCODERS)
    if architecture in GGUF_ENCODERS:
        return _encoder(location, *encoder.from_gguf(metadata, stored), GgufTokenizer(metadata))
    family = family_of_gguf(architecture)
    assert family.gguf is not None
    pooling = gguf_decoder_pooling(metadata, stored)
    settings, places = family.gguf.translate(metadata, stored)
    config, rope = _parse(family, _gguf_axes(metadata) | settings)
    common = _gguf_metadata(metadata, location, family)
    common = replace(
        common,
        vocab_size=config.vocab_size,
        window_tokens=config.memory(rope).window_tokens,
        context_length=rope.context_length,
        pooling=pooling,
        generates=not pooling,
    )
    return Model(
        **vars(common),
        settings=settings,
        config=config,
        rope=rope,
        places=places,
        projector=location.projector,
    )


def _gguf_metadata(metadata: Metadata, location: Location, family: Family | None) -> ModelMetadata:
    sampling, source = _gguf_sampling(metadata, location, family.sampling if family else {})
    tokenizer = GgufTokenizer(metadata, family.gguf.pre_tokenizer if family and family.gguf else None)
    return ModelMetadata(
        name=location.name,
        path=location.path,
        vocab_size=tokenizer.size,
        sampling=sampling,
        sampling_source=source,
        suppressed_tokens=suppressed_tokens(
            metadata.under("tokenizer.ggml."), "the GGUF file's tokenizer.ggml"
        ),
        gguf_tokenizer=tokenizer,
        window_tokens=_gguf_window(metadata),
        context_length=metadata.typed(f"{metadata['general.architecture']}.context_length", int, 0),
        architecture=metadata["general.architecture"],
    )


def _gguf_window(metadata: Metadata) -> int:
    """Some files give a window that is no shorter than the context, and so mean none."""
    own = f"{metadata['general.architecture']}."
    window, context = (metadata.get(own + key) for key in ("attention.sliding_window", "context_length"))
    return window if isinstance(window, int) and isinstance(context, int) and window < context else 0


def _gguf_axes(metadata: Metadata) -> dict[str, Any]:
    """Returns the RoPE sections. Only images use them, so they stay out of settings and fingerprint."""
    sections = metadata.get(f"{metadata['general.architecture']}.rope.dimension_sections")
    is_sound = isinstance(sections, list) and all(type(each) is int and each >= 0 for each in sections)
    return {"mrope_section": sections[:3]} if sections and is_sound and len(sections) >= 3 else {}


def _parse(family: Family, settings: Mapping[str, Any]) -> tuple[Config, Rope]:
    config = family.config.parse(settings)
    return config, Rope.parse({**settings, **config.rope_settings})


def _gguf_sampling(
    metadata: Metadata, location: Location, advice: Mapping[str, Any]
) -> tuple[Mapping[str, Any], str]:
    own = gguf_sampling_defaults(metadata)
    if beside := sampling_defaults(location.sampling, "Ollama's parameters"):
        return own | beside, "Ollama's parameters"
    if not advice or own.keys() & {"temperature", "top_k", "top_p", "min_p"}:
        return own, "the GGUF file"
    return {**advice, **own}, "its family's advice" + " and the GGUF file" * bool(own)
