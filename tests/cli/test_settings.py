"""Flags come from a file and from variables too, and set the defaults that a server gives to requests."""

import json
import os
import shlex

import pytest

from tests.support.servers import Server, cached, run_cli, words
from warmstate.cli import make_parser
from warmstate.cli.flags import engine_options, model_name, request_defaults
from warmstate.errors import ModelError, WarmstateError
from warmstate.frontend.prompt.template_file import read_template_file

CHAT = "/v1/chat/completions"
CONFIG = """# Café
model = "some/model"
port = 8100
ctx_size = 4096
cache-memory = "1GiB"
no-drafts = true
no-prewarm = false
temp = 0.5
api-key = ["a,b", "c"]
url = "http://elsewhere"

[chat-template-kwargs]
mood = "café"
"""


@pytest.fixture
def parse(tmp_path, monkeypatch):
    def parse(*arguments, config=None, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"WARMSTATE_{name}", value)
        if config is not None:
            (tmp_path / "flags.toml").write_bytes(config.encode() if isinstance(config, str) else config)
            monkeypatch.setenv("WARMSTATE_CONFIG", str(tmp_path / "flags.toml"))
        return make_parser().parse_args(arguments)

    return parse


@pytest.mark.parametrize("saved", [CONFIG, "\ufeff" + CONFIG.replace("\n", "\r\n"), CONFIG.strip()])
def test_a_file_sets_flags_and_each_command_takes_its_own(parse, saved):
    given = parse("serve", config=saved)
    options, defaults = engine_options(given), request_defaults(given)
    assert (model_name(given), given.port, given.api_key) == ("some/model", 8100, ["a,b", "c"])
    assert (options.max_model_len, options.cache_memory) == (4096, 1 << 30)
    assert (options.drafts, options.prewarm) == (False, True)
    assert (defaults.sampling, defaults.template_options) == ({"temperature": 0.5}, {"mood": "café"})
    assert parse("chat").url == "http://elsewhere"
    warm = parse("warm", "other", "--cache-dir", "cache", "prompts.txt")
    assert (warm.model, warm.file.name, warm.chat_template_kwargs) == (
        "other",
        "prompts.txt",
        {"mood": "café"},
    )


def test_the_command_line_comes_before_variables_and_they_before_the_file(parse):
    variables = {"PORT": "8200", "TEMP": "0.7", "NO_DRAFTS": "0", "API_KEY": "x, y,", "CACHE_MEMORY": ""}
    given = parse("serve", "--port", "8300", "other", "-c", "99", config=CONFIG, **variables)
    assert (model_name(given), given.port, given.max_model_len, given.temperature) == ("other", 8300, 99, 0.7)
    assert (given.drafts, given.api_key, given.cache_memory) == (True, ["x", "y"], 1 << 30)
    assert parse("serve", "--api-key", "z").api_key == ["z"]
    assert parse("serve", PORT="tcp://10.0.0.1:8000").port == 8100


@pytest.mark.parametrize("source", ["file", "variables", "flags"])
def test_other_servers_values_for_off_and_for_the_default(parse, source):
    values = {"reasoning": "false", "ctx-size": "0", "threads": "-1", "parallel": "-1"}
    if source == "file":
        given = parse("serve", config="\n".join(f"{key} = {value}" for key, value in values.items()))
    elif source == "variables":
        given = parse("serve", **{key.upper().replace("-", "_"): value for key, value in values.items()})
    else:
        flags = [part for key, value in values.items() for part in (f"--{key}", value)]
        given = parse("serve", *flags, config="ctx-size = 99\nthreads = 3\nreasoning = true")
    options = engine_options(given)
    assert (options.max_model_len, options.threads, options.running_limit) == (None, None, 32)
    assert request_defaults(given).template_options == {"enable_thinking": False}


def test_a_path_keeps_its_backslashes_and_a_text_its_line_breaks(parse):
    for written in (r"'D:\temp\new'", r'"D:\\temp\\new"'):
        assert parse("serve", config=f"cache-dir = {written}").cache_dir == r"D:\temp\new"
    assert parse("chat", config=r'system = "One.\nTwo."').system == "One.\nTwo."


def test_a_template_is_taken_out_of_its_markdown_fence(tmp_path):
    def read(text):
        (tmp_path / "template").write_text(text)
        return read_template_file(tmp_path / "template")

    template = "{% for m in messages %}\n```json\n{{ m.content }}\n```\n{% endfor %}\n"
    for form in (
        "{}",
        "{}\n \n",
        "```jinja\n{}```",
        "\n```\n{}```\n\n",
        "~~~ jinja2\r\n{}~~~\r\n",
        "````\n{}````",
    ):
        assert read(form.format(template)) == template
    assert read(f"```json\n{json.dumps({'chat_template': template})}\n```") == template
    for form in (
        "Use this:\n```\n{}```",
        "```\n{}```\nThat is all.",
        "```\n{}",
        "`{}`",
        "```\n{}```\n```\nls\n```",
    ):
        with pytest.raises(ModelError, match="inside Markdown"):
            read(form.format(template))


def test_the_help_explains_every_flag_and_its_examples_parse(parse):
    commands = make_parser()._subparsers._group_actions[0].choices
    for name, command in commands.items():
        assert all(action.help for action in command._actions), name
        examples = command.format_help().partition("examples:\n")[2].splitlines()
        assert {parse(*shlex.split(example)[1:]).command for example in examples} == {name}
    shown = commands["serve"].format_help()
    assert shown.startswith("usage: warmstate serve MODEL... [options]\n")
    assert shown.index("--cache-memory") < shown.index("\nserver:") < shown.index("--page-size")


def test_every_flag_has_a_variable():
    commands = make_parser()._subparsers._group_actions[0].choices
    flags = [action for command in commands.values() for action in command._actions if action.option_strings]
    assert {action.dest for action in flags if not getattr(action, "env_var", None)} == {"help"}


@pytest.mark.parametrize(
    ("arguments", "sources", "message"),
    [
        (
            [],
            {"config": "cache-memroy = 1"},
            "flags.toml: unknown key 'cache-memroy'; did you mean cache-memory?",
        ),
        ([], {"config": "drafts = false"}, "did you mean no-drafts?"),
        ([], {"config": "PORT = 1"}, "did you mean port?"),
        ([], {"config": "[server]\nport = 1"}, "[server] is a table, but flags go at the top level"),
        ([], {"config": "temp = 1\ntemperature = 2"}, "temperature is set twice"),
        ([], {"config": "cache-memory = 4GB"}, "not valid TOML: Expected newline or end of document"),
        ([], {"config": "port = 1".encode("utf-16")}, "flags.toml: it is not UTF-8"),
        ([], {"config": "#" * (2 << 20)}, "more than 1,048,576 characters"),
        ([], {"config": "threads = 0"}, "flags.toml)"),
        *(
            ([], {"config": f'{key} = "{path}"\nport = 1'}, "put a path in single quotes")
            for key in ("cache-dir", "model")
            for path in (r"D:\temp\new", r"C:\Users\me", r"\\nas\files", r".\build", "D:\\")
        ),
        ([], {"config": "cache-dir = false"}, "cache-dir takes a value, not true or false"),
        ([], {"config": "port = [1, 2]"}, "port can't be set to a list"),
        ([], {"THREADS": "many"}, "'many' is not a positive whole number (from WARMSTATE_THREADS)"),
        ([], {"NO_DRAFTS": "perhaps"}, "WARMSTATE_NO_DRAFTS"),
        (["--config", "missing.toml"], {}, "missing.toml"),
        (["--cors-origns=x"], {}, "unknown flag --cors-origns; did you mean --cors-origins?"),
        (["--chat-template-kwargs", "[1]"], {}, "must be a JSON object"),
        (["--reasoning-budget", "-5"], {}, "neither a number of tokens nor -1"),
    ],
)
def test_a_bad_setting_gets_one_line_that_names_it(parse, capsys, arguments, sources, message):
    with pytest.raises(SystemExit):
        parse("serve", *arguments, **sources)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_misspelt_variable_gets_a_warning(parse, capsys):
    parse("serve", CACHE_MEMROY="1", SERVICE_HOST="10.0.0.1", SERVICE_PORT="8000", PORT_8000_TCP="x")
    assert capsys.readouterr().err == (
        "warmstate: WARMSTATE_CACHE_MEMROY is not read; did you mean WARMSTATE_CACHE_MEMORY?\n"
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--top-p", "2"], "--top-p must be a number from 0 to 1"),
        (["--temp", "nan"], "--temperature must be a number"),
        (["--allowed-hosts", "*.example.com"], "whole names like llm.example.com"),
        (["--cors-origins", "example.com"], "origins like https://example.com"),
        (["--cors-origins", "https://example.com/app"], "with no path"),
    ],
)
def test_a_flag_that_cannot_work_is_refused_before_any_model_is_read(parse, tmp_path, flags, cause):
    arguments = parse("serve", str(tmp_path), "--port", "0", *flags)
    with pytest.raises(WarmstateError, match=cause):
        arguments.run(arguments)


@pytest.mark.slow
def test_template_variables_that_cannot_work_stop_the_start(model):
    flags = ["--log-level", "warning", "--chat-template-kwargs", '{"tokenize": true}']
    result = run_cli("serve", model("tiny"), "--port", 0, *flags)
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1
    assert "cannot set tokenize" in result.stderr


def test_a_request_gets_the_servers_defaults_unless_it_has_its_own(model, server, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ mood }} {{ size }} ." + (model("tiny") / "chat_template.jinja").read_text())
    config = tmp_path / "flags.toml"
    config.write_text(
        f'chat-template = "{template}"\ncache-dir = "{tmp_path / "cache"}"\ncache-memory = "32MiB"\n'
        'reasoning = "off"\nchat-template-kwargs = { mood = "calm", size = 1 }\n'
        'api-key = "secret"\nctx-size = 999\n'
        f'model = "{model("tiny")}"\ntemp = 0.8\ntop-k = 5\nseed = 7\nrepeat-penalty = 1.3\nn-predict = 20\n'
    )
    messages = [{"role": "user", "content": words(300)}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}))
    assert run_cli("warm", model("tiny"), tmp_path / "chats.jsonl", "--config", config).returncode == 0
    variables = os.environ | {"WARMSTATE_ALIAS": "first, second", "WARMSTATE_LOG_LEVEL": "warning"}
    with Server(f"--config={config}", key="secret", env=variables, disk=True) as running:

        def text(which, **fields):
            return which.post("/v1/completions", prompt="Hello", **fields)["choices"][0]["text"]

        same = {"temperature": 0.8, "top_k": 5, "seed": 7, "repetition_penalty": 1.3, "max_tokens": 20}
        assert text(running) == text(server, **same)
        for own in ({"seed": 8}, {"temperature": 0}, {"top_k": 0}, {"max_tokens": 30}, {"min_tokens": 25}):
            assert text(running, **own) == text(
                server, **same | {"max_tokens": own.get("min_tokens", 20)} | own
            )
            assert text(running, **own) != text(running)
        assert running.post("/v1/responses", input="Hello")["temperature"] == 0.8

        reply = running.post(CHAT, messages=messages)
        assert (reply["model"], reply["usage"]["completion_tokens"]) == ("first", 20)
        assert cached(reply) > 300  # `warm` rendered it the same way.
        assert [each.id for each in running.openai.models.list()] == ["first", "second"]
        assert running.openai.models.retrieve("second").id == "second"

        def prompt(**fields):
            return running.post("/apply-template", messages=messages, **fields)["prompt"]

        assert prompt().startswith("calm 1 ") and prompt().endswith("</think>\n\n")
        assert prompt(chat_template_kwargs={"size": 2}).startswith("calm 2 ")
        assert prompt(reasoning_effort="high").endswith("<think>\n")
        assert running.log == ""
        running.http.post(CHAT, json={})
        assert "refused" in running.log


def test_reasoning_can_be_on_for_every_protocol_and_have_a_budget(model):
    flags = ["--reasoning", "on", "--reasoning-budget", 5, "--cache-memory", "32MiB"]
    with Server(model("tiny"), *flags) as server:
        question = [{"role": "user", "content": words(10)}]

        def reasoning(route=CHAT, **fields):
            reply = server.post(route, messages=question, max_tokens=20, temperature=0, **fields)
            if route == CHAT:
                return reply["choices"][0]["message"].get("reasoning_content", "").split()
            return "".join(block.get("thinking", "") for block in reply["content"]).split()

        assert len(reasoning()) == 5 and reasoning("/v1/messages") == reasoning()
        assert len(reasoning(thinking_token_budget=8)) == 8 and len(reasoning(thinking_token_budget=-1)) == 20
        assert (
            reasoning(enable_thinking=False) == reasoning("/v1/messages", thinking={"type": "disabled"}) == []
        )


def test_llama_servers_flags_ask_for_the_llama_backend(parse):
    flags = shlex.split("serve -hf o/m -ngl all --n-cpu-moe 12 -ts 3,1 -ctk q8_0 -ctv q4_0")
    options = engine_options(parse(*flags))
    assert options.asked_backend == ("llama", "--n-gpu-layers was given")
    assert (options.n_gpu_layers, options.n_cpu_moe, options.tensor_split) == (-1, 12, (3, 1))
    assert (options.cache_type_k, options.cache_type_v) == ("q8_0", "q4_0")
    assert [model_name(parse("serve", "-hf", name)) for name in ("o/m", "o/m:Q8_0")] == [
        "o/m:default",
        "o/m:Q8_0",
    ]
    assert engine_options(parse("serve", config="tensor-split = '1,1'\nn-gpu-layers = 0")).n_gpu_layers == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--backend cpu -ngl 5", "n_gpu_layers needs the llama backend"),
        ("-ngl 5 --quantize int8", "quantize has no use with the llama backend"),
        ("--backend llama --kv-dtype int8", "use cache_type_k and cache_type_v"),
        ("-ctk q9", "cache_type_k must be one of f32, f16"),
        ("-ts 0,0", "a share for each GPU"),
        ("-ts 1,nan", "a share for each GPU"),
        ("--n-cpu-moe -2", "from 0 up"),
    ],
)
def test_flags_for_different_backends_do_not_mix(parse, flags, message):
    with pytest.raises(WarmstateError, match=message):
        engine_options(parse("serve", "m", *flags.split()))
