"""A description holds what the routes that list models say of one, whether it is loaded or not."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from warmstate.api.options import EngineOptions
from warmstate.errors import ModelError
from warmstate.frontend.frontend import read_template
from warmstate.frontend.prompt.template_file import one_source, read_template_file
from warmstate.models.formats.gguf import read_gguf
from warmstate.models.model import Encoder, Model, ModelMetadata

TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")
REASONING_WORDS = ("think", "reasoning", "analysis")


@dataclass(frozen=True)
class Description:
    """A model whose files could not be read has the defaults."""

    architecture: str = ""
    file_format: str = ""
    file_bytes: int = 0
    modified_time: float = 0.0
    parameters: int = 0
    weight_type: str = ""  # Most of the weights have this type.
    hidden_size: int = 0
    context_length: int = 0
    template: str = ""
    capabilities: tuple[str, ...] = ()  # These have Ollama's names, but vision is not among them.

    @classmethod
    def of(cls, model: ModelMetadata, options: EngineOptions) -> Self:
        places = model.places if isinstance(model, Model | Encoder) else read_gguf(model.path)[1]
        values: Counter[str] = Counter()
        for place in places.values():
            values[place.dtype] += math.prod(place.shape)
        files = [path.stat() for path in {place.path for place in places.values()}]
        template = (read_template(options) or _own_template(model)) if model.generates else ""
        abilities = {
            "completion": model.generates,
            "tools": template,  # Where a template does not list tools, the system message does.
            "thinking": any(word in template for word in REASONING_WORDS),
            "embedding": model.pooling and not model.pooling.ranks,
            "rerank": model.pooling and model.pooling.ranks,
        }
        return cls(
            architecture=model.architecture,
            file_format="gguf" if model.from_gguf else "safetensors",
            file_bytes=sum(file.st_size for file in files),
            modified_time=max((file.st_mtime for file in files), default=0.0),
            parameters=values.total(),
            weight_type=max(values, key=values.__getitem__, default=""),
            hidden_size=model.config.hidden_size if isinstance(model, Model | Encoder) else 0,
            context_length=min(model.context_length, options.max_model_len or model.context_length),
            template=template,
            capabilities=tuple(name for name, has in abilities.items() if has),
        )


def _own_template(model: ModelMetadata) -> str:
    """Reads the template without the tokenizer, which is slow to load."""
    if model.gguf_tokenizer:
        return one_source(model.gguf_tokenizer.chat_template or "")
    for name in TEMPLATE_FILES:
        with suppress(ModelError):
            return read_template_file(Path(model.path, name))
    return ""
