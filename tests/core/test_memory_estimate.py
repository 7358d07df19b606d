"""A model's size is known, and checked, before it is loaded."""

import os
import re

import psutil
import pytest

from tests.support.scripts.golden import FIXTURES
from tests.support.servers import Server, run_cli
from tests.support.weights.sparse import sparse_model
from warmstate import WarmstateError
from warmstate.api.options import EngineOptions
from warmstate.core import memory_estimate
from warmstate.core.backend_choice import find_model
from warmstate.system.sizes import parse_size

GIB = 1 << 30


def test_a_model_larger_than_memory_gets_one_line_and_nothing_is_written(tmp_path):
    model = sparse_model(tmp_path / "model", layers=4 * psutil.virtual_memory().total // GIB)
    result = run_cli("serve", model, "--port", 0, env=os.environ | {"WARMSTATE_HOME": str(tmp_path / "home")})
    (line,) = result.stderr.splitlines()
    assert re.search(
        r"does not fit in memory: it needs .* for its weights .* is available\. .*would fit", line
    )
    assert result.returncode == 1 and not (tmp_path / "home").exists()


def test_the_refusal_names_what_would_fit_and_the_budget_follows_the_packed_size(tmp_path, monkeypatch):
    model = find_model(sparse_model(tmp_path / "model", layers=46))  # These are 10.03 billion weights.

    def check(gibibytes, **options):
        monkeypatch.setattr(memory_estimate, "available_memory", lambda: gibibytes * GIB)
        return memory_estimate.check_fit(model, EngineOptions(**options), threads=2)

    for gibibytes, advice in {
        13: r"fit: --quantize int8 \(9.9\d* GiB\), --quantize int4 \(5.4\d* GiB\)",
        8: "fit: --quantize int4",
        5: r"A GGUF file of up to 3.\d+ GiB",
    }.items():
        with pytest.raises(
            WarmstateError, match=rf"needs 14.0\d GiB .* {gibibytes} GiB is available.*{advice}"
        ):
            check(gibibytes)
    with pytest.raises(WarmstateError, match="needs 37.3"):
        check(24, backend="torch", device="cpu")
    assert check(5, memory_check=False).weight_bytes > 14 * GIB
    fit = check(13, quantize="int4")
    assert fit.cache_bytes == (13 * GIB - fit.weight_bytes - fit.working_bytes) // 3 > 2 * GIB


@pytest.mark.slow
def test_a_first_start_stays_within_what_it_announced(tmp_path):
    with Server(sparse_model(tmp_path / "model", layers=1), "--cache-memory", "64MiB") as server:
        server.complete(list(range(100)), max_tokens=1)
        sizes = re.search(
            r": (.*) of weights, (.*) of working memory and up to (.*) of cache", server.log
        ).groups()
        peaks = []
        for process in (server.process, *server.children):
            with open(f"/proc/{process.pid}/status") as status:
                peaks.append(1024 * int(re.search(r"VmHWM:\s*(\d+)", status.read())[1]))
    assert parse_size(sizes[0]) < sum(peaks) < sum(map(parse_size, sizes))


def test_the_start_says_what_widening_costs():
    fit = memory_estimate.check_fit(
        find_model(FIXTURES / "gguf/types-codebook.gguf"), EngineOptions(), threads=1
    )
    assert re.search(
        r"IQ1_M, IQ1_S, .* IQ3_XXS are widened, with their values kept, by [\d.]+ KiB", fit.describe()
    )
