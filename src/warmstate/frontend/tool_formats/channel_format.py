"""In these formats a reply is a few messages, whose headers tell reasoning, text and calls apart.

output/channels.py separates the messages.
"""

import re
from abc import abstractmethod
from collections.abc import Container
from dataclasses import dataclass
from enum import Enum
from typing import ClassVar

from warmstate.frontend.literals import dump
from warmstate.frontend.tool_formats.base import ToolFormat


class Part(Enum):
    """The parser is in one of these parts of a reply."""

    OPENING = "opening"  # The prompt may or may not have written the first header.
    HEADER = "header"
    REASONING = "reasoning"
    TEXT = "text"
    CALL = "call"


@dataclass(frozen=True)
class ChannelFormat(ToolFormat):
    message_end: ClassVar[str]  # This ends a message, and not the reply.
    next_message: ClassVar[str]  # Each header after the first begins with this.
    # A text may talk about the tags, so a message that lacks its end stops only at one of these.
    next_headers: ClassVar[tuple[str, ...]]
    header_starts: ClassVar[tuple[str, ...]]  # The message's end counts only if one of these follows it.
    reply_starts: ClassVar[tuple[str, ...]]  # A reply that begins with one of these begins with a header.
    header_ends: ClassVar[tuple[str, ...]]  # A header also ends at a call's opener, or at `message_end`.
    header_words: ClassVar[re.Pattern[str]]  # This matches as much of a broken header as is surely markup.

    @abstractmethod
    def read_header(self, header: str, ending: str, tools: Container[str]) -> tuple[Part, str]:
        """Returns what follows a header, and any text that must be put before that.

        `ending` is one of `header_ends`, or `message_end`, or empty if the header runs into its text.
        """

    @property
    def call_lead(self) -> str:
        return self.next_message


@dataclass(frozen=True)
class NamedHeaders(ChannelFormat):
    """These formats name a tool twice, in the header and in the body. The name in the body counts."""

    @abstractmethod
    def call_header(self, name: str) -> str:
        """Returns what stands before the opener of a reply's first call."""

    def call_rules(self, tools: dict[str, str], several: bool) -> list[str]:
        headed = (
            f"{dump(self.call_header(name) + self.opener + self.gap)} {rule}" for name, rule in tools.items()
        )
        return [*super().call_rules(tools, several), f"call_message: {' | '.join(headed)}"]

    def calls_rule(self, several: bool) -> str:
        return f"call_message ({dump(self.between_calls)} call_message)*" if several else "call_message"
