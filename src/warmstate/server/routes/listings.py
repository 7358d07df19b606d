"""These routes describe the server's models, in each protocol's form. None of them loads a model."""

import hashlib
import time
from dataclasses import asdict
from importlib.metadata import version

from fastapi import Request, Response

from warmstate.core.sampling import Sampling
from warmstate.errors import RequestError
from warmstate.frontend.messages import Json, optional
from warmstate.protocols.fields import UNSET
from warmstate.protocols.llama_server import generation_settings
from warmstate.protocols.ollama import OllamaChat, timestamp
from warmstate.server.models.pool import ModelPool
from warmstate.server.models.served import ServedModel
from warmstate.server.preparation import Preparation
from warmstate.server.response_stream import ErrorResponse, json_response

OLLAMA_VERSION = "0.12.11"  # Clients check this for features, so it is the version of Ollama's API.
FOR_EVER_SECONDS = 100 * 365 * 86_400
NOT_MANAGED = (
    "this server has only the models that it was started with, and no request can add, change or delete one. "
    "To serve another, restart it with `warmstate serve MODEL...`. `warmstate list` shows what is on disk"
)


class ListingRoutes:
    def __init__(self, pool: ModelPool, preparation: Preparation) -> None:
        self._pool = pool
        self._preparation = preparation
        self._started = int(time.time())
        self._named = [(name, model) for model in pool.models for name in model.settings.names]

    async def models(self) -> Response:
        data = [self._openai_entry(name, model) for name, model in self._named]
        ends = {"has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}
        return json_response({"object": "list", "data": data} | ends)

    async def model(self, name: str) -> Response:
        model = self._pool.find(name)
        return json_response(self._openai_entry(name if name in model.settings.names else model.name, model))

    async def props(self, request: Request) -> Response:
        name = request.query_params.get("model")
        model = self._pool.find(name) if name else self._pool.models[0]
        loaded, defaults = model.loaded, model.settings.defaults
        sampling = Sampling(**{"seed": UNSET, **(loaded.frontend.defaults if loaded else defaults).sampling})
        special = loaded.frontend.bundle.tokenizer.hf.special_tokens_map if loaded else {}
        settings = generation_settings(asdict(sampling), defaults.max_tokens)
        return json_response(
            {
                "default_generation_settings": {"params": settings, "n_ctx": model.context_length},
                "total_slots": model.settings.options.running_limit,
                "model_alias": model.name,
                "model_path": model.name,
                "modalities": {"vision": model.sees, "audio": False},
                "chat_template": model.description.template,
                **{name: special.get(name, "") for name in ("bos_token", "eos_token")},
                "build_info": f"warmstate {version('warmstate')}",
                "is_sleeping": not loaded,
            }
        )

    async def version(self) -> Response:
        return json_response({"version": OLLAMA_VERSION, "warmstate": version("warmstate")})

    async def tags(self) -> Response:
        return json_response({"models": [_ollama_entry(name, model) for name, model in self._named]})

    def ps(self) -> Response:
        entries = []
        for model in filter(lambda each: each.loaded, self._pool.models):
            seconds = model.idle_seconds if self._pool.is_busy(model) else model.seconds_until_unloaded()
            running = {
                "size": model.description.file_bytes + model.snapshot()["used_bytes"],
                "size_vram": 0,
                "context_length": model.context_length,
                "expires_at": timestamp(time.time() + min(seconds, FOR_EVER_SECONDS)),
            }
            entries.append(_ollama_entry(model.name, model) | running)
        return json_response({"models": entries})

    async def show(self, request: Request) -> Response:
        def read_name(given: Json) -> str | None:
            name: str | None = optional(given, "model", str, "request") or optional(
                given, "name", str, "request"
            )
            return name

        name = await self._preparation.with_body(
            request, lambda body: self._preparation.read(body, read_name)
        )
        model = self._pool.find(name)
        described, entry = model.description, _ollama_entry(model.name, model)
        info = {
            "general.architecture": described.architecture,
            "general.basename": model.name,
            "general.parameter_count": described.parameters,
            f"{described.architecture}.context_length": model.context_length,
            f"{described.architecture}.embedding_length": described.hidden_size,
        }
        shown = {name: entry[name] for name in ("details", "capabilities", "modified_at")}
        texts = {
            "template": described.template,
            "parameters": f"num_ctx {model.context_length}",
            "modelfile": "",
        }
        return json_response(shown | texts | {"model_info": info})

    async def manage(self) -> Response:
        return ErrorResponse(OllamaChat, RequestError(NOT_MANAGED))

    def _openai_entry(self, name: str, model: ServedModel) -> Json:
        length = model.context_length
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "warmstate",
            "max_model_len": length,
            # These two are llama-server's.
            "status": {"value": "loaded" if model.loaded else "unloaded"},
            "meta": {
                "n_ctx": length,
                "n_params": model.description.parameters,
                "size": model.description.file_bytes,
            },
            # The rest is Anthropic's ModelInfo.
            "type": "model",
            "display_name": name,
            "created_at": timestamp(self._started),
            "lifecycle": "active",
            "max_input_tokens": max(0, length - 1),
            "max_tokens": max(0, length - 1),
            **dict.fromkeys(("capabilities", "deprecated_at", "retires_at", "line")),
        }


def _ollama_entry(name: str, model: ServedModel) -> Json:
    described = model.description
    scale, unit = (1e9, "B") if described.parameters >= 1e9 else (1e6, "M")
    identity = (model.settings.source, described.file_bytes, described.modified_time)
    return {
        "name": name,
        "model": name,
        "modified_at": timestamp(described.modified_time),
        "size": described.file_bytes,
        "digest": hashlib.sha256(ascii(identity).encode()).hexdigest(),
        "details": {
            "parent_model": "",
            "format": described.file_format,
            "family": described.architecture,
            "families": [described.architecture],
            "parameter_size": f"{described.parameters / scale:.1f}{unit}",
            "quantization_level": described.weight_type,
        },
        "capabilities": [*described.capabilities, *["vision"] * model.sees],
    }
