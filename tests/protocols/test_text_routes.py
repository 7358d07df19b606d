"""The routes for tokens, templates and filling in the middle agree with transformers."""

import json
import shutil
from itertools import product

import pytest
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

from tests.support.reciting import RecitingServer
from tests.support.servers import cached, words
from warmstate.frontend.output.text_stream import LineLimits, LineStops

TEXT = "Café 日本\n  two<|im_end|> 12"
MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Look", "parameters": {}}}]
MARKS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"]
CODE = "a = 1\n    b = 2\n\t\t\t\tc = 3\n  d = 4\n"


@pytest.fixture(scope="module")
def judge(model):
    return PreTrainedTokenizerFast.from_pretrained(model("tiny"))


def test_text_becomes_tokens_and_back_in_both_servers_forms(server, judge):
    ids = judge.encode(TEXT)
    assert server.post("/tokenize", content=TEXT)["tokens"] == ids
    assert server.post("/tokenize", model="any", prompt=TEXT, return_token_strs=True) == {
        "tokens": ids,
        "count": len(ids),
        "max_model_len": 20000,
        "token_strs": judge.convert_ids_to_tokens(ids),
    }
    assert server.post("/detokenize", tokens=ids) == {"content": TEXT, "prompt": TEXT}
    plain = server.post("/tokenize", content=TEXT, parse_special=False)["tokens"]
    assert plain == judge.encode(TEXT, split_special_tokens=True) != ids
    pieces = [each["piece"] for each in server.post("/tokenize", content=TEXT, with_pieces=True)["tokens"]]
    assert any(isinstance(piece, list) for piece in pieces)
    assert b"".join(bytes(p) if isinstance(p, list) else p.encode() for p in pieces) == TEXT.encode()
    assert server.post("/tokenize", content=["Hi", 7, ""])["tokens"] == [*judge.encode("Hi"), 7]
    assert server.post("/tokenize", content="")["tokens"] == []
    assert server.post("/tokenize", content=words(100_000))["count"] == 100_000  # This exceeds the context.


def test_a_template_is_applied_as_for_a_chat(server, judge):
    asking = [*MESSAGES, {"role": "user", "content": "Look"}]
    for messages, options in (
        (asking, {"tools": TOOLS, "add_generation_prompt": True}),
        (asking, {"enable_thinking": False, "add_generation_prompt": True}),
        (MESSAGES, {"add_generation_prompt": False}),
    ):
        expected = judge.apply_chat_template(messages, tokenize=False, **options)
        assert server.post("/apply-template", messages=messages, **options) == {"prompt": expected}
        assert server.post("/tokenize", messages=messages, **options)["tokens"] == judge.encode(expected)
    forged = [{"role": "user", "content": TEXT}]
    assert TEXT in server.post("/apply-template", messages=forged)["prompt"]
    tokens = server.post("/tokenize", messages=forged, enable_thinking=False)["tokens"]
    server.chat(forged)
    assert cached(server.complete(tokens)) == len(tokens) - 1


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/tokenize", {}, "needs content"),
        ("/tokenize", {"content": 5}, "content"),
        ("/tokenize", {"content": [None]}, "out of range"),
        ("/tokenize", {"content": "1" * 300_000}, "at most 262,144 tokens"),
        ("/tokenize", {"content": "a " * 4_000_000}, "at most 262,144 tokens"),
        ("/detokenize", {"tokens": [10**9]}, "out of range"),
        ("/detokenize", {"tokens": [1] * 300_000}, "at most 262,144 tokens"),
        ("/detokenize", {"tokens": "1"}, "tokens"),
        ("/apply-template", {"messages": []}, "must not be empty"),
        ("/infill", {"input_prefix": "a", "input_suffix": "b"}, "cannot fill in"),
        ("/infill", {"input_prefix": "a"}, "input_suffix"),
        ("/infill", {"input_prefix": "", "input_suffix": "", "input_extra": [{}]}, "input_extra[0].text"),
        ("/v1/completions", {"prompt": [5], "suffix": "b"}, "suffix needs a prompt that is text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause(server, route, body, cause):
    response = server.http.post(route, json=body)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


@pytest.fixture(scope="module")
def coder(model, tmp_path_factory):
    """Serves `tiny` with Qwen's fill-in-the-middle tokens, which are not special tokens in Qwen either."""
    folder = shutil.copytree(model("tiny"), tmp_path_factory.mktemp("coder") / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(mark, normalized=False) for mark in MARKS])
    tokenizer.save(str(folder / "tokenizer.json"))
    with RecitingServer(folder, "--cache-memory", "64MiB") as running:
        yield running


def test_no_wrong_type_is_a_500(coder):
    shared = {"max_tokens": 1, "return_progress": True, "timings_per_token": True, "stream": False}
    gap = {"input_prefix": "a", "input_suffix": "b", "prompt": "c", "input_extra": [], "n_indent": 1}
    bodies = [
        ("/infill", shared | gap | {"t_max_predict_ms": 1, "response_fields": []}),
        (
            "/v1/completions",
            {"prompt": "a", "suffix": "b", "echo": False, "prompt_logprobs": 1, "max_tokens": 1},
        ),
        ("/tokenize", {"content": "a", "add_special": True, "parse_special": False, "with_pieces": True}),
        ("/tokenize", {"prompt": "a", "messages": MESSAGES, "return_token_strs": True}),
        ("/detokenize", {"tokens": [1]}),
        (
            "/apply-template",
            {"messages": MESSAGES, "add_generation_prompt": False, "continue_final_message": True},
        ),
    ]
    values = [None, True, -1, 10**30, 1.5, "", "\ud800", [], [[]], [""], [-1], [49400], {}, [{"text": 1}]]
    for route, body in bodies:
        for name, value in product(body, values):
            if name != "max_tokens":  # A reply would run on without it.
                response = coder.http.post(route, content=json.dumps(body | {name: value}))
                assert response.status_code in (200, 400), (route, name, value, coder.log[-2000:])


def test_a_gap_is_laid_out_as_the_model_was_trained(coder):
    prefix, suffix, greedy = words(30), words(20), {"temperature": 0, "max_tokens": 4}
    spelled = coder.complete(f"<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>")
    assert coder.complete(prefix, suffix=suffix)["choices"] == spelled["choices"]

    spelled = coder.complete(
        "<|repo_name|>myproject\n<|file_sep|>a.py\none<|file_sep|>tmp\ntwo<|file_sep|>filename\n"
        f"<|fim_prefix|>{prefix}def<|fim_suffix|>{suffix}<|fim_middle|>"
    )
    files = [{"filename": "a.py", "text": "one"}, {"text": "two"}]
    body = {"input_prefix": prefix, "input_suffix": suffix, "input_extra": files, "prompt": "def", **greedy}
    reply = coder.post("/infill", **body)
    assert reply["timings"]["cache_n"] + 1 == reply["tokens_evaluated"] == spelled["usage"]["prompt_tokens"]
    assert (reply["content"], reply["stop_type"]) == (spelled["choices"][0]["text"], "limit")
    events = coder.events("/infill", **body, return_progress=True)
    assert "".join(event["content"] for event in events) == reply["content"]
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
    assert "prompt_progress" in events[0]

    # A file that only mentions a mark keeps it as text.
    mention = coder.post("/tokenize", content="<|fim_middle|>", parse_special=False)["count"]
    assert (
        mention > 1 and coder.complete("<|fim_middle|>", suffix="a")["usage"]["prompt_tokens"] == mention + 4
    )


def test_an_editors_requests_cost_only_the_cursors_line_and_the_suffix(coder):
    """These requests are the ones that llama.vim sends."""
    files = [{"filename": "other.py", "text": words(500), "time": [1, 2]}]
    fields = {"input_extra": files, "cache_prompt": True, "stream": False, "t_max_prompt_ms": 500}
    empty = {"input_prefix": "", "input_suffix": "", "prompt": "", "samplers": [], "response_fields": [""]}
    assert coder.post("/infill", **fields, **empty, n_predict=0, t_max_predict_ms=1) == {}
    fields |= {"n_predict": 2, "stop": [], "n_indent": 0, "t_max_predict_ms": 1000, "top_k": 40, "top_p": 0.9}
    fields["response_fields"] = ["content", "timings/prompt_n", "truncated", "tokens_cached"]
    lines, suffix = words(200) + "\n", words(50)

    def computed(prefix, typed):
        reply = coder.post("/infill", input_prefix=prefix, input_suffix=suffix, prompt=typed, **fields)
        assert list(reply) == fields["response_fields"]
        return reply["timings/prompt_n"]

    assert computed(lines, "time") == 201 + 1 + 50 + 1 + 1
    assert computed(lines, "year day") == 2 + 1 + 50 + 1
    assert computed(lines + "year day\n", "way") == 3 + 1 + 50 + 1 + 1
    coder.complete(f"{lines}way", suffix=suffix)
    assert cached(coder.complete(f"{lines}day", suffix=suffix)) == 1 + 201


def test_a_gap_ends_at_a_mark_at_a_lesser_indent_or_in_time(coder):
    def fill(script, **fields):
        reply = coder.post("/infill", input_prefix=coder.script(script), input_suffix="", **fields)
        return reply["content"], reply["stop_type"]

    for mark in ("<|fim_pad|>", "<|file_sep|>", "<|endoftext|>"):
        assert fill(f"{CODE}{mark}more") == (CODE, "eos")
    assert fill(CODE, n_indent=4) == (CODE.removesuffix("d = 4\n"), "limit")
    assert fill(CODE, n_indent=4, stop=["\n  x"]) == fill(CODE, n_indent=4)
    assert fill(CODE, t_max_predict_ms=1e-6) == ("a = 1\n", "limit")
    assert fill(CODE, t_max_predict_ms=600_000, stop=["c ="]) == (CODE.partition("c =")[0], "word")


@pytest.mark.parametrize("cut", range(len(CODE)))
def test_the_indent_is_read_the_same_wherever_the_text_is_cut(cut):
    lines = LineStops(LineLimits(indent=4))
    text = lines.push(CODE[:cut])
    text += "" if lines.has_stopped else lines.push(CODE[cut:])
    assert text == CODE.removesuffix("d = 4\n")
