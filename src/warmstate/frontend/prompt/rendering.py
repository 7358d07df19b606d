"""A rendering is a conversation's text, with the offset at which each message begins."""

import re
from dataclasses import dataclass, replace

from warmstate.cache.tokens import Ids, as_ids
from warmstate.errors import RequestError
from warmstate.frontend.messages import Json, Message
from warmstate.frontend.prompt.template import ChatTemplate, MessageDelimiters

# Unicode reserves these two for internal use. A text that holds them only loses its message positions.
MARK_OPEN, MARK_CLOSE = "\ufdd0", "\ufdd1"
MARK = re.compile(f"{MARK_OPEN}([0-9]{{1,9}}){MARK_CLOSE}")
UNKNOWN = -1


@dataclass(frozen=True)
class Rendering:
    text: str
    contents: Ids  # Each message's content begins at this offset, which may be UNKNOWN.
    starts: Ids  # Each message, and then the reply, begins at this offset.


def locate_messages(
    template: ChatTemplate, messages: list[Message], tools: list[Json], options: Json, text: str
) -> Rendering:
    """Finds the messages in the text that the template wrote for them."""
    contents = _content_starts(template, messages, tools, options, text)
    starts = _message_starts([message.role for message in messages], contents, text, template.delimiters)
    listed = [contents.get(number, UNKNOWN) for number in range(len(messages))]
    return Rendering(text, as_ids(listed), as_ids(starts))


def _content_starts(
    template: ChatTemplate, messages: list[Message], tools: list[Json], options: Json, text: str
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
        pieces = MARK.split(template.render(marked, tools, options))
    except RequestError:
        return {}
    if not text.startswith("".join(pieces[::2])):
        return {}
    starts, offset = {}, 0
    for before, number_text in zip(pieces[::2], pieces[1::2], strict=False):
        offset += len(before)
        starts[int(number_text)] = offset
    return starts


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
        elif role == "tool" and delimiters.long_result_header and number in contents:
            found = -1  # A result that is edited or cleared keeps its header.
        elif number in contents and not (role == "assistant" and delimiters.inside_reply and number):
            found = text.rfind(delimiter, cursor, limits[number])
        else:
            found = text.find(delimiter, cursor, limits[number]) if number else -1
        starts.append(found + len(delimiter) if found >= 0 and delimiter else fallback)
        cursor = max(starts[-1], contents.get(number, 0))
    return starts
