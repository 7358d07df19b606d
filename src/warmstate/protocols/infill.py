"""llama-server's /infill, which editor plug-ins use, is read and written here."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from warmstate.api.results import Completion, Delta
from warmstate.frontend.generation import Generation
from warmstate.frontend.messages import Json, objects, optional, required
from warmstate.frontend.output.text_stream import LineLimits
from warmstate.frontend.prompt.infill import Infill
from warmstate.protocols.adapter import Adapter, frame
from warmstate.protocols.fields import StrictFields, refuse, validate

MAX_RESPONSE_FIELDS = 64
MAX_MILLISECONDS = 1e12


class Fields(StrictFields):
    input_prefix: str
    input_suffix: str
    input_extra: list[Any] | None = None
    prompt: str | None = None
    n_indent: int | None = None
    t_max_predict_ms: Annotated[float, Field(le=MAX_MILLISECONDS)] | None = None
    response_fields: Annotated[list[str], Field(max_length=MAX_RESPONSE_FIELDS, fail_fast=True)] | None = None


class Infills(Adapter):
    id_prefix = "infill-"
    own_fields = (
        *Fields.model_fields,
        *("n", "logprobs", "tools", "samplers", "raw"),  # llama.vim always names its samplers.
        *("id_slot", "n_cache_reuse", "n_keep", "n_discard", "t_max_prompt_ms"),
    )

    def read(self, body: Json) -> list[Generation]:
        fields = validate(Fields, body)
        refuse(body, n=(1,), logprobs=(False,), tools=([],))
        self._wanted = fields.response_fields
        files = [
            (optional(file, "filename", str, where) or "tmp", required(file, "text", str, where))
            for file, where in objects(fields.input_extra, "input_extra")
        ]
        limits = LineLimits(max(0, fields.n_indent or 0), max(0, fields.t_max_predict_ms or 0) / 1000)
        # llama-server puts `prompt` here, although its manual says that it follows the middle token.
        prefix = fields.input_prefix + (fields.prompt or "")
        return [self.generation(Infill(prefix, fields.input_suffix, files, limits))]

    def whole(self, completions: list[Completion]) -> Json:
        (completion,) = completions
        return self._last(completion, completion.text)

    def frames(self, index: int, delta: Delta) -> Iterator[str]:
        if delta.text:
            timings = {"timings": delta.timings.as_json()} if self.shared.timings_per_token else {}
            yield self.progress(index, {"content": delta.text, **timings})
        if delta.completion:
            yield frame(self._last(delta.completion, ""))

    def progress(self, index: int, fields: Json) -> str:
        return frame({"index": index, "content": "", "stop": False, **fields})

    def _last(self, completion: Completion, content: str) -> Json:
        stop_type = "limit" if completion.finish_reason == "length" else "eos"
        body = {
            "id": self.id,
            "index": 0,
            "model": self.context.model_name,
            "content": content,
            "stop": True,
            "stop_type": "word" if completion.stop_string else stop_type,
            "stopping_word": completion.stop_string or "",
            "tokens_evaluated": completion.prompt_tokens,
            "tokens_predicted": len(completion.tokens),
            # The cache holds this many once the request has ended.
            "tokens_cached": completion.prompt_tokens + max(0, len(completion.tokens) - 1),
            "truncated": False,
            **self.extension(completion),
        }
        return _pick(body, self._wanted) if self._wanted else body


def _pick(body: Json, paths: list[str]) -> Json:
    """Returns the fields at paths such as `timings/prompt_n`, and skips paths that lead nowhere."""
    known = dict(body)
    for name, part in body.items():
        if isinstance(part, dict):
            known |= {f"{name}/{inner}": value for inner, value in part.items()}
    return {path: known[path] for path in paths if path in known}
