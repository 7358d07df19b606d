"""Drives the real scheduler and cache with the fake worker, faults and tiny budgets, auditing every step.

python -m tests.support.scheduling.simulation --steps 1000000 [--seed N]
"""

import argparse
import logging
import math
import random
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np

from tests.support.scheduling.audit import audit
from tests.support.scheduling.fake_executor import (
    INJECTED_FAULT,
    VOCABULARY,
    FakeExecutor,
    true_continuation,
    true_predictions,
)
from tests.support.scheduling.oracle import ReasonOracle
from warmstate.cache import CacheSpec, Ending, Keep, Kind, PrefixCache, PromptLayout, Signs, accounts
from warmstate.cache.disk.budget import WriteBudget
from warmstate.cache.disk.index import DiskIndex
from warmstate.cache.disk.names import HEADER_BYTES, charged_bytes, parse_name
from warmstate.cache.disk.tier import DiskTier
from warmstate.cache.layout import Storage
from warmstate.cache.tokens import as_ids
from warmstate.cache.windows import blocks_in
from warmstate.core.request import Request
from warmstate.core.scheduler.scheduler import HEADROOM_TOKENS, Scheduler
from warmstate.core.scheduler.waiting import WINDOW, _leader_is_working, urgency
from warmstate.core.speculative.drafter import Drafter
from warmstate.core.speculative.oracle import Oracle
from warmstate.system.progress import ProgressBar

STEPS_PER_SEED = 400
ADMISSION_STEPS = 6  # within which the next waiting request must be admitted, if it fits all that time


class Simulation:
    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        state = pick.choice([0, 300, 300, 2000])
        page_size = pick.choice([1, 1, 1, 2, 7, 16])
        window = pick.choice([0, 0, 5, 40])
        spec = CacheSpec(8, state, 1 << 20, page_size, window, 6 * bool(window))
        budget = spec.least_budget_bytes + pick.choice([500, 1400, 5000, 20_000, 200_000])
        self.spec = replace(spec, budget_bytes=budget)
        self.disk_limit = pick.choice([0, 40_000, 1_000_000])
        self.files, self.history, self.active = {}, [], {}
        self.counts, self.now = Counter(), 0.0
        self.oracle = ReasonOracle(page_size)
        self.start()

    def start(self):
        """Also a restart: memory is lost, the disk stays, and requests resume from their tokens."""
        pick = self.random
        self.cache = PrefixCache(self.spec, policy=pick.choice(["value", "value", "lru"]))
        self.cache.tree._max_ghost_bytes = pick.choice([0, 8000, 1 << 18])
        self.oracle.start_again()
        self.knowledge = {}  # The oracle knew this when each request was admitted.
        self.watch_cache()
        self.disk = None
        if self.disk_limit:
            index = DiskIndex("0" * 32, self.disk_limit, self.listing())
            for name in index.sweep() + index.shrink():
                del self.files[name.path]
            self.disk = DiskTier(
                self.cache,
                index,
                WriteBudget(pick.choice([math.inf, 2000]), 20_000),
                pick.choice([math.inf, 30]),
            )
        oracles = [Oracle(self.future, error_rate, pick.random()) for error_rate in (0, 0.2, 1)]
        drafter = pick.choice([None, Drafter(), *oracles])
        step_tokens, self.max_running = pick.choice([3, 16, 64, 512]), pick.choice([2, 8])
        self.scheduler = Scheduler(self.cache, step_tokens, self.max_running, self.disk, drafter)
        self.executor = FakeExecutor(
            self.spec, pick.random(), pick.choice([0, 0.03]), self.files, 0.05, pick.choice([0, 0.01])
        )
        self.passed_over = Counter()
        unfinished, self.active = self.active, {}
        for old, whole in unfinished.items():
            request = old.resumed(old.tokens.ids[old.prompt_length :].tolist(), old.match)
            self.active[request] = whole
            self.scheduler.add(request)
            if old.paused:
                self.scheduler.pause(request)

    def watch_cache(self):
        """Shows the oracle each prompt as it is admitted, and each sequence as it is handed to the tree."""
        acquire, insert = self.cache.acquire, self.cache.cache_unfinished_req

        def acquire_watched(tokens, salt, *rest, **options):
            lease = acquire(tokens, salt, *rest, **options)
            request = next((each for each in self.active if each.tokens is tokens), None)
            if lease and request and not request.has_begun:
                self.knowledge[request] = self.oracle.knowledge(salt, request.prompt.tolist())
            return lease

        def insert_watched(lease):
            self.oracle.remember(lease.salt, lease.tokens.ids[: lease.computed].tolist())
            insert(lease)

        self.cache.acquire, self.cache.cache_unfinished_req = acquire_watched, insert_watched

    def future(self, tokens):
        return next(
            whole[len(tokens) :] for request, whole in self.active.items() if request.tokens is tokens
        )

    def listing(self):
        sizes = []
        for path, content in self.files.items():
            name = parse_name(path)
            size = HEADER_BYTES + self.spec.bytes_of(len(content[0]), name.is_end) if content else 0
            sizes.append((name, size))
        return sizes

    def prompt(self):
        pick = self.random
        tokens = list(pick.choice(self.history[-12:])) if self.history and pick.random() < 0.85 else []
        if pick.random() < 0.4:
            tokens = tokens[: pick.randint(0, len(tokens))]
        tokens += pick.choices(range(VOCABULARY), k=pick.choice([0, 1, 5, 40, 40, 280]))
        return tokens[: min(600, self.spec.max_tokens - 1)] or [0]

    def submit(self):
        pick, tokens = self.random, self.prompt()
        spots = [pick.randint(0, len(tokens)) for _ in range(4)]
        keep = (Keep(spots[3], pick.choice([1, 1000])),) if pick.random() < 0.15 else ()
        tools, system, quotes = pick.choices([False, True], k=3)
        signs = Signs(tools, system, pick.choice(["", "key"]), quotes) if pick.random() < 0.7 else None
        layout = PromptLayout(tuple(spots[: pick.randint(0, 3)]), spots[0], spots[1], (1, 2), keep, signs)
        salt = pick.choice(["/", "/", "/x", "other/"])
        self.history.append(tokens)
        if pick.random() < 0.15:
            kind = pick.choice([Kind.PREWARM, Kind.INTERRUPTION])
            prewarm = Request(as_ids(tokens), 0, salt, layout, prewarm=True, prewarm_kind=kind)
            self.scheduler.prewarms.add(prewarm, spots[2])
            return
        reply = min(pick.choice([0, 1, 3, 12, 130]), self.spec.max_tokens - len(tokens))
        scored_share = 0.7 if len(tokens) < 100 else 0.03  # a long one takes time
        for _ in range(pick.choice([1, 1, 1, 3])):
            is_scored, (storage,) = pick.random() < scored_share, pick.choices(list(Storage), (1, 1, 12, 6))
            request = Request(as_ids(tokens), reply, salt, layout, scores_prompt=is_scored, storage=storage)
            self.active[request] = tokens + true_continuation(tokens, reply)
            self.scheduler.add(request)

    def maybe_interfere(self):
        chance = self.random.random()
        if self.active and chance < 0.15:
            request = self.random.choice(list(self.active))
            if chance < 0.015:
                self.scheduler.finish(request, "abort")
            elif chance < 0.025:
                self.scheduler.pause(request)
                self.counts["pauses"] += 1
            else:
                self.scheduler.resume(request)

    def audit(self):
        audit(self.cache, self.disk.held if self.disk else [])
        counts, leases = self.cache.counts, [lease for lease in self.cache.leases if lease.prewarm]
        nodes = (node for root in self.cache.tree.roots.values() for node in root.descendants())
        undecided = sum(node.length for node in nodes if node.prewarmed)
        undecided += sum(lease.computed - lease.cache_protected_len for lease in leases)
        decided = counts["prewarm_used_tokens"] + counts["prewarm_wasted_tokens"]
        assert counts["prewarm_computed_tokens"] == decided + undecided, (
            "prewarmed tokens are unaccounted for"
        )
        if self.disk and self.disk.writable:
            assert sum(charged_bytes(size) for _, size in self.listing()) <= self.disk_limit

    def next_in_line(self):
        """Returns the most urgent waiting request, leaving out those that wait for a shared prefix."""
        waiting = self.scheduler.waiting
        ready = [request for request in waiting.requests if not _leader_is_working(request)][:WINDOW]
        return min(
            ready, key=lambda each: urgency(each, len(each.tokens) - waiting._restorable(each)), default=None
        )

    def surely_fits(self, request):
        """Recounts what leases, transfers and hints hold, and adds the most that the request could need."""
        cache, spec = self.cache, self.spec
        nodes = [node for root in cache.tree.roots.values() for node in root.descendants()]
        held = [node for node in nodes if node.lock_ref or node.keep_ref]
        matched = cache.tree.roots.get(request.salt)
        held += [node for node, _ in cache.tree.walk(matched, request.tokens.ids)] if matched else []
        pages = [each.pages for each in (*held, *cache.leases) if each.pages is not None]
        extents = len(set(np.concatenate([[], *pages]) * spec.page_size // spec.extent_tokens))
        missing = len(request.tokens) - self.scheduler.waiting._restorable(request)
        headroom = min(HEADROOM_TOKENS, request.max_tokens - request.generated)
        extents += math.ceil((missing + headroom) / spec.extent_tokens)
        hinted = cache.evictor.hints.expiry
        evictable = sum(not (each.pins or each.node in hinted) for each in cache.table.by_digest.values())
        slots = cache.allocator.slots.used - evictable + 2  # one to run in, and one to restore from
        windows = [node.checkpoint.window for node in hinted if node.checkpoint]
        blocks = cache.allocator.locked_blocks.used + len(blocks_in(windows)) + 2 * spec.window_blocks
        needed = spec.bytes_of(extents * spec.extent_tokens, slots, blocks)
        return extents <= spec.max_extents and needed <= spec.budget_bytes

    def check_progress(self):
        request = self.next_in_line() if len(self.scheduler.running) < self.max_running else None
        is_writing = self.disk and self.disk.storing  # A request may wait while others' work is saved.
        fits = request is not None and not is_writing and self.surely_fits(request)
        self.passed_over = Counter({request: self.passed_over[request] + 1} if fits else {})
        assert self.passed_over.total() <= ADMISSION_STEPS, "a waiting request fits, and is not admitted"

    def step(self):
        self.now += 0.1
        self.maybe_interfere()
        if not self.scheduler.is_verifying:  # the checks of drafts belong to the step that ran them
            self.check_progress()
        plan = self.scheduler.schedule(self.now)
        assert self.cache.allocator.resident_bytes <= self.spec.budget_bytes
        self.maybe_interfere()
        self.scheduler.commit(self.executor.run(plan), self.now)
        self.audit()
        self.collect()

    def collect(self):
        for request in [request for request in self.active if request.finish_reason]:
            expected, got = self.active.pop(request), request.tokens.ids.tolist()
            assert got == (expected if request.finish_reason == "length" else expected[: len(got)])
            assert request.error in (None, f"the step failed: {INJECTED_FAULT}"), request.error
            if request.scores is not None and request.finish_reason == "length":
                likeliest = request.scores["top_tokens"][1:, 0].tolist()
                assert likeliest == true_predictions(got[: request.prompt_length])
                self.counts["scored_hits"] += request.match.restored > 0
            if request in self.knowledge and request.finish_reason == "length":
                self.counts[f"reason_{self.oracle.check(request, self.knowledge.pop(request))}"] += 1
            self.scheduler.record_ending(request, self.random.choice(list(Ending)))
            self.history.append(got)
            self.counts[request.finish_reason] += 1
            self.counts["hits"] += bool(request.match and request.match.restored)
            self.counts["accepted_drafts"] += request.accepted_tokens
            self.counts["rejected_drafts"] += request.drafted_tokens - request.accepted_tokens
            self.counts["disk_hits"] += request.from_disk

    def run(self, steps):
        for _ in range(steps):
            chance = self.random.random()
            if chance < (0.25 if len(self.active) < 5 else 0.01):
                self.submit()
            elif chance > 0.997:
                self.counts += self.cache.counts
                self.start()
            elif chance > 0.994:
                self.scheduler.clear()
                self.oracle.start_again()
            elif chance > 0.991 and self.disk:
                self.disk.erase("other/", with_unlabelled=False)
            elif chance > 0.985:
                self.now += 20
            self.step()
        for _ in range(50_000):
            if not self.scheduler.has_work:
                if not self.active:
                    break
                self.scheduler.resume(next(iter(self.active)))
            self.step()
        assert not self.active and not self.scheduler.has_work, "the scheduler hangs"
        self.scheduler.clear()
        left = {
            name: value for name, value in accounts(self.cache).items() if value and name != "budget_bytes"
        }
        assert not left and not self.cache.tree.roots, f"leaked: {left}"
        return self.counts + self.cache.counts


def run_seed(seed):
    try:
        return Simulation(seed).run(STEPS_PER_SEED)
    except Exception as error:
        command = "python -m tests.support.scheduling.simulation"
        error.add_note(f"replay with: {command} --seed {seed} --steps {STEPS_PER_SEED}")
        raise


def simulate(first_seed, steps, map_seeds=map, on_steps=lambda count: None):
    total = Counter()
    for counts in map_seeds(run_seed, range(first_seed, first_seed + steps // STEPS_PER_SEED)):
        total += counts
        on_steps(STEPS_PER_SEED)
    return total


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with ProcessPoolExecutor(initializer=logging.disable) as pool:
        try:
            with ProgressBar(desc="simulating", total=arguments.steps, unit=" steps") as bar:
                print(dict(simulate(arguments.seed, arguments.steps, pool.map, bar.update)))
        finally:
            pool.shutdown(cancel_futures=True)
