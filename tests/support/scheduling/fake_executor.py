"""The real runner on a backend whose KV and state are rolling hashes, so any stale or shared memory shows."""

import random
from itertools import accumulate

import numpy as np

from warmstate.backends.batch import token_indices
from warmstate.cache.spans import NO_SLOT
from warmstate.cache.windows import BLOCK_TOKENS
from warmstate.core.plan import TransferResult
from warmstate.executor.runner import Runner

MODULUS = 2**61 - 1
VOCABULARY = 6
CERTAIN_LOGITS = np.where(np.eye(VOCABULARY), 0, -np.inf).astype(np.float32)  # row n allows only token n
INJECTED_FAULT = "an injected fault"


def roll(value, token):
    return (value * 1_000_003 + int(token) + 1) % MODULUS


def true_continuation(prompt, count):
    value, reply = 0, []
    for token in prompt:
        value = roll(value, token)
    for _ in range(count):
        reply.append(value % VOCABULARY)
        value = roll(value, reply[-1])
    return reply


def true_predictions(prompt):
    """After each token but the last."""
    return [value % VOCABULARY for value in accumulate(prompt[:-1], roll, initial=0)][1:]


class FakeExecutor:
    def __init__(self, spec, seed=0, restore_failures=0.0, disk=None, disk_faults=0.0, step_faults=0.0):
        self.spec, self.random = spec, random.Random(seed)
        self.restore_failures, self.disk_faults = restore_failures, disk_faults
        self.kv, self.states, self.window_rows = {}, {}, {}
        self.disk = {} if disk is None else disk
        self.transfers = []
        self.journal, self.values = [], {}
        self.step_faults = step_faults
        self.runner = Runner(self, spec.page_size, VOCABULARY)

    def index(self, pages, position):
        size = self.spec.page_size
        return int(pages[position // size]) * size + position % size

    def run(self, plan):
        for slot in [*plan.release.slots, *plan.spare_slots]:
            self.states.pop(slot, None)
        for extent in plan.release.extents:
            for offset in range(self.spec.extent_tokens):
                self.kv.pop(extent * self.spec.extent_tokens + offset, None)
        for block in plan.release.blocks:
            self.copy_block(None, block)
        self.transfers += [(self.load, load) for load in plan.loads]
        self.transfers += [(self.store, store) for store in plan.stores]
        for span in (span for chunk in plan.chunks + plan.replays for span in chunk.spans):
            if self.random.random() < self.restore_failures:
                span.op.restore_src_slot_id = NO_SLOT
        result = self.runner.run(plan)
        result.forward_seconds = self.random.uniform(1, 1.2)  # so that a seed decides what is drafted
        # The runner would fail the request and go on, but a broken rule must end the run.
        assert result.fault in (None, INJECTED_FAULT), result.fault
        # Transfers take effect some steps later, so memory that was not held for them is caught.
        for entry in [entry for entry in self.transfers if self.random.random() < 0.4]:
            self.transfers = [other for other in self.transfers if other is not entry]
            result.transfers.append(entry[0](entry[1]))
        return result

    def forward(self, batch):
        values = {}
        for source, target in batch.block_copies:
            self.copy_block(source, target)
        self.journal = [int(batch.tokens[row]) for row in batch.draft_rows]
        # Sequences of one step must not depend on each other.
        for sequence in self.random.sample(batch.sequences, len(batch.sequences)):
            values |= self.run_sequence(batch, sequence)
            if self.random.random() < self.step_faults:
                raise RuntimeError(INJECTED_FAULT)
        self.values = values
        return self.logits_of(batch.output_rows)

    def copy_block(self, source, target):
        for place in range(BLOCK_TOKENS):
            row = None if source is None else self.window_rows.get(source * BLOCK_TOKENS + place)
            self.window_rows[target * BLOCK_TOKENS + place] = row

    def window_indices(self, window, start, stop):
        """Maps the positions in the window that ends at `stop`, from `start` on, to their rows."""
        start = max(start, stop - self.spec.window_tokens)
        assert start == stop or start >= window.first * BLOCK_TOKENS, "the window has lost a block"
        return dict(zip(range(start, stop), window.indices(start, stop).tolist(), strict=True))

    def logits_of(self, rows):
        return CERTAIN_LOGITS[[self.values[row] % VOCABULARY for row in rows]]

    def run_sequence(self, batch, sequence):
        """Returns the hash after each row."""
        prefix, values = 0, {}
        in_window = self.window_indices(sequence.window, 0, sequence.start)
        for position, index in enumerate(
            token_indices(sequence.pages, self.spec.page_size, 0, sequence.start).tolist()
        ):
            token, value = self.kv[index]
            prefix = roll(prefix, token)
            assert value == prefix, "the page table leads to another sequence's KV"
            assert position not in in_window or self.window_rows.get(in_window[position]) == prefix, (
                "wrong window"
            )
        for span in sequence.spans:
            if self.spec.state_bytes:
                state = 0 if span.source == NO_SLOT else self.states.get(span.source)
                assert state == prefix, "a span starts from the wrong state"
            for row in range(span.first_row, span.end_row):
                token = int(batch.tokens[row])
                prefix = values[row] = roll(prefix, token)
                self.kv[int(batch.kv_indices[row])] = (token, prefix)
            if span.slot != NO_SLOT:
                self.states[span.slot] = prefix
        if self.spec.window_tokens:
            indices = sequence.window.indices(sequence.start, sequence.stop).tolist()
            self.window_rows |= zip(indices, values.values(), strict=True)
        return values

    def replay(self, batch, journal_rows):
        """From the journal alone, as the backends do."""
        for sequence, first in zip(batch.sequences, journal_rows, strict=True):
            for span in sequence.spans if self.spec.state_bytes else ():
                state = self.states[span.source]
                for row in range(span.first_row, span.end_row):
                    state = roll(state, self.journal[first + row - sequence.first_row])
                self.states[span.slot] = state
            if self.random.random() < self.step_faults:
                raise RuntimeError(INJECTED_FAULT)

    def store(self, transfer):
        for path in transfer.upkeep.delete:
            self.disk.pop(path, None)
        self.disk |= dict.fromkeys(transfer.upkeep.labels)
        for piece in transfer.pieces:
            if self.random.random() < self.disk_faults / 10:
                is_full = self.random.random() < 0.7
                return TransferResult(transfer.id, error="failed", path=piece.path, is_drive_full=is_full)
            kv = [self.kv[self.index(transfer.pages, p)] for p in range(piece.start, piece.stop)]
            indices = self.window_indices(transfer.window, 0, piece.stop) if piece.with_state else {}
            ring = {position: self.window_rows[index] for position, index in indices.items()}
            self.disk[piece.path] = (kv, self.states.get(transfer.slot) if piece.with_state else None, ring)
        return TransferResult(transfer.id)

    def load(self, transfer):
        for piece in transfer.pieces:
            if self.random.random() < self.disk_faults:
                self.disk.pop(piece.path, None)
            if piece.path not in self.disk:
                self.states[transfer.slot] = "garbage"
                return TransferResult(transfer.id, error="damaged", path=piece.path)
            kv, state, ring = self.disk[piece.path]
            if ring:
                window = transfer.window.cut(transfer.skip, piece.stop)
                for position, index in self.window_indices(
                    window, window.first * BLOCK_TOKENS, piece.stop
                ).items():
                    self.window_rows[index] = ring[position]
            for position in range(max(piece.start, transfer.skip), piece.stop):
                self.kv[self.index(transfer.pages, position)] = kv[position - piece.start]
            self.states[transfer.slot] = state
        return TransferResult(transfer.id)


def run_to_end(scheduler, executor, now=0.0):
    while scheduler.has_work:
        now += 1
        scheduler.commit(executor.run(scheduler.schedule(now)), now)
