import gzip
import json
import random
import re

import pytest

from tests.support.servers import Server, cached, run_cli, words
from warmstate.cache import CacheSpec, Ending, Signs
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
    "gzip": gzip.compress(LINES.encode("utf-8-sig")),
    "array": json.dumps(ROWS).encode(),
    "indented array": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "objects with no gap": LINES.replace("\n", "").encode(),
    "mixed": f"{json.dumps(ROWS[0])}\n{json.dumps(ROWS[1], indent=1)},\n{json.dumps(ROWS[2])}".encode(),
}


def read(folder, records, **options):
    (folder / "trace").write_text(json.dumps(records))
    return TraceReader(**options).read(folder / "trace")


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_file_gives_the_same_result(tmp_path, form):
    (tmp_path / "trace").write_bytes(FORMS[form])
    outcome = replay(TraceReader().read(tmp_path / "trace"), SPEC)
    assert (outcome.prompt_tokens, outcome.reused_tokens) == (4300, 1024 + 1599)
    assert outcome.ceiling == (1024 + 1599) / 4300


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


def test_a_partial_block_can_be_cut_to_one_token(tmp_path):
    assert [each.input_length for each in read(tmp_path, ROWS, cut_partial_block=True)] == [1025, 1537, 1537]


def test_an_agent_trace_gives_its_blocks_as_runs_of_ids(tmp_path):
    lengths = {"input_length": 650, "output_length": 5, "block_size": 64}
    runs = [[0, 10]], [[0, 4], [20, 6]], [[0, 3], [3, 7]]
    outcome = replay(read(tmp_path, [lengths | {"hash_runs": each} for each in runs]), SPEC)
    assert outcome.ceiling == (4 * 64 + 10 * 64) / (3 * 650)


def test_a_recording_is_read_with_its_request_features_or_without_any(tmp_path):
    released = RECORDED | {"input_length": 40, "hashes": ["a", "b"], "message_starts": [20]}
    old, new = read(tmp_path, [released, released | {"ending": "call", "tools": True, "key": "k"}])
    assert (old.layout.signs, old.finish_type, old.layout.message_starts) == (None, Ending.ANSWER, (16,))
    assert (new.layout.signs, new.finish_type) == (Signs(tools=True, key="k"), Ending.CALL)
    assert replay([old, new], SPEC).reused_tokens == 32


def test_timestamps_may_be_text_or_dates(tmp_path):
    given = [
        1500,
        " 1500.0",
        "1970-01-01T00:00:01.5Z",
        "1970-01-01 00:00:01.5",
        "1970-01-01T01:00:01.5+01:00",
    ]
    trace = read(tmp_path, [ROWS[0] | {"timestamp": each} for each in (*given, None)])
    assert [request.seconds for request in trace] == [*[1.5] * 5, None]


def test_a_recording_holds_no_text_and_replays_to_the_servers_hit_rate(model, tmp_path):
    recording, requests = tmp_path / "recording", tmp_path / "requests"
    history = [{"role": "system", "content": words(600)}]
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


def test_learned_eviction_beats_lru_and_every_lost_token_has_a_cause(tmp_path):
    """A few long chats take turns among one-off prompts, which push them out of an LRU cache."""
    pick, rows = random.Random(0), []
    for turn in range(12):
        for chat in range(3):
            rows.append([f"chat {chat}.{block}" for block in range(6 + turn)])
            rows += [[f"{len(rows)}.{each}.{n}" for n in range(pick.randint(4, 12))] for each in range(3)]
    trace = read(
        tmp_path, [{"input_length": 512 * len(ids) + 9, "output_length": 5, "hash_ids": ids} for ids in rows]
    )
    learned, lru = (replay(trace, CacheSpec(100, 50_000, 4 << 20), policy) for policy in ("value", "lru"))
    assert learned.hit_rate > 0.5 * learned.ceiling > lru.hit_rate
    for outcome in (learned, lru):
        reusable = round(outcome.ceiling * outcome.prompt_tokens)
        assert outcome.reused_tokens + sum(outcome.lost_tokens.values()) == reusable
