"""The openings of recent prompts are remembered, to tell a changed prompt from one that is simply new.

Both share only a few tokens with what the cache holds. An opening has up to three parts: the system message,
the tools and the first other message. A text is remembered as a MinHash sketch, which survives small edits.
"""

import heapq
import re
import zlib
from collections.abc import Hashable, Sequence
from dataclasses import replace

from warmstate.frontend.messages import Conversation
from warmstate.frontend.prompt.builder import Prompt
from warmstate.frontend.salted_cache import SaltedCache

REMEMBERED_BYTES = 16 << 20
SKETCHED_CHARS, SKETCHED_TOKENS = 2048, 512  # Only the start of a text is sketched.
PHRASE_LENGTH, SKETCH_SIZE = 4, 8  # A sketch has the smallest hashes of all runs of so many words or tokens.
OPENING_TOKENS = 3  # The message before a tool list may once have continued like this many of its tokens.
SHARED_TOKENS = 4  # The text after a tool list may have this many tokens in common with one more tool.


class Openings:
    def __init__(self) -> None:
        self._known: SaltedCache[bool] = SaltedCache(REMEMBERED_BYTES)

    def observe(self, given: object, prompt: Prompt, salt: str) -> Prompt:
        """Adds what earlier prompts reveal. `given` is the chat or raw prompt that became `prompt`."""
        if isinstance(given, Conversation):
            sketches = _sketches(given)
        else:
            sketches = [_sketch(prompt.tokens[:SKETCHED_TOKENS].tolist())]
        known = [
            2 * sum(self._was_known(salt, (part, key)) for key in sketch) > len(sketch)
            for part, sketch in enumerate(sketches)
            if sketch
        ]
        is_familiar = any(known) and 2 * sum(known) >= len(known)
        return replace(prompt, is_familiar=is_familiar, tools=self._tools_range(prompt, salt))

    def forget(self, salt_prefix: str) -> None:
        self._known.forget(salt_prefix)

    def _tools_range(self, prompt: Prompt, salt: str) -> range:
        """Returns the tokens in which a miss is the tools' doing. One prompt leaves its edges unsure."""
        if not prompt.tools:
            return prompt.tools
        start, stop = prompt.tools.start, prompt.tools.stop
        if self._was_known(salt, hash(prompt.tokens[start + OPENING_TOKENS : stop].tobytes())):
            start += OPENING_TOKENS  # A miss in these tokens means that the message before was shortened.
        if not self._was_known(salt, hash(prompt.tokens[:stop].tobytes())):
            stop += SHARED_TOKENS  # A miss in these tokens means that the last tool was removed.
        return range(start, stop)

    def _was_known(self, salt: str, key: Hashable) -> bool:
        was_known = bool(self._known.get(salt, key))
        self._known.put(salt, key, True, 0)
        return was_known


def _sketches(chat: Conversation) -> list[list[int]]:
    system = chat.messages[0].content if chat.messages[0].role == "system" else ""
    first = next((message.content for message in chat.messages if message.role != "system"), "")
    texts = (re.findall(r"\w{1,8}", text[:SKETCHED_CHARS]) for text in (system, first))
    return [*map(_sketch, texts), _sketch([tool["function"]["name"] for tool in chat.tools], phrase_length=1)]


def _sketch(items: Sequence[object], phrase_length: int = PHRASE_LENGTH) -> list[int]:
    starts = range(max(len(items) - phrase_length + 1, bool(items)))
    hashes = {zlib.crc32(ascii(items[start : start + phrase_length]).encode()) for start in starts}
    return heapq.nsmallest(SKETCH_SIZE, hashes)
