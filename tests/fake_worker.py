"""A worker whose KV and state are rolling hashes of the tokens, so any stale or shared memory shows."""

import random

from warmstate.plan import NO_SLOT, Sample, StepResult, TransferResult

MODULUS = 2**61 - 1
VOCABULARY = 6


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


class FakeWorker:
    def __init__(self, spec, seed=0, restore_failures=0.0, disk=None, disk_faults=0.0):
        self.spec, self.random = spec, random.Random(seed)
        self.restore_failures, self.disk_faults = restore_failures, disk_faults
        self.kv, self.states = {}, {}
        self.disk = {} if disk is None else disk
        self.transfers = []

    def index(self, pages, position):
        size = self.spec.page_size
        return int(pages[position // size]) * size + position % size

    def run(self, plan):
        for slot in plan.release_slots + plan.spare_slots:
            self.states.pop(slot, None)
        for extent in plan.release_extents:
            for offset in range(self.spec.extent_tokens):
                self.kv.pop(extent * self.spec.extent_tokens + offset, None)
        self.transfers += [(self.load, load) for load in plan.loads]
        self.transfers += [(self.store, store) for store in plan.stores]
        result = StepResult()
        order = list(enumerate(plan.chunks))
        self.random.shuffle(order)  # sequences of one step must not depend on each other
        for number, chunk in order:
            self.forward(number, chunk, result)
        # Transfers take effect some steps later, so memory that was not held for them is caught.
        for entry in [entry for entry in self.transfers if self.random.random() < 0.4]:
            self.transfers = [other for other in self.transfers if other is not entry]
            result.transfers.append(entry[0](entry[1]))
        return result

    def forward(self, number, chunk, result):
        first = chunk.spans[0].start
        prefix = 0
        for position in range(first):
            token, value = self.kv[self.index(chunk.pages, position)]
            prefix = roll(prefix, token)
            assert value == prefix, "the page table leads to another sequence's KV"
        for row, span in enumerate(chunk.spans):
            op, state = span.op, prefix
            if op.restore_prefix_hash:
                if op.restore_src_slot_id == NO_SLOT or self.random.random() < self.restore_failures:
                    self.states[op.linear_state_id] = "garbage"
                    result.failed[number] = row
                    return
                state = self.states.get(op.restore_src_slot_id)
                result.state_copies += 1
            elif self.spec.state_bytes:
                state = self.states.get(op.linear_state_id) if span.linear_state_initialized else 0
            assert state == prefix, "the row starts from the wrong state"
            for position in range(span.start, span.stop):
                token = chunk.tokens[position - first]
                prefix = roll(prefix, token)
                self.kv[self.index(chunk.pages, position)] = (token, prefix)
            self.states[op.linear_state_id] = prefix
        if chunk.draw:
            result.samples[number] = Sample(prefix % VOCABULARY)

    def store(self, transfer):
        for path in transfer.delete:
            self.disk.pop(path, None)
        for piece in transfer.pieces:
            if self.random.random() < self.disk_faults / 10:
                return TransferResult(transfer.id, error="no space left", path=piece.path)
            kv = [self.kv[self.index(transfer.pages, p)] for p in range(piece.start, piece.stop)]
            self.disk[piece.path] = (kv, self.states.get(transfer.slot) if piece.with_state else None)
        return TransferResult(transfer.id)

    def load(self, transfer):
        for piece in transfer.pieces:
            if self.random.random() < self.disk_faults:
                self.disk.pop(piece.path, None)
            if piece.path not in self.disk:
                self.states[transfer.slot] = "garbage"
                return TransferResult(transfer.id, error="damaged", path=piece.path)
            kv, state = self.disk[piece.path]
            for position in range(max(piece.start, transfer.skip), piece.stop):
                self.kv[self.index(transfer.pages, position)] = kv[position - piece.start]
            self.states[transfer.slot] = state
        return TransferResult(transfer.id)


def run_to_end(scheduler, worker, now=0.0):
    while scheduler.has_work:
        now += 1
        scheduler.commit(worker.run(scheduler.schedule(now)), now)
