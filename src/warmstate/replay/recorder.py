"""Writes a server's requests as a trace that holds no text."""

import hashlib
import json
import logging
import os
import secrets
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from warmstate.cache import PromptLayout
from warmstate.cache.tokens import Ids, as_ids
from warmstate.errors import WarmstateError

log = logging.getLogger("warmstate")

BLOCK_TOKENS = 16


class Recorder:
    def __init__(self, path: Path) -> None:
        self._secret = secrets.token_bytes(32)  # never stored, so nobody can test a guess against the hashes
        try:
            self._file: int | None = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        except OSError as error:
            raise WarmstateError(f"cannot record to {path}: {error.strerror}") from error

    def __call__(self, salt: str, prompt: Ids, layout: PromptLayout, reply: Sequence[int]) -> None:
        if self._file is None:
            return
        tokens = np.concatenate([prompt, as_ids(reply)])
        chained = hashlib.blake2b(hashlib.sha256(salt.encode()).digest(), key=self._secret, digest_size=8)
        hashes = []
        for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
            chained.update(tokens[end - BLOCK_TOKENS : end].data)
            hashes.append(chained.hexdigest())
        record = {"warmstate_trace": 1, "input_length": len(prompt), "output_length": len(reply)}
        positions = {name: getattr(layout, name) for name in ("message_starts", "system_end", "next_turn")}
        try:
            os.write(
                self._file,
                (
                    json.dumps({**record, **positions, "block_size": BLOCK_TOKENS, "hashes": hashes}) + "\n"
                ).encode(),
            )
        except OSError as error:
            log.warning("cannot record (%s); recording is off", error.strerror)
            self._file = None
