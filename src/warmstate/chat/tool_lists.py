"""Remembers recent lists of tools, since one prompt alone does not show that its last tool was dropped."""

import threading
from collections import OrderedDict
from dataclasses import replace

from warmstate.chat.prompts import Prompt

MAX_LISTS = 1024
SHARED_TOKENS = 4  # that what follows a list may have in common with one more tool


class ToolLists:
    def __init__(self) -> None:
        self._known: OrderedDict[int, None] = OrderedDict()
        self._lock = threading.Lock()

    def observe(self, prompt: Prompt, salt: str) -> Prompt:
        """If its list is new, a prompt that leaves another just after the list does so for its tools."""
        tools = prompt.tools
        if not tools:
            return prompt
        name = hash((salt, prompt.tokens[: tools.stop].tobytes()))
        with self._lock:
            is_new = name not in self._known
            self._known[name] = None
            self._known.move_to_end(name)
            if len(self._known) > MAX_LISTS:
                self._known.popitem(last=False)
        return replace(prompt, tools=range(tools.start, tools.stop + SHARED_TOKENS)) if is_new else prompt
