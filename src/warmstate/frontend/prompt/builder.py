"""The builder turns a conversation into tokens and finds where each message begins, in three renderings."""

import re
from bisect import bisect_right
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from warmstate.cache import Keep, PromptLayout
from warmstate.cache.tokens import Ids, as_ids
from warmstate.errors import RequestError
from warmstate.frontend.cancellation import check_cancelled
from warmstate.frontend.messages import Conversation, Json, Message
from warmstate.frontend.prompt.plain_text import PlainText
from warmstate.frontend.prompt.template import ChatTemplate, MessageDelimiters
from warmstate.frontend.prompt.text_size import check_length, check_size
from warmstate.frontend.reasoning import Opening, reply_opening
from warmstate.frontend.tokenizer import Tokenizer

# Unicode reserves these two for internal use. A text that holds them only loses its message positions.
MARK_OPEN, MARK_CLOSE = "\ufdd0", "\ufdd1"
MARK = re.compile(f"{MARK_OPEN}([0-9]{{1,9}}){MARK_CLOSE}")
MAX_KEEPS = 64


@dataclass(frozen=True)
class Prompt:
    tokens: Ids
    layout: PromptLayout
    messages: tuple[tuple[int, str, int | None], ...] = ()  # Each is (first token, role, client's index).
    boilerplate: int = 0  # The template wrote this many tokens before the client's first.
    in_reasoning: bool = False  # The prompt ends inside reasoning.
    tools: range = range(0)  # These tokens list the tools.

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
    ) -> None:
        self.template = template
        self._sorts_tools = sort_tools
        self._tokenizer, self._max_tokens = tokenizer, max_tokens
        self._plain_text = PlainText(tokenizer, trust_special_tokens)

    def build(self, conversation: Conversation, constrained: bool = False) -> Prompt:
        """Returns the prompt and its layout. `constrained` says that a grammar covers the whole answer."""
        conversation, messages, tools, history = self._render(conversation)
        options = conversation.template_options
        text, in_reasoning = self._begin_reply(history, conversation, constrained)
        # Encoding comes first, so a prompt that is too long is refused before the other two renderings.
        encoding = self._tokenizer.encode(text, limit=self._max_tokens)
        contents = self._content_starts(messages, tools, options, history)
        roles = [message.role for message in messages]
        starts = _message_starts(roles, contents, history, self.template.delimiters)

        def position(offset: int) -> int:
            check_cancelled()
            return tokens_before(encoding, offset, len(text))

        positions = [position(start) for start in starts]
        keeps = []
        for number, message in enumerate(messages):
            for offset, seconds in message.keeps:
                length = positions[number + 1]
                if number in contents and message.content[offset:].strip():
                    length = position(contents[number] + len(message.content[:offset].strip())) - 1
                keeps.append(Keep(length, seconds))
        first_turn = int(roles[0] == "system")
        call_lead = self.template.tool_format.call_lead
        layout = PromptLayout(
            message_starts=tuple(positions[1:]),
            system_end=positions[first_turn] if first_turn or tools else None,
            next_turn=position(self._shared_with_next_turn(messages, tools, options, text)),
            call_opener=tuple(self._tokenizer.encode(call_lead).ids) if conversation.tools else (),
            keep=tuple(keeps),
        )
        named = tuple(zip([0, *positions[1:]], roles, (each.number for each in messages), strict=False))
        boilerplate = 0 if tools else position(contents.get(0, 0))
        listing = range(*map(position, self._tools_offsets(conversation, history)))
        return Prompt(as_ids(encoding.ids), layout, named, boilerplate, in_reasoning, listing)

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

    def next_turn(self, conversation: Conversation, reply: Message, interrupted: bool = False) -> Prompt:
        """Returns the prefix that the next request will have: the history and this reply, rendered again.

        `interrupted` says that a user's message will follow the result of the reply's call.
        """
        replies = [message for message in conversation.messages if message.role == "assistant"]
        if replies and not any(message.reasoning for message in replies):
            reply = replace(reply, reasoning=None)  # This client does not send reasoning back.
        followers = [Message("tool", "?", extra={"tool_call_id": call.id}) for call in reply.calls[:1]]
        if interrupted or not followers:
            followers.append(Message("user", "?"))
        messages = [*conversation.messages, reply, *followers]
        chat = Conversation(messages, conversation.tools, template_options=conversation.template_options)
        prompt = self.build(chat)
        starts = prompt.layout.message_starts[: -len(followers)]
        return Prompt(prompt.tokens[: starts[-1]], replace(prompt.layout, message_starts=starts, keep=()))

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
        start = len(commonprefix([listed, plain]))
        stop = len(listed) - len(commonprefix([listed[start:][::-1], plain[start:][::-1]]))
        # A template may also mention tools before the system message's text, and list them after it.
        system = first[0].content.strip() if roles[0] == "system" else ""
        if system and (found := listed.find(system, start, stop)) >= 0:
            start = found + len(system)
        return (start, stop) if text.startswith(listed[:start]) else (0, 0)

    def _content_starts(
        self, messages: list[Message], tools: list[Json], options: Json, text: str
    ) -> dict[int, int]:
        """Finds where each message's content begins in the text, by rendering again with a mark there."""
        marked = []
        for number, message in enumerate(messages):
            # Templates test for blank content and for tags at its start, so those are left as they are.
            body = message.content.lstrip()
            if body and not body.startswith("<tool_response>") and "</think>" not in body:
                indent = message.content[: -len(body)]
                message = replace(message, content=f"{indent}{MARK_OPEN}{number}{MARK_CLOSE}{body}")
            marked.append(message)
        try:
            pieces = MARK.split(self.template.render(marked, tools, options))
        except RequestError:
            return {}
        if not text.startswith("".join(pieces[::2])):
            return {}
        starts, offset = {}, 0
        for before, number_text in zip(pieces[::2], pieces[1::2], strict=False):
            offset += len(before)
            starts[int(number_text)] = offset
        return starts

    def _shared_with_next_turn(
        self, messages: list[Message], tools: list[Json], options: Json, text: str
    ) -> int:
        later = [*messages, Message("assistant", MARK_OPEN), Message("user", MARK_OPEN)]
        try:
            return len(commonprefix([text, self.template.render(later, tools, options)]))
        except RequestError:
            return len(text)


def _message_starts(
    roles: list[str], contents: dict[int, int], text: str, delimiters: MessageDelimiters
) -> list[int]:
    """Returns where each message, and then the reply, begins: the last offset that any other would share.

    `contents` holds the offset of a message's content, where that is known.
    """
    limits = [len(text)] * (len(roles) + 1)  # No message begins after its own content, or a later one's.
    for number in reversed(range(len(roles))):
        limits[number] = contents.get(number, limits[number + 1])
    starts, cursor = [], 0
    for number, role in enumerate([*roles, None]):
        follows_result = number > 0 and roles[number - 1] == "tool"
        delimiter = (follows_result and delimiters.after_result) or delimiters.usual
        # A message with no delimiter before it, such as a second tool result, starts just before its content.
        fallback = max(cursor, contents[number] - 2) if number in contents else cursor
        if role is None:
            found, fallback = text.rfind(delimiter, cursor), len(text)
        elif role == "tool" and not delimiters.before_result and not follows_result:
            found = -1
        elif number in contents and not (role == "assistant" and delimiters.inside_reply and number):
            found = text.rfind(delimiter, cursor, limits[number])
        else:
            found = text.find(delimiter, cursor, limits[number]) if number else -1
        starts.append(found + len(delimiter) if found >= 0 and delimiter else fallback)
        cursor = max(starts[-1], contents.get(number, 0))
    return starts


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


def tokens_before(encoding: Any, offset: int, text_length: int) -> int:
    """Returns the number of tokens that end at or before a character offset."""
    if offset >= text_length:
        return len(encoding)

    def end(token: int) -> int:  # A token that the tokenizer itself adds has no offsets.
        return int((encoding.token_to_chars(token) or (0, 0))[1])

    return bisect_right(range(len(encoding)), offset, key=end)
