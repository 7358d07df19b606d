"""Works out which conversation a prompt goes on with, and tells the reuse model."""

import hashlib

from warmstate.cache.lease import Lease
from warmstate.cache.matching import MatchResult
from warmstate.cache.policy.follow_ups import Visit
from warmstate.cache.policy.placement import Kind
from warmstate.cache.policy.reuse import Lineage, ReuseModel, awaiting
from warmstate.cache.policy.signs import Ending
from warmstate.cache.tokens import PrefixHasher

OPENING_TOKENS = 16  # of a prompt with neither system message nor tools


def lineage_of(found: MatchResult, length: int, is_arrival: bool) -> Lineage:
    """A prompt that is the first to reuse a mark continues that conversation. Later ones only share it."""
    mark = found.deepest_mark
    if mark and not is_arrival:
        return mark.lineage._replace(visit=mark.lineage.visit and mark.lineage.visit.latest())
    continues = mark is not None and mark.kind not in (Kind.SYSTEM, Kind.BRANCH) and mark.reuses < 2
    return Lineage(mark.lineage.turn + 1 if mark and continues else 0, length - found.match.seen)


def record_arrival(reuse: ReuseModel, lease: Lease, found: MatchResult) -> None:
    reuse.tick()
    earlier = _visit_returned_to(found) if lease.layout.signs else None
    _begin_visit(reuse, lease, earlier)
    if mark := found.deepest_mark:
        reuse.record_reuse(mark, is_return=earlier is not None)
        if earlier and lease.lineage.visit:
            reuse.returns.record_return(earlier, lease.lineage.visit, mark.kind, reuse.now)


def record_resumption(reuse: ReuseModel, lease: Lease) -> None:
    """After a preemption. The deepest mark is the request's own, unless that has been forgotten."""
    visit = lease.lineage.visit
    last = _on_page(lease, lease.prompt_length - 1)
    if not (visit and visit.last == last and (visit.ended_at is None or visit.ending == Ending.ABORT)):
        _begin_visit(reuse, lease, None)


def _visit_returned_to(found: MatchResult) -> Visit | None:
    mark = found.deepest_mark
    if mark is None or mark.lineage.visit is None or mark.kind == Kind.SYSTEM:
        return None
    visit = awaiting(mark.kind, mark.lineage, found.mark_position) or mark.lineage.visit
    if mark.kind == Kind.INTERRUPTION:  # the later calls of the loop may not have been prewarmed
        visit = visit.latest()
    is_open = visit.ended_at is not None and visit.successor is None
    return visit if is_open and found.mark_position >= visit.next_turn else None


def _begin_visit(reuse: ReuseModel, lease: Lease, earlier: Visit | None) -> None:
    visit = None
    layout, length = lease.layout, lease.prompt_length
    if signs := layout.signs:
        opening = PrefixHasher(lease.salt).key(
            lease.tokens.ids, min(layout.system_end or OPENING_TOKENS, length)
        )
        key = hashlib.sha256(ascii((lease.salt, signs.key)).encode()).digest()
        values = reuse.returns.values_of(signs, opening.digest, key, lease.lineage.size, earlier)
        ends = (_on_page(lease, position) for position in (layout.turn_position(length), length - 1))
        visit = reuse.returns.begin(values, *ends)
    lease.lineage = lease.lineage._replace(visit=visit)


def _on_page(lease: Lease, position: int) -> int:
    return position - position % lease.page_size
