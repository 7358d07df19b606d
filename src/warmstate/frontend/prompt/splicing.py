"""A splicer renders only the end of a long conversation, and takes the rest from an earlier rendering.

A template is a program, so a prompt's own text is always rendered whole. Splices serve to find the messages
in that text, where they are checked against it, and to predict later turns, where a mistake only wastes work.

A splice assumes that a template writes an old message differently only when the first question or answer
comes after it, as those that drop old reasoning do. A template that fails a probe of this is never spliced.
"""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from warmstate.cache.tokens import Ids, common_length
from warmstate.errors import RequestError
from warmstate.frontend.messages import Json, Message
from warmstate.frontend.prompt.rendering import UNKNOWN, Rendering, locate_messages
from warmstate.frontend.prompt.template import (
    ANSWER,
    PROBE_CALL,
    PROBE_RESULT,
    PROBE_TOOL,
    QUESTION,
    ChatTemplate,
)
from warmstate.frontend.salted_cache import SaltedCache

REMEMBERED_BYTES = 64 << 20
NEIGHBOURS = 2  # A message's text may depend on so many of those after it.
KEY_STEP = 8  # A conversation is remembered under its first messages, whose number is a multiple of this.
KEYS_TRIED = 8


class Version(Enum):
    """A conversation keeps one rendering of each version, since a template may write them all differently."""

    PROMPT = auto()
    ANSWERED = auto()  # An answer and another question follow.
    NEXT_TURN = auto()  # The reply follows, and then its likeliest successor.
    INTERRUPTED = auto()  # The reply's call follows, and then its result and a question.


class _Outline(NamedTuple):
    """An outline is all that a splice must know of the messages, so that they need not be kept."""

    hashes: Ids
    last_question: int
    last_answer: int


_Versions = dict[Version, tuple[_Outline, Rendering]]


class Splicer:
    """A splicer serves one request and its prewarms. Their messages must have been normalised."""

    def __init__(
        self,
        template: ChatTemplate,
        tools: list[Json],
        options: Json,
        memory: SaltedCache[_Versions] | None,
        salt: str | None = None,
    ) -> None:
        """Without a memory, it renders every conversation whole."""
        self.tools = tools
        self._template, self._options, self._memory, self._salt = template, options, memory, salt
        self._versions: _Versions = {}
        self._key: int | None = None
        self._hashes: dict[int, int] = {}  # The request's messages are hashed once, and found by identity.
        self._messages: list[Message] = []  # This reference keeps their ids from being used again.

    def locate(self, messages: list[Message], text: str) -> Rendering:
        """Finds the request's messages in its true text. Call this first."""
        outline = self._outline(messages)
        self._messages = messages
        self._hashes = dict(zip(map(id, messages), outline.hashes.tolist(), strict=True))
        self._recall(outline)
        rendering = self._splice(messages, outline)
        if rendering is None or rendering.text != text:
            self._versions = {}  # Nothing has confirmed them, and the template may have read the date.
            rendering = locate_messages(self._template, messages, self.tools, self._options, text)
        self._remember(Version.PROMPT, outline, rendering)
        return rendering

    def predict(self, messages: list[Message], version: Version) -> Rendering:
        """Renders a continuation of the request's messages."""
        outline = self._outline(messages)
        rendering = self._splice(messages, outline) or self._whole(messages)
        self._remember(version, outline, rendering)
        return rendering

    def _outline(self, messages: list[Message]) -> _Outline:
        hashes = np.array([self._hashes.get(id(message)) or _hash(message) for message in messages])
        end = len(messages)
        return _Outline(hashes, _last(messages, end, _is_question), _last(messages, end, _is_answer))

    def _recall(self, outline: _Outline) -> None:
        """Takes over the renderings of the conversation's last request, even if its end has been edited."""
        lengths = range(KEY_STEP, len(outline.hashes) - NEIGHBOURS, KEY_STEP)[-KEYS_TRIED:]
        if self._memory and lengths:
            setting = repr((self.tools, self._options))
            keys = [hash((setting, outline.hashes[:length].tobytes())) for length in reversed(lengths)]
            self._key = keys[0]
            self._versions = next(filter(None, (self._memory.pop(self._salt, key) for key in keys)), {})

    def _remember(self, version: Version, outline: _Outline, rendering: Rendering) -> None:
        if self._memory and _is_in_order(rendering):
            self._versions = self._versions | {version: (outline, rendering)}  # Others may hold the old dict.
            if self._key is not None:
                parts = [
                    part
                    for known, rendered in self._versions.values()
                    for part in (known.hashes, rendered.text, rendered.contents, rendered.starts)
                ]
                self._memory.put(self._salt, self._key, self._versions, sum(map(sys.getsizeof, parts)))

    def _whole(self, messages: list[Message]) -> Rendering:
        text = self._template.render(messages, self.tools, self._options)
        return locate_messages(self._template, messages, self.tools, self._options, text)

    def _splice(self, messages: list[Message], outline: _Outline) -> Rendering | None:
        """Returns None if no earlier rendering has enough in common with these messages."""
        choices = [(_joint(outline, *known), known[1]) for known in self._versions.values()]
        joint, earlier = max(choices, key=lambda choice: choice[0], default=(-1, None))
        # The shortened conversation must be well formed: a system message, a question, and a reply onwards.
        first = _last(messages, joint, lambda message: message.role == "assistant")
        first = _last(messages, first, lambda message: message.role != "assistant") + 1
        question = _last(messages, min(first, outline.last_question + 1), _is_question)
        if earlier is None or question < 0:
            return None
        opening = [messages[0], messages[question]] if messages[0].role == "system" else [messages[question]]
        with contextlib.suppress(RequestError):
            ending = self._whole([*opening, *messages[first:]])
            place = len(opening) + joint - first
            if ending.contents[place] != UNKNOWN and _is_in_order(ending):
                return _joined(earlier, joint, ending, place)
        return None


class Splicers:
    """This remembers the renderings of recent conversations, for the splicers of their next requests."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._memory: SaltedCache[_Versions] = SaltedCache(REMEMBERED_BYTES)
        self.are_used = self._passes_probe()

    def for_request(self, tools: list[Json], options: Json, salt: str | None) -> Splicer:
        return Splicer(self._template, tools, options, self._memory if self.are_used else None, salt)

    def forget(self, salt_prefix: str) -> None:
        self._memory.forget(salt_prefix)

    def _passes_probe(self) -> bool:
        """Tells whether splices predict the ways in which a chat that ends in a tool loop can go on."""
        step = [replace(ANSWER, calls=[PROBE_CALL]), replace(PROBE_RESULT, content="RESULT\n" * 1000)]
        history = [Message("system", "NOTE"), *[QUESTION, *step, ANSWER] * 2, QUESTION, *step * 4]
        template = self._template
        try:
            messages, tools = template.normalise(history, [PROBE_TOOL])
            splicer = Splicer(template, tools, {}, self._memory)
            if splicer.locate(messages, template.render(messages, tools)).contents.max() == UNKNOWN:
                return False
            for ending in (step, [*step, QUESTION], [ANSWER, QUESTION], [ANSWER, QUESTION, *step]):
                messages, _ = template.normalise(history + ending, [PROBE_TOOL])
                if splicer.predict(messages, Version.NEXT_TURN).text != template.render(messages, tools):
                    return False
        except RequestError:
            return False
        return True


def _hash(message: Message) -> int:
    calls = [(call.id, call.name, call.arguments) for call in message.calls]
    return hash((message.role, message.content, message.reasoning, repr((calls, message.extra))))


def _is_question(message: Message) -> bool:
    return message.role == "user" and not message.content.lstrip().startswith("<tool_response>")


def _is_answer(message: Message) -> bool:
    return message.role == "assistant" and not message.calls


def _last(messages: list[Message], end: int, is_wanted: Callable[[Message], bool]) -> int:
    """Returns the index of the last such message before `end`, or -1."""
    return next((number for number in reversed(range(end)) if is_wanted(messages[number])), -1)


def _is_in_order(rendering: Rendering) -> bool:
    return bool((np.diff(rendering.contents[rendering.contents != UNKNOWN]) > 0).all())


def _joint(outline: _Outline, known: _Outline, rendering: Rendering) -> int:
    """Returns the last message up to whose content a known rendering holds for the new messages, or -1."""
    is_fit = rendering.contents[: max(0, common_length(outline.hashes, known.hashes) - NEIGHBOURS)] != UNKNOWN
    for pair in ((outline.last_question, known.last_question), (outline.last_answer, known.last_answer)):
        # Such a message follows these in only one of the two.
        is_fit[max(0, min(pair)) : max(0, *pair)] = False
    return int(np.flatnonzero(is_fit).max(initial=-1))


def _joined(earlier: Rendering, joint: int, ending: Rendering, place: int) -> Rendering:
    """Joins two renderings at the content of a message, which has the index `place` in the second."""
    cut, resumption = earlier.contents[joint], ending.contents[place]
    contents, starts = ending.contents[place + 1 :], ending.starts[place + 1 :]
    shift = cut - resumption
    return Rendering(
        earlier.text[:cut] + ending.text[resumption:],
        np.concatenate(
            [earlier.contents[: joint + 1], np.where(contents == UNKNOWN, contents, contents + shift)]
        ),
        np.concatenate([earlier.starts[: joint + 1], starts + shift]),
    )
