"""The recorder writes requests to a trace for `warmstate replay`. The trace holds hashes and no text."""

import hashlib
import json
import logging
import os
import secrets
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from warmstate.cache import Ending, Signs
from warmstate.cache.tokens import as_ids
from warmstate.core.request import Request
from warmstate.errors import WarmstateError
from warmstate.system.files import open_binary

log = logging.getLogger("warmstate")

BLOCK_TOKENS = 16
POSITIONS = ("message_starts", "system_end", "next_turn", "paragraphs")


class Recorder:
    def __init__(self, path: Path) -> None:
        # This is never stored, so nobody can test a guess at the text.
        self._secret = secrets.token_bytes(32)
        try:
            self._file: int | None = open_binary(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        except OSError as error:
            raise WarmstateError(f"cannot record to {path}: {error.strerror}") from error

    def __call__(self, request: Request, reply: Sequence[int], ending: Ending) -> None:
        if self._file is None:
            return
        tokens = np.concatenate([request.prompt, as_ids(reply)])
        salt = hashlib.sha256(request.salt.encode()).digest()
        chained = hashlib.blake2b(salt, key=self._secret, digest_size=8)
        key = chained.copy()
        hashes = []
        for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
            chained.update(tokens[end - BLOCK_TOKENS : end].data)
            hashes.append(chained.hexdigest())
        features = request.layout.signs or Signs()
        key.update(ascii(features.key).encode())
        record = {
            "warmstate_trace": 1,
            "timestamp": round(1000 * time.time()),
            "input_length": len(request.prompt),
            "output_length": len(reply),
            **{name: getattr(request.layout, name) for name in POSITIONS},
            "ending": ending.name.lower(),
            "tools": features.tools,
            "system": features.system,
            "quotes": features.quotes,
            "key": features.key and key.hexdigest(),
            "block_size": BLOCK_TOKENS,
            "hashes": hashes,
        }
        try:
            os.write(self._file, (json.dumps(record) + "\n").encode())
        except OSError as error:
            log.warning("cannot write to the --record file (%s), so recording has stopped", error.strerror)
            self._file = None
