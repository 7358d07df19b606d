"""The builder turns a conversation into tokens, and finds where each message begins."""

from bisect import bisect_right
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from warmstate.cache import Keep, PromptLayout
from warmstate.cache.tokens import Ids
from warmstate.errors import RequestError
from warmstate.frontend.cancellation import check_cancelled
from warmstate.frontend.messages import Conversation, Json, Message
from warmstate.frontend.prompt import paragraphs
from warmstate.frontend.prompt.encoder import Encoded, Encoder
from warmstate.frontend.prompt.plain_text import PlainText
from warmstate.frontend.prompt.rendering import MARK_OPEN, UNKNOWN, Rendering
from warmstate.frontend.prompt.splicing import Splicer, Splicers, Version
from warmstate.frontend.prompt.template import ChatTemplate
from warmstate.frontend.prompt.text_size import check_length, check_size
from warmstate.frontend.reasoning import Opening, reply_opening
from warmstate.frontend.tokenizer import Tokenizer

MAX_KEEPS = 64


class History(NamedTuple):
    """A chat's prompt keeps this, so that its next turn can be built without preparing it all again."""

    escaped: Conversation
    splicer: Splicer
    salt: str | None


@dataclass(frozen=True)
class Prompt:
    tokens: Ids
    layout: PromptLayout
    messages: tuple[tuple[int, str, int | None], ...] = ()  # Each is (first token, role, client's index).
    boilerplate: int = 0  # The template wrote this many tokens before the client's first.
    in_reasoning: bool = False  # The prompt ends inside reasoning.
    tools: range = range(0)  # These tokens list the tools.
    is_familiar: bool = False  # Its opening is much like that of a recent prompt. See `openings.py`.
    history: History | None = field(default=None, compare=False, repr=False)

    def message_at(self, position: int) -> tuple[str, int | None]:
        index = bisect_right(self.messages, position, key=lambda message: message[0]) - 1
        return self.messages[index][1:] if index >= 0 else ("", None)


class PromptBuilder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        max_tokens: int,
        trust_special_tokens: bool = False,
        sort_tools: bool = False,
        encoder: Encoder | None = None,
    ) -> None:
        self.template = template
        self._sorts_tools = sort_tools
        self._tokenizer, self._max_tokens = tokenizer, max_tokens
        self._plain_text = PlainText(tokenizer, trust_special_tokens)
        self._encoder = encoder or Encoder(tokenizer, max_tokens)
        self._splicers = Splicers(template)

    def build(self, conversation: Conversation, constrained: bool = False, salt: str | None = None) -> Prompt:
        """Returns the prompt and its layout. `constrained` says that a grammar covers the whole answer.

        Work is remembered under the salt, if there is one. That never changes a token.
        """
        conversation, messages, tools, rendered = self._render(conversation)
        text, in_reasoning = self._begin_reply(rendered, conversation, constrained)
        # Encoding comes first, so a prompt that is too long is refused before any other rendering.
        encoded = self._encoder.encode(text, salt)
        splicer = self._splicers.for_request(tools, conversation.template_options, salt)
        rendering = splicer.locate(messages, rendered)
        history = History(conversation, splicer, salt)
        layout = self._layout(history, messages, rendering, text, encoded)
        roles, starts = [message.role for message in messages], [0, *layout.message_starts]
        layout = replace(
            layout,
            keep=_keeps(messages, rendering, encoded, layout),
            paragraphs=paragraphs.in_chat(text, encoded.ends, roles, starts),
        )
        named = tuple(zip(starts, roles, [each.number for each in messages], strict=False))
        listing = range(*map(encoded.tokens_before, self._tools_offsets(conversation, rendered)))
        boilerplate = encoded.tokens_before(max(0, rendering.contents[0]))
        boilerplate = min(boilerplate, listing.start) if tools else boilerplate
        return Prompt(encoded.ids, layout, named, boilerplate, in_reasoning, listing, history=history)

    def forget(self, salt_prefix: str) -> None:
        """Drops the renderings under the salts with this prefix. The encoder has a method of its own."""
        self._splicers.forget(salt_prefix)

    def _layout(
        self, history: History, messages: list[Message], rendering: Rendering, text: str, encoded: Encoded
    ) -> PromptLayout:
        positions = encoded.ends.searchsorted(rendering.starts, "right").tolist()
        first_turn = int(messages[0].role == "system")
        try:
            later = [*messages, Message("assistant", MARK_OPEN), Message("user", MARK_OPEN)]
            shared = _shared_length(text, history.splicer.predict(later, Version.ANSWERED).text)
        except RequestError:
            shared = len(text)
        call_lead = self.template.tool_format.call_lead
        return PromptLayout(
            message_starts=tuple(positions[1:]),
            system_end=positions[first_turn] if first_turn or history.splicer.tools else None,
            next_turn=encoded.tokens_before(shared),
            call_opener=tuple(self._tokenizer.encode(call_lead).ids) if history.escaped.tools else (),
        )

    def count(self, conversation: Conversation, constrained: bool = False) -> int:
        return self._tokenizer.count(self.text(conversation, constrained), self._max_tokens)

    def text(self, conversation: Conversation, constrained: bool, generation_prompt: bool = True) -> str:
        """Returns the text that is tokenised. PLAIN_MARK is inside each escaped special token."""
        conversation, _, _, history = self._render(conversation, generation_prompt)
        return self._begin_reply(history, conversation, constrained)[0] if generation_prompt else history

    def _render(
        self, given: Conversation, generation_prompt: bool = True
    ) -> tuple[Conversation, list[Message], list[Json], str]:
        """Returns the escaped conversation, its normalised messages and tools, and the rendered text."""
        if not given.messages:
            raise RequestError("messages must not be empty", "messages")
        check_size(given)
        if self._sorts_tools:
            given = given.with_sorted_tools()
        messages = self.template.with_reasoning_apart(_with_last_keeps(given.messages))
        conversation = self._plain_text.apply(replace(given, messages=messages))
        messages, tools = self.template.normalise(conversation.messages, conversation.tools)
        text = self.template.render(messages, tools, conversation.template_options, generation_prompt)
        check_length(len(text))
        return conversation, messages, tools, text

    def _begin_reply(self, text: str, chat: Conversation, constrained: bool) -> tuple[str, bool]:
        """Appends the reply's prefilled start. Also returns whether the text now ends inside reasoning."""
        template, tags = self.template, self.template.tool_format.reasoning_tags
        if chat.reasoning_is_open:
            return template.with_reasoning(text, is_open=True) + chat.reasoning_start, True
        opening = reply_opening(chat, constrained)
        if chat.reasoning_start:
            text = template.with_reasoning(text, is_open=True) + chat.reasoning_start.strip() + tags.end
        elif chat.reply_start:
            text = template.with_reasoning(text, is_open=False)
        elif constrained and template.thinking_is_optional:
            text = template.with_reasoning(text, is_open=opening is Opening.ANYTHING)
        if tags.is_open(text):
            return text, True
        if opening is Opening.TEXT:
            text += template.tool_format.text_start + chat.reply_start
        return text, False

    def next_turn(
        self, conversation: Conversation, prompt: Prompt, reply: Message, interrupted: bool = False
    ) -> Prompt:
        """Returns the prefix that the next request will have: the history and this reply, rendered again.

        `prompt` is what `build` returned for the conversation. `interrupted` says that a user's message will
        follow the result of the reply's call.
        """
        history = prompt.history
        assert history is not None
        replies = [message for message in conversation.messages if message.role == "assistant"]
        if replies and not any(message.reasoning for message in replies):
            reply = replace(reply, reasoning=None)  # This client does not send reasoning back.
        followers = [Message("tool", "?", extra={"tool_call_id": call.id}) for call in reply.calls[:1]]
        if interrupted or not followers:
            followers.append(Message("user", "?"))
        added = self.template.with_reasoning_apart([reply, *followers])
        escaped = [*history.escaped.messages, *self._plain_text.for_messages(added, conversation)]
        messages, _ = self.template.normalise(escaped, history.escaped.tools)
        rendering = history.splicer.predict(
            messages, Version.INTERRUPTED if interrupted else Version.NEXT_TURN
        )
        check_length(len(rendering.text))
        encoded = self._encoder.encode(rendering.text, history.salt)
        layout = self._layout(history, messages, rendering, rendering.text, encoded)
        starts = layout.message_starts[: -len(followers)]
        return Prompt(encoded.ids[: starts[-1]], replace(layout, message_starts=starts))

    def _tools_offsets(self, conversation: Conversation, text: str) -> tuple[int, int]:
        """Finds the tool list in the text, by rendering the first messages with and without the tools."""
        if not conversation.tools:
            return 0, 0
        roles = [message.role for message in conversation.messages]
        first = conversation.messages[: next((n for n, role in enumerate(roles) if role != "system"), 0) + 1]
        try:
            listed, plain = (
                self.template.render(*self.template.normalise(first, tools), conversation.template_options)
                for tools in (conversation.tools, [])
            )
        except RequestError:
            return 0, 0
        start = _shared_length(listed, plain)
        stop = len(listed) - _shared_length(listed[start:][::-1], plain[start:][::-1])
        # A template may also mention tools before the system message's text, and list them after it.
        system = first[0].content.strip() if roles[0] == "system" else ""
        if system and (found := listed.find(system, start, stop)) >= 0:
            start = found + len(system)
        return (start, stop) if text.startswith(listed[:start]) else (0, 0)


def _keeps(
    messages: list[Message], rendering: Rendering, encoded: Encoded, layout: PromptLayout
) -> tuple[Keep, ...]:
    keeps = []
    for number, message in enumerate(messages):
        for offset, seconds in message.keeps:
            check_cancelled()
            length, content = layout.message_starts[number], rendering.contents[number]
            if content != UNKNOWN and message.content[offset:].strip():
                length = encoded.tokens_before(content + len(message.content[:offset].strip())) - 1
            keeps.append(Keep(length, seconds))
    return tuple(keeps)


def _shared_length(a: str, b: str) -> int:
    """Returns the length of the common prefix. It halves the range, so that Python compares no characters."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


def _with_last_keeps(messages: list[Message]) -> list[Message]:
    """Drops all but the last cache hints, since each costs a pass over its message and a checkpoint."""
    trimmed = []
    room = MAX_KEEPS
    for message in reversed(messages):
        if len(message.keeps) > room:
            message = replace(message, keeps=message.keeps[len(message.keeps) - room :])
        room -= len(message.keeps)
        trimmed.append(message)
    return trimmed[::-1]
