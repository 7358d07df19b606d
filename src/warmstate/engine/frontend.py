"""The text side of the engine: checks a request, makes its jobs, and reads their updates into a reply."""

import logging
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from warmstate.cache import Keep, PromptLayout
from warmstate.cache.tokens import as_ids
from warmstate.chat import grammar
from warmstate.chat.calls import CallOptions, Parsed
from warmstate.chat.messages import MAX_KEEP_SECONDS, Conversation, Message
from warmstate.chat.output_format import OutputFormat
from warmstate.chat.prompts import Prompt, PromptBuilder
from warmstate.chat.schema_rules import DroppedKeyword
from warmstate.chat.template import ChatTemplate, NoTemplateError
from warmstate.chat.template_file import read_template_file
from warmstate.engine.assets import Assets
from warmstate.engine.jobs import ChatReply, Job, Service, Update
from warmstate.engine.options import EngineOptions
from warmstate.engine.results import CacheReport, Completion, Delta, TokenLogprob, explain
from warmstate.errors import ContextLengthError, EngineError, RequestError
from warmstate.sampling import Sampling, check_number

log = logging.getLogger("warmstate")

NO_TEMPLATE = (
    "this model has no chat template in Jinja: give one with --chat-template FILE, such as the "
    "chat_template.jinja or tokenizer_config.json of its original repository"
)
MAX_STOPS, MAX_STOP_CHARS = 64, 1024
MAX_SALT_CHARS = 1024


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A request's options. None takes the model's default."""

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool = True  # to a raw prompt; a template writes its own
    cache_salt: str | None = None
    keep_seconds: float | None = None  # keep the prompt cached for so long
    keep_tokens: int | None = None  # or only so much of it


@dataclass(frozen=True)
class Generation:
    """The one internal request."""

    input: Conversation | str | Sequence[int]
    settings: Settings = field(default_factory=Settings)
    namespace: str = ""  # of the API key; a salt only subdivides it
    format: OutputFormat | None = None

    @property
    def salt(self) -> str:
        return f"{self.namespace}/{self.settings.cache_salt or ''}"


class Reply:
    def __init__(
        self, generation: Generation, prompt: Prompt, job: Job, dropped: tuple[DroppedKeyword, ...] = ()
    ) -> None:
        self.generation, self.prompt, self.job, self._dropped = generation, prompt, job, dropped
        self._whole = Parsed()
        self._tokens: list[int] = []
        self._logprobs: list[TokenLogprob] = []
        self._reasoning_tokens = 0
        self._report: CacheReport | None = None

    def again(self, number: int) -> "Reply":
        """Another choice for the same prompt."""
        sampling = replace(self.job.sampling, seed=(self.job.sampling.seed + number) % 2**64)
        return Reply(
            self.generation,
            self.prompt,
            replace(self.job, sampling=sampling, id=f"{self.job.id}-{number}"),
            self._dropped,
        )

    def read(self, update: Update) -> Delta:
        if update.error:
            raise EngineError(update.error)
        if self._report is None or not self._tokens:
            self._report = explain(self.prompt, update.match, update.from_disk)
        parsed, whole, logprob = update.parsed, self._whole, None
        whole.text += parsed.text
        whole.reasoning += parsed.reasoning
        whole.calls += parsed.calls
        if sample := update.sample:
            self._tokens.append(sample.token)
            self._reasoning_tokens = len(self._tokens) if parsed.reasoning else self._reasoning_tokens
            if sample.logprob is not None:
                logprob = TokenLogprob(
                    sample.token, sample.logprob, tuple(sample.top_logprobs), update.in_text
                )
                self._logprobs.append(logprob)
        completion = None
        if update.finish_reason:
            completion = Completion(
                text=whole.text,
                reasoning=whole.reasoning,
                tool_calls=tuple(whole.calls),
                tokens=tuple(self._tokens),
                logprobs=tuple(self._logprobs),
                finish_reason="tool_calls"
                if whole.calls and update.finish_reason == "stop"
                else update.finish_reason,
                stop_string=update.stopped_by,
                reasoning_tokens=self._reasoning_tokens,
                cache=self._report,
                dropped_keywords=self._dropped,
            )
        calls, pieces = tuple(parsed.calls), tuple(parsed.call_deltas)
        return Delta(parsed.text, parsed.reasoning, calls, logprob, self._report, completion, pieces)


def read_template(options: EngineOptions) -> str | None:
    return read_template_file(Path(options.chat_template)) if options.chat_template else None


class Frontend:
    def __init__(self, service: Service, assets: Assets, options: EngineOptions) -> None:
        self.service, self.assets, self.limits = service, assets, service.limits
        self._prewarms = options.prewarm and options.prefix_cache
        self._builder = None
        try:
            template = ChatTemplate(assets.tokenizer, read_template(options), options.preserve_thinking)
            self._builder = PromptBuilder(
                assets.tokenizer, template, self.limits.max_model_len, options.trust_special_tokens
            )
        except NoTemplateError:
            if options.chat_template:
                raise
            log.warning("%s. Until then it only continues raw prompts", NO_TEMPLATE)

    @property
    def builder(self) -> PromptBuilder:
        if self._builder is None:
            raise RequestError(NO_TEMPLATE, "messages")
        return self._builder

    def prompt(self, generation: Generation, limited: bool = True) -> Prompt:
        if not isinstance(chat := generation.input, Conversation):
            return self._raw_prompt(chat, generation.settings.add_special_tokens)
        return self.builder.build(
            chat, limited, constrained=chat.tool_choice == "required" or generation.format is not None
        )

    def prepare(self, generation: Generation) -> Reply:
        settings = generation.settings
        sampling = self._sampling(settings)
        if not isinstance(settings.cache_salt or "", str) or len(settings.cache_salt or "") > MAX_SALT_CHARS:
            raise RequestError(
                f"cache_salt must be a string of at most {MAX_SALT_CHARS} characters", "cache_salt"
            )
        self._check_tokens(settings.stop_token_ids, "stop_token_ids")
        prompt = self.prompt(generation)
        layout = replace(prompt.layout, keep=prompt.layout.keep + _keeps(settings, len(prompt.tokens)))
        job = Job(
            prompt.tokens,
            generation.salt,
            layout,
            self._room(generation, prompt),
            sampling,
            min_tokens=settings.min_tokens,
            stop=_stops(settings.stop),
            keeps_stop=settings.include_stop_str_in_output,
            stop_tokens=tuple(settings.stop_token_ids),
            ignore_eos=settings.ignore_eos,
            hides_special_tokens=settings.skip_special_tokens,
        )
        if isinstance(chat := generation.input, Conversation):
            grammars = grammar.for_chat(
                chat, generation.format, self.builder.template.dialect, prompt.in_reasoning
            )
            job = self._as_chat(job, chat, generation.format, prompt)
        else:
            grammars = grammar.for_text(generation.format)
        if job.max_tokens:
            job = replace(job, grammar=grammars.reply, call_grammar=grammars.call)
        return Reply(generation, prompt, job, grammars.dropped)

    def _as_chat(self, job: Job, chat: Conversation, wanted: OutputFormat | None, prompt: Prompt) -> Job:
        dialect, tools = self.builder.template.dialect, chat.callable_tools()
        opener = self.assets.tokenizer.single_token(dialect.opener)
        if chat.tools and not tools and opener is not None:
            job = replace(
                job, sampling=replace(job.sampling, logit_bias={**job.sampling.logit_bias, opener: -100})
            )
        calls = CallOptions(
            dialect, chat.strict_tools, single=not chat.parallel_calls, first_only=wanted is not None
        )
        return replace(
            job,
            chat=ChatReply(prompt.in_reasoning, chat.thinking_budget, tools, calls),
            grammar_start="" if chat.tool_choice == "required" else chat.reply_start,
        )

    def _room(self, generation: Generation, prompt: Prompt) -> int:
        """How many tokens the reply may have."""
        length, settings = self.limits.max_model_len, generation.settings
        room = length - len(prompt.tokens)
        if room < 1:
            raise ContextLengthError(
                f"the prompt is too long: {len(prompt.tokens)} tokens > {length - 1} maximum "
                f"(the context length is {length}, and the reply needs room)",
                "messages" if isinstance(generation.input, Conversation) else "prompt",
            )
        if settings.max_tokens is not None:
            check_number("max_tokens", settings.max_tokens, 0, float("inf"), whole=True)
            room = min(room, settings.max_tokens)
        check_number("min_tokens", settings.min_tokens, 0, room, whole=True)
        return room

    def prewarm(self, reply: Reply, completion: Completion) -> None:
        chat = reply.generation.input
        if not (self._prewarms and isinstance(chat, Conversation) and completion.tokens):
            return
        said = Message(
            "assistant",
            chat.reply_start + completion.text,
            chat.thought_start + completion.reasoning or None,
            list(completion.tool_calls),
        )
        try:
            upcoming = self.builder.next_turn(chat, said)
        except RequestError:
            return  # there can be no next turn
        if 0 < len(upcoming.tokens) < self.limits.max_model_len:
            shared = min(reply.prompt.layout.next_turn or 0, *reply.prompt.layout.message_starts[-1:])
            self.service.prewarm(
                Job(upcoming.tokens, reply.job.salt, upcoming.layout, id=reply.job.id), shared
            )

    def _raw_prompt(self, given: Any, special_tokens: bool) -> Prompt:
        if isinstance(given, str):
            tokens = (
                self.assets.tokenizer.encode(given, special_tokens, self.limits.max_model_len).ids
                if given
                else []
            )
        else:
            tokens = given.tolist() if hasattr(given, "tolist") else list(given)
            self._check_tokens(tokens, "prompt")
        if not tokens:
            raise RequestError("the prompt is empty", "prompt")
        return Prompt(as_ids(tokens), PromptLayout())

    def _check_tokens(self, tokens: Sequence[Any], name: str) -> None:
        for token in tokens:
            if type(token) is not int or not 0 <= token < self.limits.vocab_size:
                raise RequestError(
                    f"{name}: the token id {token!r} is out of range (0 to {self.limits.vocab_size - 1})",
                    name,
                )

    def _sampling(self, settings: Settings) -> Sampling:
        given = {name: getattr(settings, name) for name in Sampling.__dataclass_fields__}
        chosen = {name: value for name, value in given.items() if value is not None}
        self._check_tokens(list(settings.logit_bias or ()), "logit_bias")
        return Sampling(**{"seed": secrets.randbits(63), **self.assets.sampling_defaults, **chosen})


def _stops(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
    if len(stops) > MAX_STOPS or not all(
        isinstance(each, str) and len(each) <= MAX_STOP_CHARS for each in stops
    ):
        raise RequestError(
            f"stop must be at most {MAX_STOPS} strings of at most {MAX_STOP_CHARS} characters", "stop"
        )
    return tuple(filter(None, stops))


def _keeps(settings: Settings, prompt_length: int) -> tuple[Keep, ...]:
    if settings.keep_seconds is None:
        return ()
    check_number("keep_seconds", settings.keep_seconds, 0, MAX_KEEP_SECONDS)
    length = prompt_length if settings.keep_tokens is None else settings.keep_tokens
    check_number("keep_tokens", length, 1, float("inf"), whole=True)
    return (Keep(length, settings.keep_seconds),)
