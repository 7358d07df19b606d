"""Keeps the latest output items of Responses in memory, since clients send an `item_reference` for them."""

import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from warmstate.frontend.messages import Json
from warmstate.frontend.prompt.text_size import check_length

MAX_CHARACTERS = 1 << 24
ITEM_CHARACTERS = 256  # are charged for each item beside its text


def item_type(item: Mapping[str, Any]) -> str:
    """A message and a reference may both leave their type out."""
    return str(item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message"))


class StoredItems:
    """Each API key has a store of its own, so no key can read another's items or push them out."""

    def __init__(self, max_characters: int = MAX_CHARACTERS) -> None:
        self._room = max_characters
        self._items: OrderedDict[tuple[str, str], tuple[Json, int]] = OrderedDict()
        self._lock = threading.Lock()

    def keep(self, salt: str, item: Json, text_length: int) -> None:
        """Replaces an earlier form of the item, and drops those that have gone unused for longest."""
        key, size = (salt, item["id"]), text_length + len(salt) + ITEM_CHARACTERS
        with self._lock:
            self._room += self._items.pop(key, (None, 0))[1] - size
            self._items[key] = item, size
            while self._room < 0:
                self._room += self._items.popitem(last=False)[1][1]

    def resolve(self, salt: str, items: list[Any]) -> list[Any]:
        """Returns the input with the items in place of their references. Unknown references stay."""
        resolved, total = [], 0
        for given in items:
            item = given
            if isinstance(given, dict) and item_type(given) == "item_reference":
                key = (salt, str(given.get("id")))
                with self._lock:
                    if key in self._items:
                        self._items.move_to_end(key)
                        item, size = self._items[key]
                        total += size - len(salt) - ITEM_CHARACTERS
                check_length(total)  # a small request can refer to one long item many times
            resolved.append(item)
        return resolved
