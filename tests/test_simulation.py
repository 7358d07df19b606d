import pytest

from tests.simulation import simulate
from warmstate.cache.checkpoints import CheckpointTable
from warmstate.cache.prefix_cache import PrefixCache
from warmstate.cache.promotion import Promoter


def test_seeded_simulation_passes_and_reaches_every_fault():
    counts = simulate(0, 20_000)
    for event in (
        *("hits", "abort", "preemptions", "failed_restores", "evicted_checkpoints", "skipped_saves_no_slot"),
        *("disk_hits", "disk_errors", "prewarm_used_tokens", "prewarm_wasted_tokens"),
    ):
        assert counts[event] > 0, event


def drop_restore(monkeypatch):
    resolve = Promoter.resolve

    def without_restore(self, *arguments):
        spans = resolve(self, *arguments)
        spans[0].op.restore_prefix_hash = b""
        return spans

    monkeypatch.setattr(Promoter, "resolve", without_restore)


def drop_pin(monkeypatch):
    monkeypatch.setattr(CheckpointTable, "pin", lambda self, checkpoint: None)
    monkeypatch.setattr(CheckpointTable, "unpin", lambda self, checkpoint: None)


def drop_cold_bit(monkeypatch):
    commit = Promoter.commit

    def staying_warm(self, lease, saves):
        commit(self, lease, saves)
        self.unpin(lease)
        lease.linear_state_initialized = lease.slot >= 0

    monkeypatch.setattr(Promoter, "commit", staying_warm)


def drop_hold_for_disk(monkeypatch):
    monkeypatch.setattr(PrefixCache, "hold", lambda self, checkpoint: None)
    monkeypatch.setattr(PrefixCache, "unhold", lambda self, checkpoint: None)


@pytest.mark.parametrize("sabotage", [drop_restore, drop_pin, drop_cold_bit, drop_hold_for_disk])
def test_simulation_notices_a_missing_safeguard(sabotage, monkeypatch):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError):
        simulate(0, 8_000)
