"""A prewarm does not redo what was evicted unused, and all its work is counted as used or wasted."""

import pytest

from tests.support.scheduling.fake_executor import run_to_end
from tests.support.scheduling.rig import KV, Rig
from warmstate.cache import Kind
from warmstate.cache.tokens import as_ids
from warmstate.core.request import Request


def prewarm(rig, tokens, kind):
    rig.scheduler.prewarms.add(Request(as_ids(tokens), prewarm=True, prewarm_kind=kind), len(tokens))
    run_to_end(rig.scheduler, rig.executor, rig.now)


@pytest.mark.parametrize("ghost_bytes", [0, 1 << 20])
def test_a_tool_loop_in_a_tight_budget_prewarms_its_second_copy_once(ghost_bytes):
    """The second copy is the loop as the template renders it once a user's message follows."""
    rig = Rig(budget=2 * 4000 * KV, state=1500)
    rig.cache.tree._max_ghost_bytes = ghost_bytes
    loop = rig.text(100)
    rendered_again = list(loop)
    for _ in range(40):
        loop = rig.ask(loop + rig.text(90), reply=8, next_turn=100).tokens.ids.tolist()
        rendered_again += rig.text(90)
        prewarm(rig, rendered_again, Kind.INTERRUPTION)
    counts = rig.cache.counts
    assert 0 < counts["prewarm_wasted_tokens"] <= counts["prewarm_computed_tokens"] <= len(rendered_again)

    prewarm(rig, rendered_again, Kind.PREWARM)  # The loop has ended, so that copy is now the likeliest turn.
    rig.scheduler.clear()
    assert (
        counts["prewarm_computed_tokens"] == counts["prewarm_used_tokens"] + counts["prewarm_wasted_tokens"]
    )


def test_what_was_evicted_unused_is_redone_only_for_a_likelier_turn():
    rig = Rig()
    tokens, computed = rig.text(200), []
    for kind in (Kind.INTERRUPTION, Kind.INTERRUPTION, Kind.PREWARM, Kind.PREWARM):
        prewarm(rig, tokens, kind)
        computed.append(rig.cache.counts["prewarm_computed_tokens"])
        for checkpoint in list(rig.cache.table.by_digest.values()):
            rig.cache.evictor.evict(checkpoint.node)
    assert computed == [200, 200, 400, 400] and rig.cache.counts["prewarm_wasted_tokens"] == 400
