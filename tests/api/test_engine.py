"""The Python API."""

import ctypes
import gc
import json
import shutil

import psutil
import pytest

from tests.support.servers import wait_until
from warmstate import ContextLengthError, Engine, RequestError
from warmstate.system.sizes import available_cores, available_memory, parse_size

WEIGHT_BYTES = 135e6 * 12 / 8  # SmolLM2's, at the least


@pytest.fixture(scope="module")
def engine(model):
    with Engine(model("smollm2"), cache_memory="128MiB", max_model_len=1000) as running:
        yield running


def test_a_trained_model_answers_stops_and_reuses_the_conversation(engine):
    history = [{"role": "user", "content": "What is the capital of France?"}]
    first = engine.chat(history, temperature=0)
    assert "Paris" in first.text and first.finish_reason == "stop"
    history += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "And of Italy?"}]
    *pieces, last = engine.stream(history, temperature=0, max_tokens=30)
    assert "".join(delta.text for delta in [*pieces, last]) == last.completion.text
    assert "Rome" in last.completion.text
    assert last.completion.cached_tokens >= first.prompt_tokens + len(first.tokens) - 1


def test_stop_strings_and_seeds(engine):
    stopped = engine.generate("one, two, three,", temperature=0, stop=["ix, sev"], max_tokens=20)
    assert (stopped.text, stopped.stop_string) == (" four, five, s", "ix, sev")
    texts = [engine.generate("Once", seed=seed, max_tokens=12).text for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_leaving_a_stream_stops_the_work_and_keeps_it(engine):
    stream = engine.stream("The long story of the abandoned stream begins", temperature=0, ignore_eos=True)
    text = "".join(next(stream).text for _ in range(5))
    stream.close()
    wait_until(lambda: engine.cache_info()["leases"] == 0, 5)
    assert (
        engine.generate("The long story of the abandoned stream begins" + text, max_tokens=1).cached_tokens
        >= 10
    )


def test_bad_requests_name_the_cause(engine):
    for prompt, options, cause in (
        ("", {}, "empty"),
        ([49152], {}, "out of range"),
        ("a", {"top_p": 2}, "top_p"),
    ):
        with pytest.raises(RequestError, match=cause):
            engine.generate(prompt, **options)
    with pytest.raises(ContextLengthError):
        engine.generate([5] * 1000)
    assert len(engine.generate([5] * 997, max_tokens=50, ignore_eos=True).tokens) == 3


def test_defaults_come_from_the_generation_config(model, tmp_path):
    folder = shutil.copytree(model("tiny"), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1}))
    with Engine(folder, cache_memory="8MiB") as engine:
        greedy, default, free = (
            engine.generate("Hi", max_tokens=8, **o).text for o in ({"temperature": 0}, {}, {"top_k": 0})
        )
    assert greedy == default != free


def test_the_published_layout_stops_on_the_tokenizers_eos_and_the_configs(model):
    with Engine(model("published"), cache_memory="8MiB") as engine:
        for token in (0, 2):
            completion = engine.generate("Hi", logit_bias={token: 100}, max_tokens=5)
            assert (completion.tokens, completion.text, completion.finish_reason) == ((token,), "", "stop")


def resident_bytes():
    """Without what malloc keeps for reuse, which depends on the tests that ran before."""
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


@pytest.mark.parametrize("backend", ["cpu", pytest.param("torch", marks=pytest.mark.slow)])
def test_closing_frees_the_pools_at_once(model, backend):
    engine = Engine(model("smollm2"), cache_memory="128MiB", max_model_len=1000, backend=backend)
    for first in range(3):
        engine.generate([first, *range(100, 900)], max_tokens=1)
    held = engine.cache_info()["used_bytes"]
    before = resident_bytes()
    gc.disable()
    try:
        engine.close()
        freed = before - resident_bytes()
    finally:
        gc.enable()
    assert freed > held + WEIGHT_BYTES and held > 50e6


def test_sizes_and_container_limits(tmp_path):
    assert [parse_size(text) for text in ("24MiB", "4GB", "1.5 gib", "100")] == [
        24 << 20,
        4 * 10**9,
        3 << 29,
        100,
    ]
    for name, text in {
        "memory.max": "1000000",
        "memory.stat": "anon 400000\nfile 9",
        "cpu.max": "100000 100000",
    }.items():
        (tmp_path / name).write_text(text)
    assert (available_memory(tmp_path), available_cores(tmp_path)) == (600_000, 1)


def pairs_of_siblings(count):
    return {f"system/cpu/cpu{n}/topology/thread_siblings_list": f"{n & ~1}-{n | 1}" for n in range(count)}


def rated(*capacities):
    return {f"system/cpu/cpu{n}/cpu_capacity": str(each) for n, each in enumerate(capacities)}


@pytest.mark.parametrize(
    ("files", "allowed", "cores"),
    [
        ({}, range(6), 6),
        (pairs_of_siblings(16), range(16), 8),
        (pairs_of_siblings(16), range(4), 2),
        (pairs_of_siblings(16), [0, 2, 4], 3),
        (
            {f"system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)},
            range(8),
            4,
        ),
        (pairs_of_siblings(16) | {"cpu_atom/cpus": "16-31\n"}, range(32), 8),
        (pairs_of_siblings(16) | {"cpu_atom/cpus": "16-31\n"}, range(16, 20), 4),
        ({"cpu_atom/cpus": "4-11", "cpu_lowpower/cpus": "12-13"}, range(14), 4),
        (rated(414, 414, 414, 414, 870, 870, 870, 1024), range(8), 4),
    ],
)
def test_the_default_threads_leave_out_siblings_and_efficiency_cores(
    tmp_path, monkeypatch, files, allowed, cores
):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(allowed))
    assert available_cores(tmp_path, tmp_path) == cores
