"""The Python API. docs/python.md describes it."""

import queue
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, Self, overload

from warmstate.chat.openai_format import read_conversation
from warmstate.chat.output_format import read_output_format
from warmstate.engine.assets import find_model
from warmstate.engine.frontend import Frontend, read_template
from warmstate.engine.generation import Generation, Settings
from warmstate.engine.jobs import Update
from warmstate.engine.options import EngineOptions
from warmstate.engine.reply import Reply
from warmstate.engine.results import Completion, Delta
from warmstate.engine.supervisor import Supervisor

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

Messages = Sequence[Mapping[str, Any]]


class Engine:
    """A model with its prefix cache, in this process. Calls from several threads are batched together."""

    def __init__(self, model: str | Path, **options: Any) -> None:
        """`model` and the options are those of `warmstate serve`."""
        settings = EngineOptions(**options)
        self._batch_size = settings.max_running
        self._placeholders = settings.images == "placeholder"
        read_template(settings)  # a bad one should fail before the weights are read
        self._supervisor = Supervisor(find_model(model, settings), settings)
        self._finaliser = weakref.finalize(self, self._supervisor.close)
        try:
            self._frontend = Frontend(self._supervisor, self._supervisor.assets, settings)
        except BaseException:
            self.close()
            raise

    def generate(self, prompt: str | Sequence[int], **options: Any) -> Completion:
        """Continue a text, or a list of token ids."""
        return _last(self._run(self._frontend.prepare(Generation(prompt, Settings.of(**options)))))

    def chat(self, messages: Messages, **options: Any) -> Completion:
        """Answer messages in Chat Completions form."""
        return _last(
            self._run(self._frontend.prepare(chat_generation(messages, options, self._placeholders)))
        )

    def stream(self, prompt: str | Sequence[int] | Messages, **options: Any) -> Iterator[Delta]:
        """`generate` or `chat`, piece by piece. Leaving the loop early stops the work."""
        is_chat = len(prompt) > 0 and isinstance(prompt[0], Mapping)
        given: Any = prompt
        if is_chat:
            return self._run(self._frontend.prepare(chat_generation(given, options, self._placeholders)))
        return self._run(self._frontend.prepare(Generation(given, Settings.of(**options))))

    @overload
    def score(self, prompt: str | Sequence[int], logprobs: int = 0, **options: Any) -> Completion: ...

    @overload
    def score(
        self, prompt: Sequence[str | Sequence[int]], logprobs: int = 0, **options: Any
    ) -> list[Completion]: ...

    def score(self, prompt: Any, logprobs: int = 0, **options: Any) -> Completion | list[Completion]:
        """Fill `prompt_logprobs` for a prompt, or for each of a list of prompts, and generate nothing."""
        settings = Settings.of(**options, prompt_logprobs=logprobs, max_tokens=0)
        is_several = not isinstance(prompt, str) and all(isinstance(each, Sized) for each in prompt)
        prompts = prompt if is_several else [prompt]
        replies = [self._frontend.prepare(Generation(each, settings)) for each in prompts]
        completions: list[Completion] = []
        for start in range(0, len(replies), self._batch_size):
            completions += self._run_together(replies[start : start + self._batch_size])
        return completions if is_several else completions[0]

    def cache_info(self) -> dict[str, Any]:
        return self._supervisor.status()

    def clear_cache(self) -> None:
        """Drop from memory what no running request needs."""
        self._supervisor.clear()

    def close(self) -> None:
        self._finaliser()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run_together(self, replies: list[Reply]) -> list[Completion]:
        updates: list[queue.SimpleQueue[Update]] = [queue.SimpleQueue() for _ in replies]
        pairs = list(zip(replies, updates, strict=True))
        submission = self._supervisor.submit([(reply.job, own.put) for reply, own in pairs])
        try:
            return [_last(_deltas(reply, own)) for reply, own in pairs]
        finally:
            submission.cancel()

    def _run(self, reply: Reply) -> Iterator[Delta]:
        updates: queue.SimpleQueue[Update] = queue.SimpleQueue()
        submission = self._supervisor.submit([(reply.job, updates.put)])
        try:
            for delta in _deltas(reply, updates):
                if delta.completion:
                    self._frontend.prewarm(reply, delta.completion)
                yield delta
        finally:
            submission.cancel()


def chat_generation(messages: Messages, options: Mapping[str, Any], placeholders: bool = False) -> Generation:
    conversation = read_conversation({"messages": messages, **options}, placeholders)
    settings = Settings.of(**{name: value for name, value in options.items() if name not in CHAT_OPTIONS})
    return Generation(conversation, settings, format=read_output_format(options))


def _deltas(reply: Reply, updates: queue.SimpleQueue[Update]) -> Iterator[Delta]:
    while (delta := reply.read(update := updates.get())).completion is None:
        if not update.is_early:
            yield delta
    yield delta


def _last(deltas: Iterator[Delta]) -> Completion:
    completion = deque(deltas, maxlen=1)[0].completion
    assert completion is not None
    return completion
