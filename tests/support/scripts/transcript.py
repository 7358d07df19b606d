"""Sends every turn of a recorded conversation to a real server, on each protocol.

    python -m tests.support.scripts.transcript MODEL TRANSCRIPT TEMPLATE...

TRANSCRIPT's first line holds `messages` in Chat Completions form. Each turn is computed, and gets one token.
"""

import json
import sys
from pathlib import Path

from tests.support.protocols import PROTOCOLS, ROUTES, body_for, tool
from tests.support.servers import Server


def play(server, protocol, messages):
    """Returns the number of turns, their prompt tokens, and how many of those were cached."""
    names = sorted({call["function"]["name"] for each in messages for call in each.get("tool_calls", [])})
    tools, reports = [tool(name, {"type": "object"}) for name in names], []
    for end, message in enumerate(messages):
        if message["role"] == "assistant" and messages[end - 1]["role"] != "assistant":
            body = body_for(protocol, messages[:end], tools) | {"max_tokens": 1, "enable_thinking": True}
            reports.append(server.post(ROUTES[protocol], **body)["warmstate"])
    return len(reports), *(
        sum(each[name] for each in reports) for name in ("prompt_tokens", "restored_tokens")
    )


if __name__ == "__main__":
    model, transcript, *templates = sys.argv[1:]
    recorded = json.loads(Path(transcript).read_text().partition("\n")[0])["messages"]
    for template in templates:
        with Server(model, "--chat-template", template, "--no-prewarm", "--cache-memory", "1GiB") as running:
            for name in PROTOCOLS:
                turns, prompt, reused = play(running, name, recorded)
                print(
                    f"{Path(template).stem} {name}: {turns} turns, {reused} of {prompt} tokens cached",
                    flush=True,
                )
