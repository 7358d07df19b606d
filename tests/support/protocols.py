"""These helpers send one Chat Completions conversation on any protocol, and read any reply into one form."""

import json
from dataclasses import dataclass, field

from tests.support import FIXTURES

PROTOCOLS = ("chat", "messages", "responses")
ROUTES = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
_REPORTED = map(json.loads, (FIXTURES / "cases/requests.jsonl").read_text().splitlines())
REPORTED_REQUESTS = {case["name"]: case for case in _REPORTED}
PERSON_SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 10}, "age": {"enum": [1, 2]}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


def send_reported(server, name, **changes):
    case = REPORTED_REQUESTS[name]
    response = server.http.post(case["route"], content=json.dumps(case["body"] | changes))
    assert response.status_code == 200, response.text
    return response.json()


def tool(name, parameters, **rest):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **rest}}


def fields(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def xml_call(name, /, **values):
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def body_for(protocol, messages, tools=()):
    functions = [each["function"] for each in tools]
    if protocol == "chat":
        return {"messages": messages, "tools": list(tools)}
    if protocol == "responses":
        items = [item for message in messages for item in _items(message)]
        return {"input": items, "tools": [{"type": "function", **each} for each in functions]}
    renamed = [{"input_schema" if k == "parameters" else k: v for k, v in each.items()} for each in functions]
    return {"messages": [_blocks(message) for message in messages], "tools": renamed}


def _items(message):
    if message["role"] == "tool":
        yield {
            "type": "function_call_output",
            "call_id": message["tool_call_id"],
            "output": message["content"],
        }
        return
    if reasoning := message.get("reasoning_content"):
        yield {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": reasoning}]}
    if message["content"]:
        yield {"role": message["role"], "content": message["content"]}
    for call in message.get("tool_calls", []):
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def _blocks(message):
    if message["role"] == "tool":
        result = {
            "type": "tool_result",
            "tool_use_id": message["tool_call_id"],
            "content": message["content"],
        }
        return {"role": "user", "content": [result]}
    blocks = []
    if reasoning := message.get("reasoning_content"):
        blocks.append({"type": "thinking", "thinking": reasoning, "signature": ""})
    if message["content"]:
        blocks.append({"type": "text", "text": message["content"]})
    for call in message.get("tool_calls", []):
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    return {"role": message["role"], "content": blocks}


@dataclass
class Answer:
    reasoning: str = ""
    text: str = ""
    arguments: list = field(default_factory=list)  # Each call's are JSON text.
    pieces: int = field(default=0, compare=False)  # The arguments came in this many pieces.

    @property
    def calls(self):
        return [json.loads(each) for each in self.arguments]


def events(server, protocol, **body):
    with server.http.stream("POST", ROUTES[protocol], json=body | {"stream": True}) as response:
        assert response.status_code == 200, response.read()
        return [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]


def answer(server, protocol, streamed, **body):
    if streamed:
        return _from_stream(events(server, protocol, **body))
    whole, said = server.post(ROUTES[protocol], **body), Answer()
    if protocol == "chat":
        message = whole["choices"][0]["message"]
        calls = [call["function"]["arguments"] for call in message.get("tool_calls", [])]
        return Answer(message.get("reasoning_content", ""), message["content"] or "", calls)
    for item in whole["content" if protocol == "messages" else "output"]:
        text = item.get("text") or item.get("thinking") or "".join(p["text"] for p in item.get("content", []))
        if item["type"] in ("thinking", "reasoning"):
            said.reasoning += text
        elif item["type"] in ("text", "message"):
            said.text += text
        else:
            said.arguments.append(item.get("arguments") or json.dumps(item["input"], ensure_ascii=False))
    return said


def _from_stream(stream):
    said = Answer()
    for event in stream:
        assert "error" not in event and event.get("type") != "response.failed", event
        kind, delta = (
            event.get("type"),
            event["choices"][0]["delta"] if "choices" in event else event.get("delta"),
        )
        if kind and isinstance(delta, str):
            delta = {kind: delta}
        delta = delta or {}
        (call,) = delta.get("tool_calls") or [{}]
        opened = event.get("content_block") or (kind == "response.output_item.added" and event["item"]) or {}
        if "id" in call or opened.get("type") in ("tool_use", "function_call"):
            said.arguments.append("")
        said.reasoning += _any(delta, "reasoning_content", "thinking", "response.reasoning_text.delta")
        said.text += _any(delta, "content", "text", "response.output_text.delta")
        piece = _any(delta, "partial_json", "response.function_call_arguments.delta")
        if piece := piece or call.get("function", {}).get("arguments"):
            said.arguments[-1] += piece
            said.pieces += 1
    return said


def _any(delta, *names):
    return "".join(delta.get(name) or "" for name in names)
