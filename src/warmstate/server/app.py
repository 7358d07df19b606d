"""This module defines the server's routes, and wraps them in its middleware."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from warmstate.errors import RequestError, WarmstateError
from warmstate.protocols.anthropic import Messages
from warmstate.protocols.chat_completions import ChatCompletions
from warmstate.protocols.completions import TextCompletions
from warmstate.protocols.embeddings import Embeddings, OllamaEmbed, OllamaEmbeddings, PoolingAdapter, Rerank
from warmstate.protocols.llama_server import Infills, LlamaCompletions, either_completions
from warmstate.protocols.ollama import OllamaChat, OllamaGenerate
from warmstate.protocols.responses import Responses
from warmstate.protocols.tokenize import TextRoutes
from warmstate.server.http.middleware import AccessCheck, FailureReport, protocol_of
from warmstate.server.http.origins import with_cors
from warmstate.server.models.pool import ModelPool
from warmstate.server.observe.history import Histories
from warmstate.server.observe.recorder import Recorder
from warmstate.server.observe.request_log import CLIENT_LEFT, RequestLog
from warmstate.server.preparation import MakeAdapter, Preparation
from warmstate.server.response_stream import ErrorResponse
from warmstate.server.routes.inference import InferenceRoutes
from warmstate.server.routes.listings import ListingRoutes
from warmstate.server.routes.status import StatusRoutes

ADAPTERS: dict[str, MakeAdapter] = {
    **dict.fromkeys(("/v1/chat/completions", "/chat/completions"), ChatCompletions),
    **dict.fromkeys(("/v1/responses", "/responses"), Responses),
    "/v1/completions": TextCompletions,
    "/v1/messages": Messages,
    "/completions": either_completions,
    "/completion": LlamaCompletions,
    "/infill": Infills,
    "/api/chat": OllamaChat,
    "/api/generate": OllamaGenerate,
}
POOLING_ADAPTERS: dict[str, type[PoolingAdapter]] = {
    **dict.fromkeys(("/v1/embeddings", "/embeddings", "/embedding"), Embeddings),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking", "/reranking"), Rerank),
    "/api/embed": OllamaEmbed,
    "/api/embeddings": OllamaEmbeddings,
}
TEXT_ROUTES = {
    "/v1/messages/count_tokens": TextRoutes.count_tokens,
    "/tokenize": TextRoutes.tokenize,
    "/detokenize": TextRoutes.detokenize,
    "/apply-template": TextRoutes.apply_template,
}
OLLAMA_MANAGEMENT = ("pull", "push", "create", "copy", "delete", "blobs/{digest}")
READING = ["GET", "HEAD"]


@dataclass(frozen=True)
class ServerOptions:
    api_keys: Sequence[str] = ()
    cors_origins: Sequence[str] = ()
    allowed_hosts: Collection[str] = ()  # These public names need no API key.
    record: Recorder | None = None
    explain_text: bool = False


def make_app(pool: ModelPool, options: ServerOptions) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    preparation = Preparation()
    histories = Histories([model.name for model in pool.models], options.explain_text)
    inference = InferenceRoutes(pool, preparation, histories, options.record)
    listings = ListingRoutes(pool, preparation)
    status = StatusRoutes(pool, histories, has_several_keys=len(set(options.api_keys)) > 1)
    for path, adapter in ADAPTERS.items():
        app.post(path)(inference.generate(adapter))
    for path, pooling_adapter in POOLING_ADAPTERS.items():
        app.post(path)(inference.pool_texts(pooling_adapter))
    for path, method in TEXT_ROUTES.items():
        app.post(path)(inference.answer(method))
    for prefix in ("/v1", ""):
        app.get(prefix + "/responses/{response_id}")(inference.stored_response)
        app.delete(prefix + "/responses/{response_id}")(inference.delete_response)
        app.get(prefix + "/models")(listings.models)
        app.get(prefix + "/models/{name:path}")(listings.model)
        app.get(prefix + "/health")(status.health)
    app.get("/props")(listings.props)
    app.api_route("/api/version", methods=READING)(listings.version)
    app.api_route("/api/tags", methods=READING)(listings.tags)
    app.get("/api/ps")(listings.ps)
    app.post("/api/show")(listings.show)
    for name in OLLAMA_MANAGEMENT:
        app.api_route(f"/api/{name}", methods=["POST", "DELETE", "HEAD"])(listings.manage)
    app.get("/metrics")(status.metrics)
    app.get("/v1/cache")(status.cache)
    app.delete("/v1/cache")(status.clear_cache)
    app.api_route("/", methods=READING)(status.page)
    app.get("/static/{name}")(status.page_file)
    for error in (WarmstateError, HTTPException, ClientDisconnect):
        app.add_exception_handler(error, _on_error)
    app.add_middleware(AccessCheck, options.api_keys, options.cors_origins, options.allowed_hosts)
    app.add_middleware(FailureReport)
    return RequestLog(with_cors(app, options.cors_origins), status.note_end)


async def _on_error(request: Request, error: Exception) -> Response:
    protocol = protocol_of(request.url.path)
    if isinstance(error, ClientDisconnect):
        request.scope["record"].end("cancelled", CLIENT_LEFT)
    if isinstance(error, HTTPException):
        problem = RequestError(f"{error.detail}: {request.method} {request.url.path}")
        return ErrorResponse(protocol, problem, error.status_code)
    response = ErrorResponse(protocol, error)
    if response.status_code == 408:
        response.headers["connection"] = "close"
    return response
