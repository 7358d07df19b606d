"""Every trace format is read into one form: runs of placeholder tokens that match where the real ones did."""

import contextlib
import json
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from warmstate.cache import Ending, PromptLayout, Signs
from warmstate.cache.tokens import Ids, as_ids
from warmstate.errors import RequestError, WarmstateError
from warmstate.frontend.messages import Conversation, Json
from warmstate.frontend.prompt import paragraphs
from warmstate.frontend.prompt.features import FeatureReader, read_cache_key
from warmstate.frontend.prompt.kept_tools import KeptTools
from warmstate.frontend.tokenizer import Tokenizer
from warmstate.protocols.saved_requests import SavedRequest, read_request, read_saved

MOONCAKE_BLOCK_TOKENS = 512
DEFAULT_REPLY_TOKENS = 256
MAX_TOKENS = 1 << 26
FINISH_TYPES = {each.name.lower(): each for each in Ending}

Render = Callable[[Conversation | str], tuple[Ids, PromptLayout]]


@dataclass(frozen=True)
class TraceRequest:
    ids: Ids  # Each run of equal tokens in the prompt and the reply has one id, and one length.
    lengths: Ids
    input_length: int
    layout: PromptLayout
    salt: str = ""
    finish_type: Ending = Ending.ANSWER
    seconds: float | None = None  # The request arrived at this time on the trace's own clock.

    def tokens(self) -> Ids:
        return np.repeat(self.ids, self.lengths)


class TraceReader:
    def __init__(
        self,
        render: Render | None = None,
        cut_partial_block: bool = False,
        sort_tools: bool = False,
        keep_tools: bool = False,
        load_tokenizer: Callable[[], Tokenizer] | None = None,
    ) -> None:
        """If `render` is None, chat requests are split into words, which only approximates a tokenizer.

        The tokenizer finds the paragraphs of raw prompts.
        """
        self.approximated = False
        self._render, self._cut = render or self._words, cut_partial_block
        self._sorts_tools = sort_tools
        self._kept_tools = KeptTools() if keep_tools else None
        self._load_tokenizer = load_tokenizer
        self._features = FeatureReader()
        self._numbers: dict[Hashable, int] = {}
        self._unique = count(-1, -1)

    def read(self, path: Path, limit: int | None = None) -> list[TraceRequest]:
        requests = []
        for where, record in islice(read_saved(path), limit):
            try:
                requests.append(replace(self._request(record), seconds=_seconds(record)))
            except RequestError as error:
                raise WarmstateError(f"{where}: {error}") from error
        if not requests:
            raise WarmstateError(f"{path} holds no requests")
        return requests

    def _request(self, record: Any) -> TraceRequest:
        readers = {"hash_ids": self._mooncake, "hash_runs": self._agent, "warmstate_trace": self._recorded}
        for field, reader in readers.items():
            if isinstance(record, dict) and field in record:
                return reader(record)
        return self._saved(read_request(record, placeholders=True))

    def _mooncake(self, record: Json) -> TraceRequest:
        length = _whole(record, "input_length", 1)
        size = _whole(record, "block_size", 1, MOONCAKE_BLOCK_TOKENS)
        ids = self._number(_listed(record, "hash_ids", int | str))
        if not length // size <= len(ids) <= -(-length // size):
            raise RequestError(
                f"{len(ids)} hash_ids do not fit an input_length of {length} in blocks of {size}"
            )
        return self._from_blocks(ids, size, length, _whole(record, "output_length", 0))

    def _agent(self, record: Json) -> TraceRequest:
        length, size = _whole(record, "input_length", 1), _whole(record, "block_size", 1)
        runs = _listed(record, "hash_runs", list)
        if not all(len(run) == 2 and all(type(part) is int and part >= 0 for part in run) for run in runs):
            raise RequestError("hash_runs must be a list of [first id, count]")
        if (blocks := sum(run[1] for run in runs)) > -(-length // size):
            raise RequestError(f"{blocks} blocks of {size} do not fit an input_length of {length}")
        ids = self._number(block for first, blocks in runs for block in range(first, first + blocks))
        return self._from_blocks(ids, size, length, _whole(record, "output_length", 0))

    def _from_blocks(self, ids: list[int], size: int, length: int, reply: int) -> TraceRequest:
        whole = min(len(ids), length // size)
        tail = min(length - whole * size, 1) if self._cut else length - whole * size
        # Nothing finer is known, so the last two block ends are taken for message boundaries.
        end = whole * size
        starts = tuple(start for start in (end - size, end) if start > 0)
        # A prompt's last token is always computed, even if it ends a block that the next turn shares.
        layout = PromptLayout(starts, next_turn=end if tail else None)
        ids = [*ids[:whole], ids[whole] if len(ids) > whole else next(self._unique), next(self._unique)]
        return _from_runs(ids, [*[size] * whole, tail, max(1, reply)], end + tail, layout)

    def _recorded(self, record: Json) -> TraceRequest:
        if record["warmstate_trace"] != 1:
            raise RequestError(f"trace format {record['warmstate_trace']!r} is newer than this warmstate")
        length, size = _whole(record, "input_length", 1), _whole(record, "block_size", 1)
        ids = self._number(_listed(record, "hashes", str))
        rest = length + max(1, _whole(record, "output_length", 0)) - size * len(ids)
        if rest < 0:
            raise RequestError("there are more hashes than blocks")
        starts = tuple(start // size * size for start in _listed(record, "message_starts", int))
        system_end = _whole(record, "system_end", 0, 0) // size * size
        next_turn = min(_whole(record, "next_turn", 0, length), length - 1) // size * size
        breaks = _listed(record, "paragraphs", int) if "paragraphs" in record else []
        layout = PromptLayout(
            starts, system_end, next_turn, paragraphs=tuple(at // size * size for at in breaks)
        )
        request = _from_runs([*ids, next(self._unique)], [*[size] * len(ids), rest], length, layout)
        if "ending" not in record:  # Earlier releases recorded no request features.
            return request
        if record["ending"] not in list(FINISH_TYPES):
            raise RequestError(f"ending must be one of {', '.join(FINISH_TYPES)}, not {record['ending']!r}")
        tools, system, quotes = (bool(record.get(name)) for name in ("tools", "system", "quotes"))
        layout = replace(layout, signs=Signs(tools, system, str(record.get("key") or ""), quotes))
        return replace(request, layout=layout, finish_type=FINISH_TYPES[record["ending"]])

    def _saved(self, request: SavedRequest) -> TraceRequest:
        record, given = request.body, request.input
        if isinstance(given, Conversation) and not given.messages:
            raise RequestError("messages must not be empty")
        salt = str(record.get("cache_salt") or "")
        if self._kept_tools and isinstance(given, Conversation):
            given = self._kept_tools.restore(given, salt)
            self._kept_tools.observe(given, salt)
        if isinstance(given, list):
            if not all(type(token) is int and 0 <= token < 1 << 31 for token in given):
                raise RequestError("prompt must be a string, or a list of token ids")
            tokens, layout = as_ids(given), PromptLayout()
        else:
            if self._sorts_tools and isinstance(given, Conversation):
                given = given.with_sorted_tools()
            tokens, layout = self._render(given)
        if not len(tokens):
            raise RequestError("the prompt is empty")
        if self._load_tokenizer and not isinstance(given, Conversation):
            layout = PromptLayout(paragraphs=paragraphs.in_raw_prompt(self._load_tokenizer(), tokens))
        limit = DEFAULT_REPLY_TOKENS
        for name in ("max_tokens", "max_completion_tokens", "max_output_tokens"):
            limit = _whole(record, name, 0, limit)
        reply = max(1, _whole(record, "output_length", 0, min(limit, DEFAULT_REPLY_TOKENS)))
        ids = as_ids(np.append(tokens, next(self._unique)))
        lengths = as_ids(np.append(np.ones(len(tokens)), reply))
        features = self._features.read(given, tokens, layout, salt, read_cache_key(record))
        return TraceRequest(ids, lengths, len(tokens), replace(layout, signs=features), salt)

    def _words(self, conversation: Conversation | str) -> tuple[Ids, PromptLayout]:
        self.approximated = True
        if isinstance(conversation, str):
            pieces = _split(conversation)
            return as_ids(self._number(pieces)), PromptLayout(paragraphs=paragraphs.in_spelled_prompt(pieces))
        pieces, starts = _split(json.dumps(conversation.tools) if conversation.tools else ""), []
        for message in conversation.messages:
            starts.append(len(pieces))
            calls = "".join(json.dumps([call.name, call.arguments]) for call in message.calls)
            pieces += [f"<{message.role}>", *_split(message.content + calls), "<end>"]
        starts.append(len(pieces))
        system_end = starts[conversation.messages[0].role == "system"]
        roles = [message.role for message in conversation.messages]
        breaks = paragraphs.in_chat("".join(pieces), paragraphs.ends_of(pieces), roles, starts)
        layout = PromptLayout(tuple(starts), system_end, paragraphs=breaks)
        return as_ids(self._number([*pieces, "<assistant>"])), layout

    def _number(self, keys: Iterable[Hashable]) -> list[int]:
        return [self._numbers.setdefault(key, len(self._numbers)) for key in keys]


def _seconds(record: Any) -> float | None:
    given = record.get("timestamp") if isinstance(record, dict) else None
    if given is None:
        return None
    with contextlib.suppress(ValueError):
        if 0 <= (milliseconds := float(str(given))) < 2**63:
            return milliseconds / 1000
    try:
        moment = datetime.fromisoformat(str(given).strip())
    except ValueError:
        raise RequestError(
            f"timestamp must be milliseconds from 0, or a time like 2026-01-31T09:30:00Z, not {given!r}"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _split(text: str) -> list[str]:
    return re.findall(r" ?[A-Za-z]{1,8}|\s+|.", text)


def _from_runs(ids: list[int], lengths: list[int], input_length: int, layout: PromptLayout) -> TraceRequest:
    present = as_ids(lengths) > 0
    return TraceRequest(as_ids(ids)[present], as_ids(lengths)[present], input_length, layout)


def _whole(record: Json, name: str, least: int, default: int | None = None) -> int:
    value = default if record.get(name) is None else record[name]
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    if type(value) is not int or not least <= value <= MAX_TOKENS:
        raise RequestError(f"{name} must be a whole number from {least} to {MAX_TOKENS}, not {value!r}")
    return value


def _listed(record: Json, name: str, kind: Any) -> list[Any]:
    items = record.get(name)
    if not isinstance(items, list) or not all(isinstance(item, kind) for item in items):
        raise RequestError(f"{name} must be a list of {getattr(kind, '__name__', kind)}")
    return items
