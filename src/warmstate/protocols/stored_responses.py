"""The latest responses and their items stay in memory, since clients refer to them by their ids."""

import json
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from cachetools import Cache, LRUCache

from warmstate.errors import NotFoundError, RequestError
from warmstate.frontend.json_size import JsonBudget
from warmstate.frontend.messages import Json
from warmstate.frontend.prompt.text_size import check_length

MAX_CHARACTERS = 1 << 24  # The items have this limit.
RESPONSES_FACTOR = 4  # The responses have so many times as much, since they hold their inputs and images too.
ITEM_CHARACTERS = 256  # Each item or response is charged this much beside its text.


@dataclass
class _Response:
    """The fields are JSON text, whose length says how much memory it takes."""

    salt: str
    previous_id: str | None
    items: list[str]  # These lists of items follow those of the previous response.
    body: str

    @property
    def size(self) -> int:
        return len(self.body) + sum(map(len, self.items)) + len(self.salt) + ITEM_CHARACTERS


def item_type(item: Mapping[str, Any]) -> str:
    """Returns an input item's type, which a message and a reference may both leave out."""
    return str(item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message"))


class StoredResponses:
    """Each API key has a store of its own, so no key can read another's responses or push them out."""

    def __init__(self, max_characters: int = MAX_CHARACTERS) -> None:
        self._items: LRUCache[tuple[str, str], tuple[Json, int]] = LRUCache(
            max_characters, getsizeof=lambda entry: min(entry[1], max_characters)
        )
        self._responses: LRUCache[str, _Response] = LRUCache(
            RESPONSES_FACTOR * max_characters, getsizeof=lambda response: response.size
        )
        self._lock = threading.Lock()

    def keep_response(self, salt: str, input_items: str, body: Json) -> None:
        """`input_items` is the JSON of the request's own input, without that of earlier responses."""
        items = [input_items, json.dumps(body["output"])]
        with self._lock:
            self._put(body["id"], _Response(salt, body["previous_response_id"], items, json.dumps(body)))

    def body(self, salt: str, response_id: str) -> str:
        with self._lock:
            return self._named(salt, response_id).body

    def delete(self, salt: str, response_id: str) -> None:
        """A later response of the same conversation takes over the items, and can still be continued."""
        with self._lock:
            deleted = self._named(salt, response_id)
            del self._responses[response_id]
            for item in json.loads(deleted.items[-1]):
                self._items.pop((deleted.salt, item["id"]), None)
            # Cache's own lookup does not count as a use.
            others = {key: Cache.__getitem__(self._responses, key) for key in self._responses}
            for key, later in others.items():
                if later.previous_id == response_id:
                    self._put(
                        key,
                        replace(later, previous_id=deleted.previous_id, items=deleted.items + later.items),
                    )

    def conversation(self, salt: str, response_id: str) -> list[Any]:
        """Returns the input and output items of a response and of all before it, oldest first."""
        newest_first: list[str] = []
        wanted: str | None = response_id
        with self._lock:
            while wanted:
                response = self._responses.get(wanted)
                if response is None or response.salt != salt:
                    problem = f"Previous response with id '{response_id}' not found."
                    raise RequestError(problem, "previous_response_id", "previous_response_not_found")
                newest_first += reversed(response.items)
                wanted = response.previous_id
        budget = JsonBudget("the stored conversation")
        for text in newest_first:
            budget.spend(text)
        return [item for text in reversed(newest_first) for item in json.loads(text)]

    def _named(self, salt: str, response_id: str) -> _Response:
        if response_id not in self._responses or self._responses[response_id].salt != salt:
            raise NotFoundError(f"Response with id '{response_id}' not found.")
        return self._responses[response_id]

    def _put(self, response_id: str, response: _Response) -> None:
        if response.size <= self._responses.maxsize:
            self._responses[response_id] = response

    def keep_item(self, salt: str, item: Json, text_length: int) -> None:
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
