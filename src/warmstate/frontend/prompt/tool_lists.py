"""Remembers recent lists of tools, since one prompt alone does not show what changed at a list's edge."""

import threading
from collections import OrderedDict
from dataclasses import replace

from warmstate.cache.tokens import Ids
from warmstate.frontend.prompt.builder import Prompt

MAX_NAMES = 2048  # two for each list
OPENING_TOKENS = 3  # of a list, that the message before it may have gone on with
SHARED_TOKENS = 4  # that what follows a list may have in common with one more tool


class ToolLists:
    def __init__(self) -> None:
        self._known: OrderedDict[int, None] = OrderedDict()
        self._lock = threading.Lock()

    def observe(self, prompt: Prompt, salt: str) -> Prompt:
        """Moves the edges of `prompt.tools`, between which a miss is laid to the tools."""
        if not prompt.tools:
            return prompt
        start, stop = prompt.tools.start, prompt.tools.stop
        if not self._is_new(prompt.tokens[start + OPENING_TOKENS : stop], salt):
            start += OPENING_TOKENS  # a miss here is that of a message that has been cut short
        if self._is_new(prompt.tokens[:stop], salt):
            stop += SHARED_TOKENS  # and one here is that of a last tool that has been dropped
        return replace(prompt, tools=range(start, stop))

    def _is_new(self, tokens: Ids, salt: str) -> bool:
        name = hash((salt, tokens.tobytes()))
        with self._lock:
            is_new = name not in self._known
            self._known[name] = None
            self._known.move_to_end(name)
            if len(self._known) > MAX_NAMES:
                self._known.popitem(last=False)
        return is_new
