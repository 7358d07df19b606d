"""These functions work out which conversation a prompt continues, and tell the reuse model."""

import hashlib
from itertools import takewhile

from warmstate.cache.layout import Ending
from warmstate.cache.lease import Lease
from warmstate.cache.policy.placement import Kind
from warmstate.cache.policy.reuse import Origin, ReuseModel, ReuseRecord
from warmstate.cache.policy.turns import Turn
from warmstate.cache.tokens import PrefixHasher

OPENING_TOKENS = 16  # These identify a prompt that has neither a system message nor tools.


def origin_of(record: ReuseRecord | None, new_tokens: int, is_arrival: bool) -> Origin:
    """Returns the origin of a prompt, given the deepest record that it matches."""
    if record and not is_arrival:
        return record.origin._replace(turn=record.origin.turn and record.origin.turn.latest())
    # Only the first prompts to reuse a position continue its conversation. Later ones merely share it.
    if record and record.kind not in (Kind.SYSTEM, Kind.BRANCH) and record.reuses < 2:
        return Origin(record.origin.earlier_turns + 1, new_tokens)
    return Origin(0, new_tokens)


def record_arrival(reuse: ReuseModel, lease: Lease, record: ReuseRecord | None) -> None:
    reuse.tick()
    earlier = _turn_continued_at(record) if record and lease.layout.signs else None
    _begin_turn(reuse, lease, earlier)
    if record:
        reuse.count_reuse(record, is_follow_up=earlier is not None)
        if earlier and lease.origin.turn:
            reuse.follow_ups.record_follow_up(earlier, lease.origin.turn, record.kind, reuse.now)


def record_resumption(reuse: ReuseModel, lease: Lease) -> None:
    """A preempted request keeps its turn, unless its own records have been forgotten meanwhile."""
    turn = lease.origin.turn
    if not (turn and turn.last == lease.page_start(lease.prompt_length - 1) and turn.may_resume):
        _begin_turn(reuse, lease, None)


def record_release(reuse: ReuseModel, lease: Lease, finished: bool) -> None:
    """Assumes a finish type, for an engine that records none."""
    if lease.origin.turn and lease.origin.turn.may_resume:
        record_ending(reuse, lease, Ending.ANSWER if finished else Ending.ABORT)


def record_ending(reuse: ReuseModel, lease: Lease, ending: Ending) -> None:
    if turn := lease.origin.turn:
        reuse.follow_ups.end(turn, ending, reuse.now)
        # A conversation that is run again ends at the records of its first run, and takes them over.
        for node in takewhile(lambda node: node.end >= turn.fallback, lease.last_node.ancestry()):
            if node.record and not node.record.open_turn():
                node.record.origin = node.record.origin._replace(turn=turn)


def _turn_continued_at(record: ReuseRecord) -> Turn | None:
    if record.origin.turn is None or record.kind == Kind.SYSTEM:
        return None
    turn = record.open_turn() or record.origin.turn
    if record.kind == Kind.INTERRUPTION:  # The later calls of the tool loop may not have been prewarmed.
        turn = turn.latest()
    is_open = turn.ended_at is not None and turn.follow_up is None
    return turn if is_open and record.position >= turn.next_turn else None


def _begin_turn(reuse: ReuseModel, lease: Lease, earlier: Turn | None) -> None:
    turn = None
    layout, length = lease.layout, lease.prompt_length
    if features := layout.signs:
        opening_length = min(layout.system_end or OPENING_TOKENS, length)
        opening = PrefixHasher(lease.salt).key(lease.tokens.ids, opening_length).digest
        client = lease.salt, features.key, (features.system or features.tools) and opening
        turn = Turn(
            opening=opening,
            client=hashlib.sha256(ascii(client).encode()).digest(),
            is_side_request=features.quotes and earlier is None,
            began_at=reuse.now,
            conversation_began_at=earlier.conversation_began_at if earlier else reuse.now,
            next_turn=lease.page_start(layout.turn_position(length)),
            last=lease.page_start(length - 1),
            finish_type=Ending.CALL if features.tools else Ending.ANSWER,
        )
    lease.origin = lease.origin._replace(turn=turn)
