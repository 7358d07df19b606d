"""Keeps a conversation's text from becoming control tokens, with which a fetched page could forge turns.

A mark is put inside each control token's text. It passes through the template, keeps the tokenizer from
seeing the token, and is then dropped by the tokenizer's normaliser.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from warmstate.frontend.images.parts import IMAGE_TAGS
from warmstate.frontend.literals import map_strings, whole_characters
from warmstate.frontend.messages import Conversation, Message, ToolCall
from warmstate.frontend.tokenizer import PLAIN_MARK, Tokenizer


class PlainText:
    def __init__(self, tokenizer: Tokenizer, trust_special_tokens: bool = False) -> None:
        tags = {} if trust_special_tokens else tokenizer.tags
        # Tags such as <tool_call> stay tokens in the model's own replies: that is how it wrote them.
        in_replies = [text for token, text in tags.items() if token in tokenizer.hidden]
        self._without_images = _Escaping(list(tags.values()), in_replies)
        # Not even trusted text may pass for one of a conversation's images.
        self._with_images = _Escaping([*tags.values(), *IMAGE_TAGS], [*in_replies, *IMAGE_TAGS])

    def apply(self, conversation: Conversation) -> Conversation:
        has_images = any(message.images for message in conversation.messages)
        return (self._with_images if has_images else self._without_images).apply(conversation)


def text_escaper(tokenizer: Tokenizer) -> Callable[[str], str]:
    """For text outside a conversation."""
    return _escaper(list(tokenizer.tags.values()))


class _Escaping:
    def __init__(self, tags: list[str], tags_in_replies: list[str]) -> None:
        self._escape = _escaper(tags)
        self._escape_reply = _escaper(tags_in_replies)

    def apply(self, conversation: Conversation) -> Conversation:
        return replace(
            conversation,
            messages=[self._message(message) for message in conversation.messages],
            tools=map_strings(conversation.tools, self._escape),
            template_options=map_strings(conversation.template_options, self._escape),
            reply_start=self._escape_reply(conversation.reply_start),
            reasoning_start=self._escape_reply(conversation.reasoning_start),
        )

    def _message(self, message: Message) -> Message:
        escape = self._escape_reply if message.role == "assistant" else self._escape
        calls = [
            ToolCall(escape(call.id), escape(call.name), map_strings(call.arguments, escape))
            for call in message.calls
        ]

        def written(length: int) -> str:
            cuts = [-1, *(offset for offset, _ in message.images if offset < length), length]
            return "".join(IMAGE_TAGS).join(escape(message.content[a + 1 : b]) for a, b in pairwise(cuts))

        content = written(len(message.content))

        def moved(offset: int) -> int:
            return offset if content == message.content else len(written(offset))

        return replace(
            message,
            content=content,
            reasoning=map_strings(message.reasoning, escape),
            calls=calls,
            extra=map_strings(message.extra, escape),
            keeps=[(moved(offset), seconds) for offset, seconds in message.keeps],
        )


def _escaper(tokens: list[str]) -> Callable[[str], str]:
    # Templates put names and keys in angle brackets, so a token may lack those and still be finished.
    insides = {token[1:-1] for token in tokens if not token[1:-1].isidentifier()}
    # Only the first character is matched, so that tokens that overlap are all found.
    by_first: dict[str, list[str]] = {}
    for token in tokens:
        rest = rf"{re.escape(token[1:-1])}(?:{re.escape(token[-1])}|\Z)"
        by_first.setdefault(re.escape(token[0]), []).append(rest)
    starts = re.compile("|".join(f"{first}(?={'|'.join(rests)})" for first, rests in by_first.items()))

    def escape(text: str) -> str:
        if text in insides:
            return text + PLAIN_MARK
        return starts.sub(rf"\g<0>{PLAIN_MARK}", whole_characters(text))

    return escape if tokens else whole_characters
