"""The latest output items of Responses stay in memory, since clients send an `item_reference` for them."""

import threading
from collections.abc import Mapping
from typing import Any

from cachetools import LRUCache

from warmstate.frontend.messages import Json
from warmstate.frontend.prompt.text_size import check_length

MAX_CHARACTERS = 1 << 24
ITEM_CHARACTERS = 256  # Each item is charged this much beside its text.


def item_type(item: Mapping[str, Any]) -> str:
    """Returns an input item's type, which a message and a reference may both leave out."""
    return str(item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message"))


class StoredItems:
    """Each API key has a store of its own, so no key can read another's items or push them out."""

    def __init__(self, max_characters: int = MAX_CHARACTERS) -> None:
        self._items: LRUCache[tuple[str, str], tuple[Json, int]] = LRUCache(
            max_characters, getsizeof=lambda entry: min(entry[1], max_characters)
        )
        self._lock = threading.Lock()

    def keep(self, salt: str, item: Json, text_length: int) -> None:
        with self._lock:
            self._items.pop((salt, item["id"]), None)  # Its earlier form must not count against the limit.
            self._items[salt, item["id"]] = item, text_length + len(salt) + ITEM_CHARACTERS

    def resolve(self, salt: str, items: list[Any]) -> list[Any]:
        """Returns the input with the items in place of their references. Unknown references stay."""
        resolved, total = [], 0
        for item in items:
            if isinstance(item, dict) and item_type(item) == "item_reference":
                with self._lock:
                    stored = self._items.get((salt, str(item.get("id"))))
                if stored:
                    item, size = stored
                    total += size - len(salt) - ITEM_CHARACTERS
                    check_length(total)  # A small request can refer to one long item many times.
            resolved.append(item)
        return resolved
