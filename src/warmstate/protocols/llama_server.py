"""llama-server's own /completion and /infill are read and written here."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Annotated, Any, ClassVar

from pydantic import Field

from warmstate.api.results import Completion, Delta, TokenLogprob
from warmstate.errors import ContextLengthError, RequestError
from warmstate.frontend.generation import Generation
from warmstate.frontend.messages import Json, objects, optional, required
from warmstate.frontend.output.text_stream import LineLimits
from warmstate.frontend.prompt.infill import Infill
from warmstate.frontend.reply import Reply
from warmstate.protocols.adapter import Adapter, Context, frame
from warmstate.protocols.chat_completions import MAX_CHOICES
from warmstate.protocols.completions import MAX_PROMPTS, TextCompletions
from warmstate.protocols.fields import UNSET, StrictFields, refuse, validate

MAX_RESPONSE_FIELDS = 64
MAX_MILLISECONDS = 1e12


class Fields(StrictFields):
    response_fields: Annotated[list[str], Field(max_length=MAX_RESPONSE_FIELDS, fail_fast=True)] | None = None


class CompletionFields(Fields):
    prompt: str | list[Any]
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    n_probs: int | None = None
    return_tokens: bool | None = None


class InfillFields(Fields):
    input_prefix: str
    input_suffix: str
    input_extra: list[Any] | None = None
    prompt: str | None = None
    n_indent: int | None = None
    t_max_predict_ms: Annotated[float, Field(le=MAX_MILLISECONDS)] | None = None


class LlamaAdapter(Adapter):
    """Both routes write their responses in this form."""

    own_fields: ClassVar[tuple[str, ...]] = (
        *("n", "logprobs", "tools", "raw"),
        *("id_slot", "n_cache_reuse", "n_keep", "n_discard", "t_max_prompt_ms"),
    )
    _wanted: list[str] | None

    def details(self, index: int, completion: Completion) -> Json:
        """Returns the fields that only one of the routes has."""
        return {}

    def whole(self, completions: list[Completion]) -> Json | list[Json]:
        results = [
            self._last(index, each, each.text, each.logprobs) for index, each in enumerate(completions)
        ]
        return results if len(results) > 1 else results[0]

    def frames(self, index: int, delta: Delta) -> Iterator[str]:
        if delta.text or delta.logprob:
            timings = {"timings": delta.timings.as_json()} if self.shared.timings_per_token else {}
            scores = self._probabilities([delta.logprob] if delta.logprob else [])
            yield self.progress(index, {"content": delta.text, **timings, **scores})
        if delta.completion:
            yield frame(self._last(index, delta.completion, "", []))

    def progress(self, index: int, fields: Json) -> str:
        return frame({"index": index, "content": "", "stop": False, **fields})

    def _probabilities(self, entries: Sequence[TokenLogprob]) -> Json:
        described: list[Json] = [self.token_logprob(entry) | {"id": entry.token} for entry in entries]
        for entry, own in zip(entries, described, strict=True):
            for (token, _), alternative in zip(entry.top, own["top_logprobs"], strict=True):
                alternative["id"] = token
        return {"completion_probabilities": described} if entries else {}

    def _last(
        self, index: int, completion: Completion, content: str, logprobs: Sequence[TokenLogprob]
    ) -> Json:
        stop_type = "limit" if completion.finish_reason == "length" else "eos"
        body = {
            "id": self.id,
            "index": index,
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
            **self._probabilities(logprobs),
            **self.details(index, completion),
            **self.extension(completion),
        }
        return _pick(body, self._wanted) if self._wanted else body


class LlamaCompletions(LlamaAdapter):
    id_prefix = "completion-"
    own_fields = (*LlamaAdapter.own_fields, *CompletionFields.model_fields)

    def read(self, body: Json) -> list[Generation]:
        fields = validate(CompletionFields, body)
        refuse(body, logprobs=(False,), tools=([],))
        self._wanted, self._returns_tokens = fields.response_fields, fields.return_tokens
        self._replies: list[Reply] = []
        self.choices = fields.n or 1
        prompt = fields.prompt
        is_one = isinstance(prompt, str) or not prompt or any(isinstance(each, int) for each in prompt)
        prompts = [prompt] if is_one else list(prompt)
        if len(prompts) * self.choices > MAX_PROMPTS:
            raise RequestError(f"prompts times n must be at most {MAX_PROMPTS}", "prompt")
        return [self.generation(self._joined(each), logprobs=fields.n_probs or None) for each in prompts]

    def note_prompt(self, reply: Reply) -> None:
        self._replies.append(reply)

    def details(self, index: int, completion: Completion) -> Json:
        reply = self._replies[index // self.choices]
        given, request = reply.generation.input, reply.request
        limit = reply.generation.settings.max_tokens
        prompt = given if isinstance(given, str) else self.context.tokenizer.decode(request.prompt.tolist())
        return {
            "prompt": prompt,
            "tokens": list(completion.tokens) if self._returns_tokens else [],
            "has_new_line": "\n" in completion.text,
            "generation_settings": generation_settings(asdict(request.sampling), limit),
        }

    def _joined(self, prompt: Any) -> str | list[int]:
        """Returns a text as it is, and the tokens of a list in which texts and token ids may mix."""
        if isinstance(prompt, str):
            return prompt
        if not isinstance(prompt, list):
            raise RequestError("prompt must be a text or token ids, or a list of those", "prompt")
        tokens: list[int] = []
        limit = self.context.max_model_len
        for number, part in enumerate(prompt):
            is_text = isinstance(part, str)
            tokens += self.context.tokenizer.encode(part, number == 0, limit).ids if is_text else [part]
            if len(tokens) > limit:
                raise ContextLengthError(
                    f"the prompt is too long: the context holds {limit} tokens", "prompt"
                )
        return tokens


class Infills(LlamaAdapter):
    id_prefix = "infill-"
    # llama.vim always sends `samplers`.
    own_fields = (*LlamaAdapter.own_fields, *InfillFields.model_fields, "samplers")

    def read(self, body: Json) -> list[Generation]:
        fields = validate(InfillFields, body)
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


def either_completions(body: Json, context: Context) -> Adapter:
    """/completions is both llama-server's own route and OpenAI's without /v1, so the body decides."""
    is_openais = "n_predict" not in body and ("model" in body or "max_tokens" in body)
    return (TextCompletions if is_openais else LlamaCompletions)(body, context)


def generation_settings(sampling: Json, max_tokens: int | None) -> Json:
    """Takes the fields of `Sampling`, and returns them under llama-server's names."""
    names = ("seed", "temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")
    return {
        **{name: sampling[name] for name in (*names, "repeat_last_n")},
        "repeat_penalty": sampling["repetition_penalty"],
        "n_predict": UNSET if max_tokens is None else max_tokens,
    }


def _pick(body: Json, paths: list[str]) -> Json:
    """Returns the fields at paths such as `timings/prompt_n`, and skips paths that lead nowhere."""
    known = dict(body)
    for name, part in body.items():
        if isinstance(part, dict):
            known |= {f"{name}/{inner}": value for inner, value in part.items()}
    return {path: known[path] for path in paths if path in known}
