"""Ollama's own client, and LangChain's, talk to a real server."""

import json
import math

import ollama
import pytest

from tests.support.protocols import PERSON_SCHEMA, xml_call
from tests.support.servers import words
from warmstate.errors import RequestError
from warmstate.protocols.ollama import read_duration

GREEDY = {"temperature": 0, "num_predict": 8}


def user(text):
    return {"role": "user", "content": text}


def weather(city: str, days: int) -> str:
    """Forecasts the weather."""
    return f"{days} days of sun in {city}"


def test_a_chat_and_a_prompt_get_what_openais_routes_give(server):
    client, text = ollama.Client(server.url), words(30)
    messages = [{"role": "system", "content": "Be brief."}, user(text)]
    expected = server.chat(messages)
    options = GREEDY | {"num_ctx": 4096, "mirostat": 0}
    whole = client.chat("any", messages, think=False, options=options, logprobs=True, top_logprobs=2)
    assert whole.message.content == expected["choices"][0]["message"]["content"]
    assert (whole.done_reason, whole.eval_count, len(whole.logprobs[0].top_logprobs)) == ("length", 8, 2)
    assert whole.prompt_eval_count == expected["usage"]["prompt_tokens"]
    assert whole.total_duration > whole.eval_duration > 0
    pieces = list(client.generate("any", text, system="Be brief.", think=False, options=GREEDY, stream=True))
    assert "".join(each.response for each in pieces) == whole.message.content
    assert [each.done for each in pieces] == [False] * (len(pieces) - 1) + [True]
    raw = client.generate("any", text, raw=True, options=GREEDY).response
    assert raw == server.complete(text, max_tokens=8)["choices"][0]["text"]


def test_a_request_streams_lines_by_default_and_obeys_its_format(server):
    body = {"messages": [user("Who?")], "format": PERSON_SCHEMA, "options": {"num_predict": -2, "seed": 1}}
    response = server.http.post("/api/chat", json=body)
    assert response.headers["content-type"] == "application/x-ndjson"
    text = "".join(json.loads(line)["message"]["content"] for line in response.text.splitlines())
    assert set(json.loads(text)) == {"name", "age"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_with_thinking_reuses_its_first_turn(reciter, stream):
    calls = "\n".join(xml_call("weather", city=city, days=2) for city in ("Oslo", "Rome"))
    messages = [user(reciter.script(f"I will ask.\n</think>\n\n{calls}", "", "Good.\n</think>\n\nSunny."))]

    def ask():
        answer = ollama.Client(reciter.url).chat("any", messages, tools=[weather], think=True, stream=stream)
        pieces = list(answer) if stream else [answer]
        joined = {
            name: "".join(each.message[name] or "" for each in pieces if name in each.message)
            for name in ("content", "thinking")
        }
        found = [call for each in pieces for call in each.message.tool_calls or ()]
        return pieces[-1], {"role": "assistant", **joined, "tool_calls": found}

    first, said = ask()
    assert (said["thinking"], first.done_reason) == ("I will ask.", "stop")
    messages.append(said)
    for call in said["tool_calls"]:
        messages.append(
            {"role": "tool", "tool_name": call.function.name, "content": weather(**call.function.arguments)}
        )
    assert messages[-1]["content"] == "2 days of sun in Rome" and ask()[1]["content"] == "Sunny."
    assert reciter.cache()["recent"][0]["restored_tokens"] >= first.prompt_eval_count


@pytest.mark.slow
def test_langchain_calls_a_tool_and_gets_structured_output(reciter):
    from langchain_ollama import ChatOllama

    model = ChatOllama(
        model=reciter.cache()["model"], base_url=reciter.url, validate_model_on_init=True, reasoning=True
    )
    call = xml_call("weather", city="Oslo", days=2)
    messages = [user(reciter.script(f"I will ask.\n</think>\n\n{call}", "Good.\n</think>\n\nSunny."))]
    said = model.bind_tools([weather]).invoke(messages)
    (found,) = said.tool_calls
    assert found["args"] == {"city": "Oslo", "days": 2}
    assert said.additional_kwargs["reasoning_content"] == "I will ask."
    result = {"role": "tool", "tool_call_id": found["id"], "content": weather(**found["args"])}
    assert model.bind_tools([weather]).invoke([*messages, said, result]).content == "Sunny."
    person = model.with_structured_output(PERSON_SCHEMA | {"title": "person"})
    assert person.invoke(reciter.script('Ann.\n</think>\n\n{"name": "Ann", "age": 2}')) == {
        "name": "Ann",
        "age": 2,
    }


def test_the_model_is_described_and_cannot_be_managed(server):
    client = ollama.Client(server.url)
    (listed,), (running,) = client.list().models, client.ps().models
    shown = client.show("any")
    assert listed.model == running.model and running.context_length == 20000 and listed.size > 1 << 20
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 20000
    assert server.http.get("/api/version").json()["version"].count(".") == 2
    for manage in (client.pull, client.push, client.delete, client.create):
        with pytest.raises(ollama.ResponseError, match="warmstate serve"):
            manage("other")
    with pytest.raises(ollama.ResponseError, match=r"^template is not supported"):
        client.generate("any", "Hello", template="{{ .Prompt }}")
    assert client.chat("any", []).done_reason == "load"


def test_durations_are_read_as_ollama_reads_them():
    durations = {300: 300, 0.5: 0.5, "90": 90, "1h30m": 5400, "250ms": 0.25, "0": 0, "0s": 0, "-0": 0}
    durations |= dict.fromkeys((-1, "-1", "-1m"), math.inf)
    assert {given: read_duration(given) for given in durations} == durations
    for given in ("soon", "", "5 m", "1d", True, [5], "nan"):
        with pytest.raises(RequestError, match="keep_alive"):
            read_duration(given)
