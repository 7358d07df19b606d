"""How the time to prepare a request grows: ten times the messages, parts or tools, as a ratio in one run.

python -m benchmarks.scaling MODEL
"""

import argparse
import json
import statistics
import time
from functools import partial

from tests.support.protocols import PROTOCOLS, ROUTES, body_for, fields, tool
from tests.support.servers import words
from warmstate.api.options import EngineOptions
from warmstate.core.backend_choice import find_model
from warmstate.core.client import CoreClient
from warmstate.frontend.frontend import Frontend
from warmstate.frontend.output.processor import OutputProcessor
from warmstate.protocols.adapter import Context
from warmstate.server.app import ADAPTERS
from warmstate.server.http.guards import parse_body

QUESTION = {"role": "user", "content": "What now?"}
SCHEMA = fields(path={"type": "string"}, lines={"type": "integer"})


def turns(protocol, count):
    roles = ("user", "assistant")
    messages = [{"role": roles[number % 2], "content": words(8)} for number in range(count)]
    return body_for(protocol, [*messages, QUESTION])


def tool_loop(protocol, count):
    messages = [QUESTION]
    for number in range(count // 2):
        function = {"name": "read", "arguments": json.dumps({"path": words(1), "lines": number})}
        call = {"id": f"call{number}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": words(8)})
    return body_for(protocol, messages, [tool("read", SCHEMA)])


def parts(protocol, count):
    kind, field = ("input_text", "input") if protocol == "responses" else ("text", "messages")
    return {field: [{"role": "user", "content": [{"type": kind, "text": words(8)} for _ in range(count)]}]}


def tools(protocol, count, **options):
    return body_for(protocol, [QUESTION], [tool(f"read{n}", SCHEMA, **options) for n in range(count)])


SHAPES = {
    "turns": (turns, 200),
    "messages of a tool loop": (tool_loop, 200),
    "parts": (parts, 200),
    "tools": (tools, 50),
    "strict tools": (partial(tools, strict=True), 50),
}


def seconds_to_prepare(frontend, protocol, body):
    """From the body's bytes to a request that the scheduler could take."""
    data = json.dumps(body | {"max_tokens": 1, "cache_prompt": False}).encode()
    bundle = frontend.bundle
    context = Context("model", bundle.tokenizer, "", False, frontend.limits.max_model_len, frontend.defaults)
    started = time.perf_counter()
    adapter = ADAPTERS[ROUTES[protocol]](parse_body(data), context)
    OutputProcessor(frontend.prepare(adapter.generations[0]).request, bundle).allowed()
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--chat-template")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    options = EngineOptions(chat_template=arguments.chat_template)
    client = CoreClient(find_model(arguments.model, options), options)
    frontend = Frontend(client, client.bundle, options)
    client.close()
    for name, (make, count) in SHAPES.items():
        for protocol in PROTOCOLS:
            timed = partial(seconds_to_prepare, frontend, protocol)
            ratios = []
            for _ in range(arguments.rounds):
                # Ten small ones take as long as the large one, so both meet as much of the machine's noise.
                few = statistics.mean(timed(make(protocol, count)) for _ in range(10))
                ratios.append(timed(make(protocol, 10 * count)) / few)
            print(f"{10 * count} {name}, {protocol}: {statistics.median(ratios):.1f} times {count}")


if __name__ == "__main__":
    main()
