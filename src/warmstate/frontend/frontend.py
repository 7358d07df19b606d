"""Checks what a client asked for, and turns it into a request for the core."""

import logging
import pickle
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from warmstate.api.options import EngineOptions
from warmstate.api.results import Completion
from warmstate.cache import Keep, Kind, PromptLayout
from warmstate.cache.layout import Storage
from warmstate.cache.tokens import as_ids
from warmstate.core.images import NO_IMAGES, PromptImages
from warmstate.core.request import ChatOptions, OutputOptions, Request
from warmstate.core.sampling import MAX_LOGPROBS, Sampling, check_number
from warmstate.core.service import Service
from warmstate.errors import ContextLengthError, ModelError, RequestError
from warmstate.frontend.generation import NO_DEFAULTS, Defaults, Generation, Settings
from warmstate.frontend.grammar.output_format import OutputFormat
from warmstate.frontend.grammar.process import GrammarProcess
from warmstate.frontend.grammar.writer import Grammars, GrammarSource
from warmstate.frontend.messages import MAX_KEEP_SECONDS, Conversation, Message
from warmstate.frontend.output.calls import CallOptions
from warmstate.frontend.prompt import paragraphs
from warmstate.frontend.prompt.builder import Prompt, PromptBuilder
from warmstate.frontend.prompt.encoder import Encoder
from warmstate.frontend.prompt.features import FeatureReader
from warmstate.frontend.prompt.image_prompts import ImagePrompts
from warmstate.frontend.prompt.infill import Infill, InfillPrompts
from warmstate.frontend.prompt.kept_tools import KeptTools
from warmstate.frontend.prompt.openings import Openings
from warmstate.frontend.prompt.template import ChatTemplate, NoTemplateError
from warmstate.frontend.prompt.template_file import read_template_file
from warmstate.frontend.reasoning import with_template_defaults
from warmstate.frontend.reply import Reply
from warmstate.frontend.salted_cache import SaltedCache
from warmstate.frontend.tokenizer_bundle import TokenizerBundle

log = logging.getLogger("warmstate")

NO_TEMPLATE = (
    "this model has no chat template in Jinja: give one with --chat-template FILE, such as the "
    "chat_template.jinja or tokenizer_config.json of its original repository"
)
NO_GENERATION = "this model embeds or reranks, and generates no text"
MAX_STOPS, MAX_STOP_CHARS = 64, 1024
MAX_SALT_CHARS = 1024
REMEMBERED_GRAMMAR_BYTES = 16 << 20


def read_template(options: EngineOptions) -> str | None:
    return read_template_file(Path(options.chat_template)) if options.chat_template else None


def check_salt(salt: str | None) -> None:
    if not isinstance(salt or "", str) or len(salt or "") > MAX_SALT_CHARS:
        raise RequestError(
            f"cache_salt must be a string of at most {MAX_SALT_CHARS} characters", "cache_salt"
        )


class Frontend:
    def __init__(
        self,
        service: Service,
        bundle: TokenizerBundle,
        options: EngineOptions,
        defaults: Defaults = NO_DEFAULTS,
    ) -> None:
        self.defaults = replace(defaults, sampling={**bundle.sampling_defaults, **defaults.sampling})
        self.service, self.bundle, self.limits = service, bundle, service.limits
        self._prewarms = options.prewarm and options.prefix_cache
        self._new_image_prompts = partial(
            ImagePrompts,
            bundle.tokenizer,
            self.limits.vision,
            self.limits.max_model_len,
            rejects=options.images == "reject",
        )
        self._images = self._new_image_prompts()
        self._encoder = Encoder(bundle.tokenizer, self.limits.max_model_len)
        self._kept_tools = KeptTools() if options.keep_tools else None
        self._infills = InfillPrompts(
            bundle.tokenizer, self.limits.max_model_len, options.trust_special_tokens
        )
        self._builder = None
        self._grammar_process = GrammarProcess()
        self._grammars: SaltedCache[bytes] = SaltedCache(REMEMBERED_GRAMMAR_BYTES)
        self._features = FeatureReader()
        self._openings = Openings()
        try:
            template = ChatTemplate(bundle.tokenizer, read_template(options), options.preserve_thinking)
            self._builder = PromptBuilder(
                bundle.tokenizer,
                template,
                self.limits.max_model_len,
                options.trust_special_tokens,
                options.sort_tools,
                self._encoder,
            )
        except NoTemplateError:
            if options.chat_template:
                raise
            if bundle.generates:
                log.warning("%s. Until then it only continues raw prompts", NO_TEMPLATE)
        if self._builder and defaults.template_options:
            try:
                self.text(Generation(Conversation([Message("user", "?")])))
            except RequestError as error:  # Every chat would fail.
                raise ModelError(f"--reasoning or --chat-template-kwargs cannot be used: {error}") from error

    @property
    def builder(self) -> PromptBuilder:
        if self._builder is None:
            raise RequestError(NO_TEMPLATE, "messages")
        return self._builder

    def forget(self, salt_prefix: str) -> None:
        """Drops all that is remembered of the requests whose salts have this prefix."""
        work = self._builder, self._encoder, self._images, self._grammars
        for memory in (*work, self._kept_tools, self._features, self._openings):
            if memory:
                memory.forget(salt_prefix)

    def _images_for(self, generation: Generation) -> ImagePrompts:
        """A request that may keep nothing remembers its images only while it is prepared."""
        return self._new_image_prompts() if _memory_salt(generation) is None else self._images

    def _prompt(self, generation: Generation, images: ImagePrompts) -> tuple[Prompt, PromptImages]:
        if isinstance(generation.input, Infill):
            return self._infills.build(generation.input, generation.settings.add_special_tokens), NO_IMAGES
        if not isinstance(chat := generation.input, Conversation):
            return self._raw_prompt(chat, generation), NO_IMAGES
        decoded = images.read(chat, generation.salt)
        prompt = self.builder.build(chat, generation.is_constrained, _memory_salt(generation))
        return images.place(prompt, chat, decoded)

    def has_new_images(self, generation: Generation) -> bool:
        """Tells whether preparing it will decode an image, which even a small file can make slow."""
        chat, images = generation.input, self._images_for(generation)
        return isinstance(chat, Conversation) and images.needs_decoding(chat, generation.salt)

    def count_tokens(self, generation: Generation) -> int:
        """Counts the tokens of a conversation, which need not fit the context."""
        chat = self._conversation(generation)
        return self._images.extra_tokens(chat) + self.builder.count(chat, generation.is_constrained)

    def text(self, generation: Generation, generation_prompt: bool = True) -> str:
        """Renders a conversation with the chat template."""
        return self.builder.text(self._conversation(generation), generation.is_constrained, generation_prompt)

    def tokens(self, generation: Generation, generation_prompt: bool, limit: int) -> list[int]:
        """Returns the tokens of a conversation, which need not fit the context."""
        tokens = self.bundle.tokenizer.encode(self.text(generation, generation_prompt), limit=limit).ids
        return self._images.widen(tokens, self._conversation(generation), limit)

    def _conversation(self, generation: Generation, decoder: ImagePrompts | None = None) -> Conversation:
        """Returns the conversation as the model will see it. Its images are decoded only by a `decoder`."""
        assert isinstance(generation.input, Conversation)
        chat = with_template_defaults(generation.input, self.defaults.template_options)
        chat = (decoder or self._images_for(generation)).with_notes(chat, generation.salt, bool(decoder))
        return self._kept_tools.restore(chat, _memory_salt(generation)) if self._kept_tools else chat

    def prepare(self, generation: Generation) -> Reply:
        try:
            reply = self.without_grammars(generation)
            source = self.grammar_source(reply)
            grammars = self.ready_grammars(reply, source)
            return reply.held_to(grammars or self.write_grammars(reply, source, self._grammar_process.write))
        except RecursionError:
            raise RequestError("the request's values are nested too deeply") from None

    def close(self) -> None:
        self._grammar_process.close()

    def grammar_source(self, reply: Reply) -> GrammarSource:
        generation = reply.generation
        if not isinstance(generation.input, Conversation):
            return GrammarSource(generation.format)
        tool_format = self.builder.template.tool_format
        return GrammarSource.of_chat(
            generation.input, generation.format, tool_format, reply.prompt.in_reasoning
        )

    def ready_grammars(self, reply: Reply, source: GrammarSource) -> Grammars | None:
        """Returns the grammars if they are remembered or are sure to be cheap, and need no child process."""
        if pickled := self._grammars.get(_memory_salt(reply.generation), source.digest):
            # Each request gets strings of its own, because the core limits a grammar's time by its identity.
            grammars: Grammars = pickle.loads(pickled)
            return grammars
        return self.write_grammars(reply, source, GrammarSource.write) if source.is_plain else None

    def write_grammars(
        self, reply: Reply, source: GrammarSource, write: Callable[[GrammarSource], Grammars]
    ) -> Grammars:
        """Writes the grammars with `write`, and remembers them for the next turn."""
        grammars = write(source)
        if grammars.reply or grammars.call:
            pickled = pickle.dumps(grammars)
            self._grammars.put(_memory_salt(reply.generation), source.digest, pickled, len(pickled))
        return grammars

    def without_grammars(self, generation: Generation) -> Reply:
        """Prepares all but the grammars, which a server writes apart so that no other request waits."""
        if not self.bundle.generates:
            raise RequestError(NO_GENERATION, "model")
        decoder = self._images_for(generation)
        if isinstance(generation.input, Conversation):
            generation = replace(generation, input=self._conversation(generation, decoder))
        settings = generation.settings
        sampling = self._sampling(settings)
        check_salt(settings.cache_salt)
        if not isinstance(settings.prompt_cache_key or "", str):
            raise RequestError("prompt_cache_key must be a string", "prompt_cache_key")
        self.check_tokens(settings.stop_token_ids, "stop_token_ids")
        if settings.prompt_logprobs is not None:
            check_number("prompt_logprobs", settings.prompt_logprobs, 0, MAX_LOGPROBS, whole=True)
        prompt, images = self._prompt(generation, decoder)
        max_tokens = self._max_tokens(generation, prompt)
        keep = prompt.layout.keep + _keeps(settings, len(prompt.tokens))
        features = None
        if (salt := _memory_salt(generation)) is not None:
            given = generation.input
            prompt = self._openings.observe(given, prompt, salt)
            features = self._features.read(
                given, prompt.tokens, prompt.layout, salt, settings.prompt_cache_key
            )
            if self._kept_tools and isinstance(given, Conversation):
                self._kept_tools.observe(given, salt)
        layout = replace(prompt.layout, keep=keep, signs=features)
        output = OutputOptions(
            min_tokens=settings.min_tokens,
            stop=_stops(settings.stop),
            keeps_stop=settings.include_stop_str_in_output,
            stop_tokens=tuple(settings.stop_token_ids),
            ignore_eos=settings.ignore_eos,
            hides_special_tokens=settings.skip_special_tokens,
        )
        if isinstance(chat := generation.input, Conversation):
            options = self._chat_options(chat, generation.format, prompt)
            grammar_start = "" if chat.tool_choice == "required" else chat.reply_start
            output = replace(output, chat=options, grammar_start=grammar_start)
            opener = self.bundle.tokenizer.single_token(options.calls.tool_format.opener)
            if chat.tools and not options.tools and opener is not None:
                sampling = replace(sampling, logit_bias={**sampling.logit_bias, opener: -100})
        elif isinstance(infill := generation.input, Infill):
            ends = () if output.ignore_eos else self._infills.stop_tokens
            output = replace(output, stop_tokens=output.stop_tokens + ends, line_limits=infill.line_limits)
        scores_prompt = settings.prompt_logprobs is not None
        storage = settings.storage
        if storage == Storage.DISK_IF_WORTHWHILE and not (max_tokens or scores_prompt):
            storage = Storage.DISK
        request = Request(
            prompt.tokens,
            max_tokens,
            generation.salt,
            layout,
            sampling,
            output,
            scores_prompt,
            images,
            storage,
        )
        return Reply(generation, prompt, request)

    def _chat_options(self, chat: Conversation, wanted: OutputFormat | None, prompt: Prompt) -> ChatOptions:
        calls = CallOptions(
            self.builder.template.tool_format,
            frozenset(chat.strict_tools),
            single=not chat.parallel_calls,
            first_only=wanted is not None,
        )
        roles = (message.role for message in reversed(chat.messages) if message.role != "system")
        follows_result = next(roles, None) == "tool"
        budget = chat.thinking_budget
        if budget is None and not chat.names_budget:
            budget = self.defaults.thinking_budget
        return ChatOptions(prompt.in_reasoning, budget, chat.callable_tools(), calls, follows_result)

    def _max_tokens(self, generation: Generation, prompt: Prompt) -> int:
        """Returns how many tokens the reply may have."""
        length, settings = self.limits.max_model_len, generation.settings
        room = length - len(prompt.tokens)
        only_scores = settings.prompt_logprobs is not None and settings.max_tokens == 0
        if room < (0 if only_scores else 1):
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
        if not reply.request.uses_cache:
            return
        said = Message(
            "assistant",
            chat.reply_start + completion.text,
            chat.reasoning_start + completion.reasoning or None,
            list(completion.tool_calls),
        )
        likeliest = self._next_turn(reply, chat, said, Kind.PREWARM)
        if likeliest is None:
            return
        shared = min(reply.prompt.layout.next_turn or 0, *reply.prompt.layout.message_starts[-1:])
        self.service.prewarm(likeliest, shared)
        second = self._next_turn(reply, chat, said, Kind.INTERRUPTION) if said.calls else None
        if second and not np.array_equal(second.prompt, likeliest.prompt):
            self.service.prewarm(second, shared)

    def _next_turn(self, reply: Reply, chat: Conversation, said: Message, kind: Kind) -> Request | None:
        """Returns the prewarm of the next turn, or None if there can be no such turn."""
        request = reply.request
        try:
            rendered = self.builder.next_turn(chat, reply.prompt, said, kind == Kind.INTERRUPTION)
            prompt, images = self._images.place(
                rendered, chat, [each.image for each in request.images.placed]
            )
        except RequestError:
            return None
        if not 0 < len(prompt.tokens) < self.limits.max_model_len:
            return None
        return Request(
            prompt.tokens,
            0,
            request.salt,
            prompt.layout,
            images=images,
            storage=request.storage,
            prewarm=True,
            prewarm_kind=kind,
            id=request.id,
        )

    def _raw_prompt(self, given: Any, generation: Generation) -> Prompt:
        if isinstance(given, str) and given:
            special_tokens = generation.settings.add_special_tokens
            tokens = self._encoder.encode(given, _memory_salt(generation), special_tokens).ids
        else:
            listed = given.tolist() if hasattr(given, "tolist") else list(given)
            self.check_tokens(listed, "prompt")
            tokens = as_ids(listed)
        if not len(tokens):
            raise RequestError("the prompt is empty", "prompt")
        breaks = paragraphs.in_raw_prompt(self.bundle.tokenizer, tokens)
        return Prompt(tokens, PromptLayout(paragraphs=breaks))

    def check_tokens(self, tokens: Sequence[Any], name: str) -> None:
        for token in tokens:
            if type(token) is not int or not 0 <= token < self.limits.vocab_size:
                raise RequestError(
                    f"{name}: the token id {token!r} is out of range (0 to {self.limits.vocab_size - 1})",
                    name,
                )

    def _sampling(self, settings: Settings) -> Sampling:
        self.check_tokens(list(settings.sampling.get("logit_bias", ())), "logit_bias")
        defaults = {"seed": secrets.randbits(63), **self.defaults.sampling}
        return Sampling(**{**defaults, **settings.sampling})


def _memory_salt(generation: Generation) -> str | None:
    """Returns the salt under which a request's preparation is remembered, or None if it may not be."""
    return None if generation.settings.storage == Storage.NONE else generation.salt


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
