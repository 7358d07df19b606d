import gzip
import json
import re
from functools import cache

import pytest

from tests.support.servers import Server, cached, run_cli, words
from warmstate.cache import CacheSpec, Kind
from warmstate.cache.policy.reuse import Lineage, ReuseModel, cohort_of, pool_evidence
from warmstate.errors import WarmstateError
from warmstate.models.model import read_memory
from warmstate.replay.run import replay
from warmstate.replay.traces import TraceReader

ROWS = [
    {"input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]},
    {"input_length": 1600, "output_length": 0, "hash_ids": [0, 1, 3, 4]},
    {"input_length": 1600, "output_length": 9, "hash_ids": [0, 1, 3, 4]},
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
RECORDED = {
    "warmstate_trace": 1,
    "input_length": 5,
    "output_length": 1,
    "message_starts": [],
    "block_size": 16,
    "hashes": [],
}
SPEC = CacheSpec(100, 1000, 1 << 24)
FORMS = {
    "plain": LINES.encode(),
    "windows": ("\r\n" + LINES.replace("\n", "\r\n \r\n")).encode("utf-8-sig"),
    "utf-16": LINES.encode("utf-16"),
    "gzip": gzip.compress(LINES.encode("utf-8-sig")),
    "array": json.dumps(ROWS).encode(),
    "indented array": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "objects with no gap": LINES.replace("\n", "").encode(),
    "mixed": f"{json.dumps(ROWS[0])}\n{json.dumps(ROWS[1], indent=1)},\n{json.dumps(ROWS[2])}".encode(),
}


def of_27b(shared, gibibytes):
    shape = read_memory(shared / "data/configs/Qwen3.5-27B.config.json")
    return CacheSpec(shape.kv_bytes_per_token("bfloat16"), shape.state_bytes("bfloat16"), gibibytes << 30)


@cache
def on_one_cache(shared, trace, gibibytes):
    return replay(TraceReader().read(shared / f"data/traces/{trace}.jsonl", 4000), of_27b(shared, gibibytes))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_file_gives_the_same_result(tmp_path, form):
    (tmp_path / "trace").write_bytes(FORMS[form])
    outcome = replay(TraceReader().read(tmp_path / "trace"), SPEC)
    assert (outcome.prompt_tokens, outcome.reused_tokens, outcome.ceiling) == (
        4300,
        1024 + 1599,
        (1024 + 1599) / 4300,
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{oops", "not valid JSON"),
        (b'"\xff"', "not UTF-8"),
        (b"{}", "not a request"),
        (b'{"prompt": [1, 2\n{"prompt": "a"}', "not valid JSON .*on line 6"),
        *(
            (json.dumps(ROWS[0] | {"timestamp": given}).encode(), "timestamp must be")
            for given in ("01/02/2026 10:00", "1,500", "", -1, True, [1], float("nan"))
        ),
        (b'{"input_length": -1, "hash_ids": []}', "input_length"),
        (b'{"input_length": 5, "output_length": 1, "hash_ids": [1, 2]}', "2 hash_ids do not fit"),
        (b'{"input_length": 5, "output_length": 1, "block_size": 2, "hash_runs": [[1]]}', "hash_runs"),
        (json.dumps(RECORDED | {"ending": "done"}).encode(), "ending must be one of"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, cause):
    (tmp_path / "trace").write_bytes(LINES.encode() + b"\n" + line)
    with pytest.raises(WarmstateError, match=f"line 5: {cause}"):
        TraceReader().read(tmp_path / "trace")


def test_timestamps_may_be_text_or_dates(tmp_path):
    given = [
        1500,
        " 1500.0",
        "1970-01-01T00:00:01.5Z",
        "1970-01-01 00:00:01.5",
        "1970-01-01T01:00:01.5+01:00",
    ]
    (tmp_path / "trace").write_text(json.dumps([ROWS[0] | {"timestamp": each} for each in (*given, None)]))
    assert [request.seconds for request in TraceReader().read(tmp_path / "trace")] == [*[1.5] * 5, None]


def test_a_recording_holds_no_text_and_replays_to_the_servers_hit_rate(model, tmp_path):
    recording, requests, history = (
        tmp_path / "recording",
        tmp_path / "requests",
        [{"role": "system", "content": words(600)}],
    )
    responses = []
    with Server(model("tiny"), "--record", recording, "--no-prewarm") as server, requests.open("w") as file:
        for _ in range(4):
            history.append({"role": "user", "content": words(50)})
            print(
                json.dumps({"messages": history, "chat_template_kwargs": {"enable_thinking": False}}),
                file=file,
            )
            responses.append(server.chat(history))
            history.append(responses[-1]["choices"][0]["message"])
    served = sum(map(cached, responses)) / sum(each["usage"]["prompt_tokens"] for each in responses)
    assert set(re.findall(r"[a-z_]+", recording.read_text())).isdisjoint(history[0]["content"].split())
    bare_config = tmp_path / "tiny.json"
    bare_config.write_bytes((model("tiny") / "config.json").read_bytes())
    for trace, sizes, slack in (
        (recording, bare_config, 0.02),
        (requests, model("tiny"), 1e-9),
        (requests, bare_config, 0.02),
    ):
        (line,) = run_cli(
            "replay", trace, "--model", sizes, "--cache-memory", "1GiB", "--json"
        ).stdout.splitlines()
        assert json.loads(line)["cache_bytes"] == 1 << 30
        assert json.loads(line)["hit_rate"] == pytest.approx(served, abs=slack)


def test_the_table_and_the_plot(model, tmp_path):
    (tmp_path / "trace").write_text(LINES)
    result = run_cli(
        "replay",
        tmp_path / "trace",
        "--model",
        model("tiny"),
        "--cache-memory",
        "400KiB,1GiB",
        "--plot",
        tmp_path / "plot.png",
    )
    assert result.stdout.splitlines()[-1].split()[:4] == ["1", "GiB", "61.00%", "61.00%"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_sizes_come_from_any_published_config(shared):
    expected = {"Qwen3.5-27B": (65536, 48), "Qwen3.5-0.8B": (12288, 18), "Qwen3.5-35B-A3B": (20480, 30)}
    expected |= {
        "Qwen3-Next-80B-A3B-Thinking": (24576, 36),
        "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (6144, 23),
    }
    for name, sizes in expected.items():
        shape = read_memory(shared / f"data/configs/{name}.config.json")
        assert (shape.kv_bytes_per_token("bfloat16"), shape.state_layers) == sizes


@pytest.mark.parametrize(
    ("trace", "gibibytes", "least", "ceiling"),
    [
        ("mooncake_conversation_trace", 32, 0.055, 0.3314),
        ("mooncake_conversation_trace", 512, 0.23, 0.3314),
        ("coding_agents", 128, 0.45, 0.9425),
    ],
)
def test_hit_rates_on_the_public_traces(shared, trace, gibibytes, least, ceiling):
    outcome = on_one_cache(shared, trace, gibibytes)
    assert outcome.hit_rate >= least and round(outcome.ceiling, 4) == ceiling
    assert outcome.reused_tokens + sum(outcome.lost_tokens.values()) == round(
        outcome.ceiling * outcome.prompt_tokens
    )


def test_routing_by_checkpoint_comes_near_one_large_cache(shared):
    trace = TraceReader().read(shared / "data/traces/mooncake_conversation_trace.jsonl", 4000)
    routed, blind = (
        replay(trace, of_27b(shared, 64), replicas=8, router_name=name)
        for name in ("checkpoint", "round-robin")
    )
    assert (
        routed.hit_rate
        >= 0.9 * on_one_cache(shared, "mooncake_conversation_trace", 512).hit_rate
        > blind.hit_rate
    )
    assert max(routed.load_spread, routed.request_spread) <= 1.5


def test_a_replica_learns_from_the_traffic_of_another():
    busy, idle = ReuseModel(), ReuseModel()
    cohort = cohort_of(Kind.STRIDE, Lineage())
    prior = ReuseModel().rate(cohort, 0)
    for _ in range(64):
        mark = busy.new_mark(Kind.STRIDE, Lineage())
        busy.tick()
        busy.record_reuse(mark)
    pooled = pool_evidence([busy.exchange(None), idle.exchange(None)])
    busy.exchange(pooled), idle.exchange(pooled)
    assert idle.now == 32
    assert idle.rate(cohort, 0) == busy.rate(cohort, 0) > 100 * prior
