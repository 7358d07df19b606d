"""`Engine` is the Python API, which docs/reference/python-api.md describes."""

import asyncio
import weakref
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
    Sized,
)
from contextlib import aclosing, closing
from functools import partial
from pathlib import Path
from typing import Any, Self, overload

from warmstate.api.batch import Batch
from warmstate.api.options import EngineOptions
from warmstate.api.results import Completion, Delta
from warmstate.core.backend_choice import find_model
from warmstate.core.client import CoreClient
from warmstate.errors import RequestError
from warmstate.frontend.frontend import Frontend, read_template
from warmstate.frontend.generation import Generation, Settings
from warmstate.frontend.grammar.output_format import read_output_format
from warmstate.frontend.reply import Reply
from warmstate.protocols.chat_completions import read_conversation
from warmstate.system.progress import ProgressBar

CHAT_OPTIONS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "reasoning_effort",
    "enable_thinking",
    "thinking_token_budget",
    "continue_final_message",
    "chat_template_kwargs",
)
BAR_DELAY_SECONDS = 1

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]


class Engine:
    """Runs a model with its prefix cache in this process. Calls from several threads are batched together."""

    def __init__(self, model: str | Path, **options: Any) -> None:
        """`model` and the options are those of `warmstate serve`."""
        settings = EngineOptions(**options)
        self._running_limit = settings.running_limit
        self._placeholders = settings.images == "placeholder"
        read_template(settings)  # A bad template should fail before the weights are read.
        self._client = CoreClient(find_model(model, settings), settings)
        self._finaliser = weakref.finalize(self, self._client.close)
        try:
            self._frontend = Frontend(self._client, self._client.bundle, settings)
        except BaseException:
            self._finaliser()
            raise

    @overload
    def generate(self, prompt: Prompt, **options: Any) -> Completion: ...

    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Any) -> list[Completion]: ...

    def generate(self, prompt: Any, *, progress: bool = True, **options: Any) -> Any:
        """Continues a text or a list of token ids, or each of a list of those."""
        return self._complete(self._prepare_prompts(prompt, options), progress)

    @overload
    def chat(self, messages: Messages, **options: Any) -> Completion: ...

    @overload
    def chat(self, messages: Sequence[Messages], **options: Any) -> list[Completion]: ...

    def chat(self, messages: Any, *, progress: bool = True, **options: Any) -> Any:
        """Answers messages in Chat Completions form, or each of a list of conversations."""
        return self._complete(self._prepare_chats(messages, options), progress)

    @overload
    def score(self, prompt: Prompt, logprobs: int = 0, **options: Any) -> Completion: ...

    @overload
    def score(self, prompt: Sequence[Prompt], logprobs: int = 0, **options: Any) -> list[Completion]: ...

    def score(self, prompt: Any, logprobs: int = 0, *, progress: bool = False, **options: Any) -> Any:
        """Fills `prompt_logprobs` for a prompt, or for each of a list of prompts, and generates nothing."""
        return self._complete(self._prepare_scores(prompt, logprobs, options), progress)

    def stream(self, prompt: Prompt | Messages, **options: Any) -> Iterator[Delta]:
        """Yields the reply of `generate` or `chat` token by token. Leaving the loop early stops the work."""
        return self._stream(self._prepare_one(prompt, options))

    @overload
    async def agenerate(self, prompt: Prompt, **options: Any) -> Completion: ...

    @overload
    async def agenerate(self, prompt: Sequence[Prompt], **options: Any) -> list[Completion]: ...

    async def agenerate(self, prompt: Any, *, progress: bool = True, **options: Any) -> Any:
        return await self._acomplete(partial(self._prepare_prompts, prompt, options), progress)

    @overload
    async def achat(self, messages: Messages, **options: Any) -> Completion: ...

    @overload
    async def achat(self, messages: Sequence[Messages], **options: Any) -> list[Completion]: ...

    async def achat(self, messages: Any, *, progress: bool = True, **options: Any) -> Any:
        return await self._acomplete(partial(self._prepare_chats, messages, options), progress)

    @overload
    async def ascore(self, prompt: Prompt, logprobs: int = 0, **options: Any) -> Completion: ...

    @overload
    async def ascore(
        self, prompt: Sequence[Prompt], logprobs: int = 0, **options: Any
    ) -> list[Completion]: ...

    async def ascore(self, prompt: Any, logprobs: int = 0, *, progress: bool = False, **options: Any) -> Any:
        return await self._acomplete(partial(self._prepare_scores, prompt, logprobs, options), progress)

    async def astream(self, prompt: Prompt | Messages, **options: Any) -> AsyncIterator[Delta]:
        reply = await asyncio.to_thread(self._prepare_one, prompt, options)
        async with aclosing(self._astream(reply)) as deltas:
            async for delta in deltas:
                yield delta

    def cache_info(self) -> dict[str, Any]:
        return self._client.status()

    def clear_cache(self, *, disk: bool = False) -> None:
        """Drops from memory what no running request needs. With `disk`, the cache folder's entries go too."""
        self._frontend.forget("")
        if disk:
            self._client.erase("/", with_unlabelled=True)
        else:
            self._client.clear()

    def close(self) -> None:
        self._frontend.close()
        self._finaliser()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare_one(self, given: Any, options: dict[str, Any]) -> Reply:
        if len(given) > 0 and isinstance(given[0], Mapping):
            return self._prepare_chat(given, options)
        return self._prepare_prompt(given, options)

    def _prepare_prompt(self, prompt: Any, options: dict[str, Any]) -> Reply:
        return self._frontend.prepare(Generation(prompt, Settings.of(**options)))

    def _prepare_chat(self, messages: Any, options: dict[str, Any]) -> Reply:
        return self._frontend.prepare(chat_generation(messages, options, self._placeholders))

    def _prepare_prompts(self, given: Any, options: dict[str, Any]) -> Reply | list[Reply]:
        if not isinstance(given, str):
            # A tensor's own items would be tensors.
            given = given.tolist() if hasattr(given, "tolist") else list(given)
            if given and all(isinstance(each, Sized) for each in given):
                return _each("prompt", given, partial(self._prepare_prompt, options=options))
        return self._prepare_prompt(given, options)

    def _prepare_chats(self, given: Any, options: dict[str, Any]) -> Reply | list[Reply]:
        if isinstance(given, Sequence) and given and isinstance(given[0], list | tuple):
            return _each("conversation", given, partial(self._prepare_chat, options=options))
        return self._prepare_chat(given, options)

    def _prepare_scores(self, given: Any, logprobs: int, options: dict[str, Any]) -> Reply | list[Reply]:
        if isinstance(given, Sized) and not isinstance(given, str) and not len(given):
            return []
        return self._prepare_prompts(given, dict(**options, prompt_logprobs=logprobs, max_tokens=0))

    def _complete(self, replies: Reply | list[Reply], progress: bool) -> Any:
        if isinstance(replies, Reply):
            return deque(self._stream(replies), maxlen=1)[0].completion
        with _progress_bar(replies, progress) as bar, closing(self._batch(replies).deltas()) as deltas:
            for delta in deltas:
                if delta.completion:
                    bar.update()
        return [reply.completion for reply in replies]

    async def _acomplete(self, prepare: Callable[[], Reply | list[Reply]], progress: bool) -> Any:
        replies = await asyncio.to_thread(prepare)
        if isinstance(replies, Reply):
            return [delta.completion async for delta in self._astream(replies)][-1]
        with _progress_bar(replies, progress) as bar:
            async for delta in self._batch(replies).async_deltas():
                if delta.completion:
                    bar.update()
        return [reply.completion for reply in replies]

    def _stream(self, reply: Reply) -> Iterator[Delta]:
        with closing(self._batch([reply], past_limit=False).deltas()) as deltas:
            for delta in deltas:
                if delta.completion:
                    self._frontend.prewarm(reply, delta.completion)
                yield delta

    async def _astream(self, reply: Reply) -> AsyncGenerator[Delta, None]:
        async with aclosing(self._batch([reply]).async_deltas()) as deltas:
            async for delta in deltas:
                if delta.completion:
                    await asyncio.to_thread(self._frontend.prewarm, reply, delta.completion)
                yield delta

    def _batch(self, replies: list[Reply], past_limit: bool = True) -> Batch:
        return Batch(self._client, replies, self._running_limit, past_limit)


def _progress_bar(replies: list[Reply], shown: bool) -> ProgressBar:
    return ProgressBar(
        total=len(replies), desc="running", unit=" prompts", delay=BAR_DELAY_SECONDS, shown=shown
    )


def chat_generation(messages: Messages, options: Mapping[str, Any], placeholders: bool = False) -> Generation:
    conversation = read_conversation({"messages": messages, **options}, placeholders)
    settings = Settings.of(**{name: value for name, value in options.items() if name not in CHAT_OPTIONS})
    return Generation(conversation, settings, format=read_output_format(options))


def _each(kind: str, items: Iterable[Any], prepare: Callable[[Any], Reply]) -> list[Reply]:
    """Prepares every item before any runs. An error names the item's number."""
    replies = []
    for number, item in enumerate(items):
        try:
            replies.append(prepare(item))
        except RequestError as error:
            raise type(error)(f"{kind} {number}: {error}", error.param) from error
    return replies
