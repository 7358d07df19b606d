from typing import get_args

import pytest

from tests.support.scheduling.fake_executor import FakeExecutor
from tests.support.scheduling.simulation import simulate
from warmstate.api.results import Reason
from warmstate.backends import batch
from warmstate.cache.checkpoints import CheckpointTable
from warmstate.cache.forgotten import ForgottenPrefixes
from warmstate.cache.prefix_cache import PrefixCache
from warmstate.cache.promotion import Promoter
from warmstate.cache.spans import NO_SLOT
from warmstate.core.scheduler.scheduler import Scheduler
from warmstate.executor import runner


@pytest.mark.parametrize(("seed", "steps"), [(0, 6_000), pytest.param(15, 14_000, marks=pytest.mark.slow)])
def test_seeded_simulation_passes_and_reaches_every_fault(seed, steps):
    counts = simulate(seed, steps)
    for event in (
        *("hits", "abort", "preemptions", "failed_restores", "evicted_checkpoints", "skipped_saves_no_slot"),
        *("disk_hits", "disk_errors", "prewarm_used_tokens", "prewarm_wasted_tokens", "pauses", "error"),
        *("accepted_drafts", "rejected_drafts", "scored_hits"),
        *(f"reason_{reason}" for reason in (None, *get_args(Reason)) if reason != "history_rerendered"),
    ):
        assert counts[event] > 0, event


def drop_restore(monkeypatch):
    """This breaks the code that the real backends also go by."""
    monkeypatch.setattr(
        batch, "initial_state", lambda span: span.op.linear_state_id if span.start else NO_SLOT
    )


def drop_restore_check(monkeypatch):
    monkeypatch.setattr(runner, "unrestorable_span", lambda chunk: None)


def drop_pin(monkeypatch):
    monkeypatch.setattr(CheckpointTable, "pin", lambda self, checkpoint: None)
    monkeypatch.setattr(CheckpointTable, "unpin", lambda self, checkpoint: None)


def drop_cold_bit(monkeypatch):
    commit = Promoter.commit

    def staying_warm(self, lease, saves, spans):
        commit(self, lease, saves, spans)
        lease.linear_state_initialized = lease.slot >= 0

    monkeypatch.setattr(Promoter, "commit", staying_warm)


def drop_hold_for_disk(monkeypatch):
    monkeypatch.setattr(PrefixCache, "hold", lambda self, checkpoint: None)
    monkeypatch.setattr(PrefixCache, "unhold", lambda self, checkpoint: None)


def drop_replay(monkeypatch):
    monkeypatch.setattr(FakeExecutor, "replay", lambda self, batch, journal_rows: None)


def drop_scratch_state(monkeypatch):
    """Drafts run in the live slot."""
    span = batch.BatchSpan
    monkeypatch.setattr(
        batch,
        "BatchSpan",
        lambda first, end, slot, source: span(first, end, source if slot < 0 else slot, source),
    )


def drop_block_copy(monkeypatch):
    monkeypatch.setattr(FakeExecutor, "copy_block", lambda self, source, target: None)


def drop_forgotten_prefixes(monkeypatch):
    monkeypatch.setattr(ForgottenPrefixes, "search", lambda self, salt, tokens, known: (0, False))


@pytest.mark.parametrize(
    "sabotage",
    [
        *(drop_restore, drop_restore_check, drop_pin, drop_cold_bit, drop_hold_for_disk),
        *(drop_replay, drop_scratch_state, drop_block_copy, drop_forgotten_prefixes),
    ],
)
def test_simulation_notices_a_missing_safeguard(sabotage, monkeypatch):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError):
        simulate(0, 8_000)


def test_simulation_notices_a_request_that_fits_and_is_not_admitted(monkeypatch):
    """After a refusal, the scheduler tries again only once the running requests have changed."""
    monkeypatch.setattr("warmstate.core.scheduler.scheduler.RETRY_STEPS", 10**9)
    monkeypatch.setattr(Scheduler, "_contenders", lambda self: list(self.running))
    with pytest.raises(AssertionError, match="fits, and is not admitted"):
        simulate(0, 8_000)
