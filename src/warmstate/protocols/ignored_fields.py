"""Tells the client and the operator about the fields of a request that nothing here reads."""

import logging
import threading
from collections.abc import Sequence

from warmstate.frontend.messages import Json

log = logging.getLogger("warmstate")

MAX_LISTED = 256  # in one response
MAX_LOGGED = 1024
MAX_NAME_CHARS = 100


class IgnoredFields:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._lock = threading.Lock()

    def report(self, names: Sequence[str]) -> Json:
        """Logs the names that are new, and returns what the response's `warmstate` field gains."""
        listed = [name[:MAX_NAME_CHARS] for name in names[:MAX_LISTED]]
        with self._lock:
            new = [name for name in listed if name not in self._logged][: MAX_LOGGED - len(self._logged)]
            self._logged.update(new)
            last = "; no more will be logged" if len(self._logged) == MAX_LOGGED else ""
        if new:
            log.warning("unknown fields are ignored: %s%s", ", ".join(map(ascii, new)), last)
        return {"ignored_fields": listed} if listed else {}
