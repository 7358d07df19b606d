"""The kernels that take work from NumPy between two steps give the same bits as NumPy does."""

import numpy as np
import pytest

from tests.backends.test_kernels import random_matrix
from warmstate.backends.cpu.backend import CpuBackend
from warmstate.backends.cpu.ops.embedding import VALUES, Embedding
from warmstate.backends.memory import MemoryShape
from warmstate.core.plan import SamplingRules
from warmstate.core.sampling import Sampling
from warmstate.executor.sampler import SamplingError, rankable_count, sample


@pytest.fixture(scope="module")
def backend():
    backend = CpuBackend(2, "float32", None, False)
    backend.allocate(MemoryShape.gather({}), 1, 16, 1, 0)
    yield backend
    backend.close()


@pytest.mark.parametrize("dtype", [*VALUES, "Q3_K", "BF16"])
def test_embedded_rows_are_those_of_the_table_unless_an_image_replaces_them(backend, dtype):
    table, scale = random_matrix(dtype, 300, 512), 1024**0.25
    program = backend._new_program()
    embedding = Embedding(program, table, scale, rows=200)
    image = np.full((3, 512), 7, np.float32)
    for given in ([(5, image)], []):
        tokens = np.random.default_rng(len(given)).integers(0, 300, 200)
        expected = table.floats(tokens) * np.float32(scale)
        if given:
            expected[5:8] = image
        embedding.fill(tokens, given)
        backend._execute(program)
        assert program.view(embedding.out).tobytes() == expected.tobytes()


@pytest.mark.parametrize("size", [5, 64, 65, 20_000])
@pytest.mark.parametrize("count", [1, 20, 128])
def test_ranked_tokens_are_those_of_a_full_sort_with_ties_in_order(backend, size, count):
    pick = np.random.default_rng(size)
    for logits in (pick.standard_normal(size).round(1), np.arange(size), np.zeros(size)):
        logits = np.where(pick.random(size) < 0.3, -np.inf, logits).astype(np.float32)
        best = np.argsort(-logits, kind="stable")[: min(count, np.isfinite(logits).sum())]
        assert backend.best_tokens(logits, count).tolist() == best.tolist()


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"top_k": 20, "top_p": 0.8}, {"top_k": 99, "min_p": 0.1}]
)
def test_a_seed_draws_the_same_tokens_whoever_ranks_them(backend, options):
    for position in range(100):
        logits = np.random.default_rng(position).standard_normal(3000).astype(np.float32).round(2)
        rules = SamplingRules(Sampling(seed=3, **options))
        expected = sample(logits, rules, position, 2990)
        rules.candidates = backend.best_tokens(logits[:2990], rankable_count(rules, 2990))
        assert sample(logits, rules, position, 2990) == expected


@pytest.mark.parametrize("damage", [np.nan, np.inf])
@pytest.mark.parametrize("place", [0, 500, 999])
def test_a_ranked_row_that_is_not_finite_is_an_error(backend, damage, place):
    logits = -np.arange(1000, dtype=np.float32)
    logits[place] = damage
    with pytest.raises(SamplingError):
        sample(logits, SamplingRules(Sampling(top_k=4), candidates=backend.best_tokens(logits, 4)), 0, 1000)
