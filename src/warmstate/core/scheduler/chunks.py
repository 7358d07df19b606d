"""Describes a request's share of a step to the executor."""

from collections.abc import Iterable

from warmstate.cache.spans import Span
from warmstate.core.images import Image
from warmstate.core.penalties import History
from warmstate.core.plan import Chunk, SamplingRules, SequenceInfo, Verification
from warmstate.core.request import Request


def make_chunk(request: Request, spans: list[Span]) -> Chunk:
    lease = request.lease
    assert lease is not None
    salt = lease.salt if lease.uses_cache else None
    start = spans[0].start
    stop = spans[-1].stop
    tokens = request.tokens.ids
    images = request.images
    chunk = Chunk(
        images.model_tokens(tokens, start, stop),
        images.positions(start, stop),
        spans,
        lease.pages,
        images=images.rows(start, stop),
        first_draft_row=request.first_draft_row,
        window=lease.window,
        block_copy=lease.block_copy,
        sequence=SequenceInfo(lease.number, salt, tokens, lease.inserts_at_commit),
    )
    if stop == len(tokens) and request.max_tokens:
        chunk.output_rows = (stop - start - 1,)
        chunk.rules = _next_token_rules(request)
    if stop == len(tokens):
        chunk.pooling, chunk.pair_start = request.pooling, request.pair_start
    if request.needs_scores:
        rows = range(request.scored - 1 - start, min(stop, request.prompt_length - 1) - start)
        if rows:
            chunk.scored_rows = rows
            chunk.scored_tokens = images.model_tokens(tokens, request.scored, request.scored + len(rows))
    return chunk


def make_verification(request: Request) -> Verification:
    """Asks for the token after the request's last one, which is a draft that has just been accepted."""
    row = request.first_draft_row + request.remaining - 1
    return Verification(row, _next_token_rules(request), len(request.tokens))


def next_images(requests: Iterable[Request]) -> list[Image]:
    """Returns each request's first image that the cache has not spared it."""
    found = (each.images.next_from(each.lease.computed) for each in requests if each.lease)
    return list(filter(None, found))


def _next_token_rules(request: Request) -> SamplingRules:
    if request.sampling.has_penalties:
        history = request.history = request.history or History(request.prompt_length)
        history.extend(request.images.model_tokens(request.tokens.ids, history.length, len(request.tokens)))
    return SamplingRules(request.sampling, request.history, request.allowed)
