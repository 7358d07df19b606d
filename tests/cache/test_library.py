import subprocess
import sys

import numpy as np
import pytest
import torch

from examples.transformers_prefix_cache import CachedModel
from tests.support.scheduling.audit import audit
from warmstate.cache import CacheSpec, Ending, Kind, PrefixCache, accounts


def test_the_cache_imports_nothing_heavy():
    others = {"cachetools", "numba", "torch", "transformers"}
    code = f"import sys, warmstate.cache; print(*sorted({others} & set(sys.modules)))"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "\n"
    )


def test_the_example_reuses_prefixes_and_generates_what_transformers_does(model):
    cached = CachedModel(model("tiny"), 8 << 20)
    base = np.random.default_rng(0).integers(100, 40000, 300).tolist()
    reused = []
    for prompt in (base[:200], base[:200], base[:190] + base[280:], base):
        reply, count = cached.generate(prompt, 5)
        assert (
            reply
            == cached.model.generate(torch.tensor([prompt]), max_new_tokens=5, do_sample=False)[
                0, -5:
            ].tolist()
        )
        reused.append(count)
    assert reused == [0, 199, 168, 199]


def test_misuse_is_named():
    with pytest.raises(ValueError, match="needs at least 2,128"):
        CacheSpec(8, 1000, 2000)
    cache = PrefixCache(CacheSpec(8, 100, 10_000))
    with pytest.raises(ValueError, match="must have 1 to"):
        cache.acquire([])
    lease = cache.acquire([1, 2, 3])
    with pytest.raises(ValueError, match="nothing was prepared"):
        cache.commit(lease)
    cache.prepare(lease)
    with pytest.raises(ValueError, match="commit or fail"):
        cache.release(lease)
    with pytest.raises(ValueError, match="another cache"):
        PrefixCache(cache.spec).commit(lease)


@pytest.mark.parametrize("end", ["release", "fail", "abandon"])
def test_a_lease_that_has_ended_is_refused_and_changes_nothing(end):
    cache = PrefixCache(CacheSpec(8, 100, 10_000))
    lease = cache.acquire(range(40))
    cache.prepare(lease, 20)
    if end == "release":
        cache.commit(lease)
    getattr(cache, end)(lease)
    before = accounts(cache), cache.counts.copy()
    for method, *arguments in [
        *([name] for name in ("prepare", "commit", "fail", "abandon", "release", "cache_unfinished_req")),
        *([name, 30] for name in ("reserve", "reserve_free", "adopt")),
        ("propose", 30, Kind.BRANCH),
        ("cache_finished_req", Kind.REPLY),
    ]:
        with pytest.raises(ValueError, match="the lease was released"):
            getattr(cache, method)(lease, *arguments)
    with pytest.raises(ValueError, match="the lease was released"):
        lease.extend([1])
    cache.record_ending(lease, Ending.CALL)  # The finish type may be known only afterwards.
    assert (accounts(cache), cache.counts) == before
    audit(cache)


def test_spare_slots_are_few_and_stay_within_the_budget():
    for budget, expected in ((5500, 4), (1 << 20, 16)):
        memory = PrefixCache(CacheSpec(1, 1000, budget)).allocator
        taken = memory.take_slot()
        spares = [slot for _ in range(30) for slot in memory.add_spare_slot()]
        assert len(set(spares) - {taken}) == len(spares) == expected
        assert memory.take_slot() in spares
