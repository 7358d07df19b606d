"""The Python API. docs/python.md describes it."""

import queue
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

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
        return _last(self._run(self._frontend.prepare(chat_generation(messages, options))))

    def stream(self, prompt: str | Sequence[int] | Messages, **options: Any) -> Iterator[Delta]:
        """`generate` or `chat`, piece by piece. Leaving the loop early stops the work."""
        is_chat = len(prompt) > 0 and isinstance(prompt[0], Mapping)
        given: Any = prompt
        return self._run(
            self._frontend.prepare(
                chat_generation(given, options) if is_chat else Generation(given, Settings.of(**options))
            )
        )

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

    def _run(self, reply: Reply) -> Iterator[Delta]:
        updates: queue.SimpleQueue[Update] = queue.SimpleQueue()
        submission = self._supervisor.submit([(reply.job, updates.put)])
        try:
            while (delta := reply.read(update := updates.get())).completion is None:
                if not update.is_early:
                    yield delta
            self._frontend.prewarm(reply, delta.completion)
            yield delta
        finally:
            submission.cancel()


def chat_generation(messages: Messages, options: Mapping[str, Any]) -> Generation:
    conversation = read_conversation({"messages": messages, **options})
    settings = Settings.of(**{name: value for name, value in options.items() if name not in CHAT_OPTIONS})
    return Generation(conversation, settings, format=read_output_format(options))


def _last(deltas: Iterator[Delta]) -> Completion:
    completion = deque(deltas, maxlen=1)[0].completion
    assert completion is not None
    return completion
