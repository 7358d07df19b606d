"""This module escapes special tokens in a conversation's text, so that a fetched page cannot forge turns.

A mark is put inside each special token's text. The mark passes through the template, keeps the tokenizer from
matching the token, and is then dropped by the tokenizer's normaliser.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from warmstate.frontend.cancellation import check_cancelled
from warmstate.frontend.images.parts import IMAGE_TAGS
from warmstate.frontend.literals import map_strings, whole_characters
from warmstate.frontend.messages import Conversation, Message, ToolCall
from warmstate.frontend.tokenizer import PLAIN_MARK, Tokenizer

Escape = Callable[[str], str]


class PlainText:
    def __init__(self, tokenizer: Tokenizer, trust_special_tokens: bool = False) -> None:
        tags = {} if trust_special_tokens else tokenizer.tags
        # Tags such as <tool_call> stay tokens in the model's own replies: that is how it wrote them.
        in_replies = [text for token, text in tags.items() if token in tokenizer.hidden]
        self._without_images = _escaper(list(tags.values())), _escaper(in_replies)
        # Not even trusted text may pass for one of a conversation's images.
        self._with_images = _escaper([*tags.values(), *IMAGE_TAGS]), _escaper([*in_replies, *IMAGE_TAGS])

    def apply(self, chat: Conversation) -> Conversation:
        escape, escape_reply = self._escapers(chat)
        return replace(
            chat,
            messages=self.for_messages(chat.messages, chat),
            tools=map_strings(chat.tools, escape),
            template_options=map_strings(chat.template_options, escape),
            reply_start=escape_reply(chat.reply_start),
            reasoning_start=escape_reply(chat.reasoning_start),
        )

    def for_messages(self, messages: list[Message], chat: Conversation) -> list[Message]:
        """Escapes messages that belong to the conversation, or will follow it."""
        escape, escape_reply = self._escapers(chat)
        return [_escaped(m, escape_reply if m.role == "assistant" else escape) for m in messages]

    def _escapers(self, chat: Conversation) -> tuple[Escape, Escape]:
        return self._with_images if chat.images() else self._without_images


def text_escaper(tokenizer: Tokenizer) -> Escape:
    """Returns a function that escapes special tokens in a text that is not part of a conversation."""
    return _escaper(list(tokenizer.tags.values()))


def _escaped(message: Message, escape: Escape) -> Message:
    def written(length: int) -> str:
        check_cancelled()
        if not message.images:
            return escape(message.content[:length])
        cuts = [-1, *(offset for offset, _ in message.images if offset < length), length]
        return "".join(IMAGE_TAGS).join(escape(message.content[a + 1 : b]) for a, b in pairwise(cuts))

    calls = [ToolCall(escape(c.id), escape(c.name), map_strings(c.arguments, escape)) for c in message.calls]
    content = written(len(message.content))
    is_unchanged = content == message.content
    keeps = [(at if is_unchanged else len(written(at)), seconds) for at, seconds in message.keeps]
    reasoning, extra = message.reasoning and escape(message.reasoning), map_strings(message.extra, escape)
    return Message(message.role, content, reasoning, calls, extra, keeps, message.number, message.images)


def _escaper(tokens: list[str]) -> Escape:
    # Templates put names and keys in angle brackets, which would complete a token that lacks its own.
    insides = {token[1:-1] for token in tokens if not token[1:-1].isidentifier()}
    # Only the first character is matched, so that tokens that overlap are all found.
    by_first: dict[str, list[str]] = {}
    for token in tokens:
        rest = rf"{re.escape(token[1:-1])}(?:{re.escape(token[-1])}|\Z)"
        by_first.setdefault(re.escape(token[0]), []).append(rest)
    starts = re.compile("|".join(f"{first}(?={'|'.join(rests)})" for first, rests in by_first.items()))

    def marked(start: re.Match[str]) -> str:
        return start[0] + PLAIN_MARK

    def escape(text: str) -> str:
        if text in insides:
            return text + PLAIN_MARK
        return starts.sub(marked, whole_characters(text))

    return escape if tokens else whole_characters
