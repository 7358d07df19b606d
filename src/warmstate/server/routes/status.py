"""These routes report on the server and its caches, and serve the page. None of them loads a model."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from warmstate.cache.outline import TokenPath
from warmstate.core.messages import Status
from warmstate.errors import EngineError, RequestError
from warmstate.server.models.pool import ModelPool
from warmstate.server.models.served import ServedModel, unloaded_status
from warmstate.server.observe.history import Histories
from warmstate.server.observe.metrics import Metrics
from warmstate.server.observe.request_log import RequestRecord
from warmstate.server.response_stream import json_response

PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    ),
    "cache-control": "no-cache",  # Otherwise an upgrade would mix old files with new ones.
    "x-content-type-options": "nosniff",
}
MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}


class StatusRoutes:
    def __init__(self, pool: ModelPool, histories: Histories, has_several_keys: bool) -> None:
        self._pool = pool
        self._histories = histories
        self._has_several_keys = has_several_keys
        self._metrics = Metrics([model.name for model in pool.models])
        static = files("warmstate.server") / "static"
        self._page_files = {each.name: each.read_bytes() for each in static.iterdir()}
        # The cache is read between steps. Requests that wait for that must not take the threads of /health.
        self._threads = ThreadPoolExecutor(2, "warmstate-status")

    def health(self) -> Response:
        """A server with several models is healthy whatever happens to one of them."""
        loaded = self._pool.models[0].loaded
        ready = self._pool.has_several or not loaded or loaded.service.ready
        return json_response({"status": "ok" if ready else "unavailable"}, 200 if ready else 503)

    def metrics(self) -> Response:
        statuses = {model.name: model.snapshot() for model in self._pool.models}
        return Response(self._metrics.render(statuses), media_type=CONTENT_TYPE_LATEST)

    async def cache(self, request: Request) -> Response:
        query, namespace = request.query_params, request.scope["record"].namespace
        model = self._model_of(request)
        choice = query.get("choice", "0")
        if not (choice.isascii() and choice.isdecimal() and len(choice) < 10):
            raise RequestError("choice must be a whole number", "choice")
        history = self._histories.of(namespace, model.name)
        entry = history.find(query.get("request", ""), int(choice))
        path = entry.path if entry else None
        status = await asyncio.wrap_future(self._threads.submit(self._status, model, f"{namespace}/", path))
        if path:
            status["path_tokens"] = len(path.tokens)
        if "request" in query:
            status["request"] = entry and entry.shown_to(f"{namespace}/{query.get('cache_salt', '')}")
        models = [{"name": each.name, "loaded": bool(each.loaded)} for each in self._pool.models]
        return json_response({"model": model.name, "models": models} | status | history.summary())

    async def clear_cache(self, request: Request) -> Response:
        self._model_of(request)  # A wrong name is refused before anything is deleted.
        namespace = request.scope["record"].namespace
        self._histories.forget_tokens(namespace)
        async with self._pool.paused():
            await asyncio.wrap_future(
                self._threads.submit(self._pool.erase, f"{namespace}/", not self._has_several_keys)
            )
        return await self.cache(request)

    async def page(self) -> Response:
        return await self.page_file("index.html")

    async def page_file(self, name: str) -> Response:
        if name not in self._page_files:
            raise HTTPException(404)
        return Response(self._page_files[name], 200, PAGE_HEADERS, MEDIA_TYPES.get(name.rpartition(".")[2]))

    def note_end(self, record: RequestRecord) -> None:
        if not record.is_poll:
            self._metrics.count(record)
            if record.namespace is not None and record.method == "POST":
                self._histories.end(record)

    def _model_of(self, request: Request) -> ServedModel:
        """Returns the model that the query names, or else its request's, or else the first that is loaded."""
        query, namespace = request.query_params, request.scope["record"].namespace
        if name := query.get("model"):
            return self._pool.find(name)

        def preference(model: ServedModel) -> tuple[bool, bool]:
            has_request = self._histories.of(namespace, model.name).find(query.get("request", ""), 0)
            return bool(has_request), bool(model.loaded)

        return max(self._pool.models, key=preference)

    def _status(self, model: ServedModel, salt_prefix: str, path: TokenPath | None) -> Status:
        loaded = model.loaded
        try:
            return (
                loaded.service.status(salt_prefix, self._has_several_keys, path)
                if loaded
                else unloaded_status()
            )
        except EngineError:
            if model.loaded is loaded:
                raise
            return unloaded_status()
