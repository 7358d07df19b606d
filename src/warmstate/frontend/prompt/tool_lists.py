"""Recent tool lists are remembered, because one prompt does not show what changed at the edge of its list."""

import threading
from dataclasses import replace

from cachetools import LRUCache

from warmstate.cache.tokens import Ids
from warmstate.frontend.prompt.builder import Prompt

MAX_HASHES = 2048  # Each tool list has two.
OPENING_TOKENS = 3  # The message before a list may once have continued like this many of its tokens.
SHARED_TOKENS = 4  # The text after a list may have this many tokens in common with one more tool.


class ToolLists:
    def __init__(self) -> None:
        self._known: LRUCache[int, None] = LRUCache(MAX_HASHES)
        self._lock = threading.Lock()

    def observe(self, prompt: Prompt, salt: str) -> Prompt:
        """Adjusts the token range of the tool list, inside which a miss is reported as a change of tools."""
        if not prompt.tools:
            return prompt
        start, stop = prompt.tools.start, prompt.tools.stop
        if not self._is_new(prompt.tokens[start + OPENING_TOKENS : stop], salt):
            start += OPENING_TOKENS  # A miss in these tokens means that the message before was shortened.
        if self._is_new(prompt.tokens[:stop], salt):
            stop += SHARED_TOKENS  # A miss in these tokens means that the last tool was removed.
        return replace(prompt, tools=range(start, stop))

    def _is_new(self, tokens: Ids, salt: str) -> bool:
        key = hash((salt, tokens.tobytes()))
        with self._lock:
            is_new = key not in self._known
            self._known[key] = None
        return is_new
