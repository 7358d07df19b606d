"""The kernels that take work from NumPy between two steps give the same results as NumPy does."""

from unittest.mock import Mock

import numpy as np
import pytest

from tests.backends.test_kernels import random_matrix
from warmstate.backends.cpu.backend import CpuBackend
from warmstate.backends.cpu.ops.embedding import VALUES, Embedding
from warmstate.backends.draws import NO_DRAW, PlainDraw
from warmstate.backends.memory import MemoryShape
from warmstate.core.plan import SamplingRules
from warmstate.core.sampling import Sampling
from warmstate.executor import sampler
from warmstate.executor.sampler import plain_draw, sample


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


def both_draws(backend, logits, position, **options):
    """Returns the kernel's token and NumPy's."""
    rules = SamplingRules(Sampling(seed=3, **options))
    ours = backend.draw_plainly(logits, plain_draw(rules, position, len(logits)))
    return ours, sample(logits, rules, position, len(logits)).token


@pytest.mark.parametrize("size", [5, 64, 65, 20_000])
def test_the_kernel_draws_numpys_token_or_none(backend, size):
    pick, drawn = np.random.default_rng(size), 0
    for position in range(1000):
        logits = pick.normal(0, pick.choice([0.01, 3, 100]), size).round(pick.choice([0, 1, 9]))
        logits[1:][pick.random(size - 1) < 0.3] = -np.inf
        options = {
            "top_k": min(size - 1, pick.choice([1, 2, 20, 128]).item()),
            "temperature": pick.choice([0, 1e-4, 0.7, 100]).item(),
            "top_p": pick.choice([0, pick.random(), 1]).item(),
            "min_p": pick.choice([0, 0, pick.random()]).item(),
        }
        ours, expected = both_draws(backend, logits.astype(np.float32), position, **options)
        assert ours in (expected, NO_DRAW)
        drawn += ours == expected
    assert drawn > 700


def test_it_seldom_declines_an_ordinary_draw(backend):
    rows = np.random.default_rng(0).normal(0, 3, (1000, 3000)).astype(np.float32)
    draws = [both_draws(backend, row, n, top_k=20, top_p=0.8) for n, row in enumerate(rows)]
    assert sum(ours == expected for ours, expected in draws) > 990


@pytest.mark.parametrize("threshold", ["uniform", "top_p", "min_p"])
def test_it_declines_where_rounding_could_decide(backend, monkeypatch, threshold):
    """Each threshold is put within a rounding error of where the second token comes into play."""
    for seed in range(50):
        logits = np.array([0, -np.random.default_rng(seed).random(), -9], np.float32)
        second = float(np.exp(logits[1]))
        edge = second if threshold == "min_p" else 1 / (1 + second)
        for offset in (-1e-3, -1e-7, 0, 1e-7, 1e-3):
            options = {"uniform": 0.999, threshold: edge + offset}
            monkeypatch.setattr(sampler, "uniform_at", Mock(return_value=options.pop("uniform")))
            ours, expected = both_draws(backend, logits, 0, top_k=2, **options)
            assert ours == (expected if abs(offset) == 1e-3 else NO_DRAW)


@pytest.mark.parametrize("damage", [np.nan, np.inf])
@pytest.mark.parametrize("place", [0, 500, 999])
def test_it_leaves_a_row_that_is_not_finite_to_the_sampler(backend, damage, place):
    logits = -np.arange(1000, dtype=np.float32)
    logits[place] = damage
    assert backend.draw_plainly(logits, PlainDraw(4, 1, 1, 0, 0.5)) == NO_DRAW
