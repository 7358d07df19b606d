"""Makes chunks that tell the worker only what it does not know yet."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

import numpy as np

from warmstate.cache.tokens import Ids, common_length
from warmstate.core.images import Image
from warmstate.core.plan import Check, Chunk, NewSequence, PageChange, Span
from warmstate.core.scheduler.request import Request


@dataclass(slots=True)
class _Known:
    """What the worker knows of a request."""

    sequence: int
    pages: Ids


class ChunkMaker:
    def __init__(self) -> None:
        self._known: dict[Request, _Known] = {}
        self._numbers = count()
        self._ended: list[int] = []
        self.ready_images: frozenset[bytes] = frozenset()

    def make(self, request: Request, spans: list[Span]) -> Chunk:
        assert request.lease is not None
        start = spans[0].start
        stop = spans[-1].stop
        tokens = request.tokens.ids
        images = request.images
        new_sequence = None
        if request not in self._known:
            self._known[request] = _Known(next(self._numbers), np.empty(0, np.int32))
            earlier_tokens = images.model_tokens(tokens, 0, start) if request.sampling.has_penalties else None
            new_sequence = NewSequence(request.sampling, request.prompt_length, earlier_tokens)
        known = self._known[request]
        chunk = Chunk(
            known.sequence,
            images.model_tokens(tokens, start, stop),
            images.positions(start, stop),
            spans,
            new_sequence=new_sequence,
            images=images.rows(start, stop),
        )
        if stop == len(tokens) and request.max_tokens:
            chunk.output_rows = (stop - start - 1,)
            chunk.mask = request.allowed
        if request.needs_scores:
            rows = range(request.scored - 1 - start, min(stop, request.prompt_length - 1) - start)
            if rows:
                chunk.scored_rows = rows
                chunk.scored_tokens = images.model_tokens(tokens, request.scored, request.scored + len(rows))
        pages = request.lease.pages
        if pages is not known.pages:  # a lease's page table is replaced, never changed in place
            kept = common_length(known.pages, pages)
            chunk.page_change = PageChange(kept, pages[kept:])
            known.pages = pages
        return chunk

    def check(self, request: Request) -> Check:
        return Check(self._known[request].sequence, request.allowed)

    def end(self, request: Request) -> None:
        """It has lost its lease. If it runs again, it is a new sequence."""
        if known := self._known.pop(request, None):
            self._ended.append(known.sequence)

    def take_ended(self) -> list[int]:
        ended = self._ended
        self._ended = []
        return ended


def next_images(requests: Iterable[Request]) -> list[Image]:
    """For each request, the first that the cache has not spared it."""
    found = (each.images.next_from(each.lease.computed) for each in requests if each.lease)
    return list(filter(None, found))
