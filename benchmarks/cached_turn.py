"""The CPU time of a cached turn behind ten times the history, in a real server, as a ratio in one run.

python -m benchmarks.cached_turn [--chat-template FILE]

A turn's time includes its prewarms. Attention must read the whole history for each new token, whatever the
cache does, so the default model is a tiny one with a single narrow attention head.
"""

import argparse
import contextlib
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import psutil
import transformers

from tests.support.models import END_OF_TURN, attention, delta, save_random_model
from tests.support.protocols import fields, tool
from tests.support.servers import Server, computed, words

TOOLS = [
    tool(
        f"read{number}",
        fields(part={"enum": ["head", "tail"]}) | {"additionalProperties": False},
        strict=True,
    )
    for number in range(20)
]
PREWARM_SECONDS = 0.15  # A turn's prewarms have ended by then. Asking the server would cost it time.


def make_narrow_model(folder):
    settings = delta(attention(4, 64, 128, 1, 1, 16), 2, 4, 32, sections=False)
    sizes = {"vocab_size": 49216, "max_position_embeddings": 262144, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model("qwen3_5_text", **sizes | settings, eos_token_id=END_OF_TURN)
    save_random_model(config, folder)
    return folder


class Chat:
    def __init__(self, server, message_tokens):
        self._server, self._message_tokens = server, message_tokens
        self.messages = [{"role": "system", "content": words(50)}, {"role": "user", "content": words(20)}]

    def grow(self, tokens):
        for _ in range(tokens // (2 * self._message_tokens)):
            self.add(self.invented_reply(), words(self._message_tokens))

    def invented_reply(self):
        return {"role": "assistant", "content": words(self._message_tokens)}

    def add(self, reply, text):
        self.messages += [reply, {"role": "user", "content": text}]

    def send(self):
        return self._server.chat(self.messages)

    def take_turn(self):
        response = self.send()
        self.add(response["choices"][0]["message"], words(20))
        return response


class ToolLoop(Chat):
    def invented_reply(self):
        function = {"name": "read0", "arguments": '{"part": "head"}'}
        call = {"id": f"call{len(self.messages)}", "type": "function", "function": function}
        return {"role": "assistant", "content": words(self._message_tokens), "tool_calls": [call]}

    def add(self, reply, text):
        self.messages += [
            reply,
            {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": text},
        ]

    def send(self):
        forced = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
        return self._server.chat(self.messages, max_tokens=64, **forced)


def cpu_seconds(server):
    """Returns the time of the server's process, and that of the worker and its other children."""
    own, *others = (
        sum(each.cpu_times()[:2]) for each in [psutil.Process(server.process.pid), *server.children]
    )
    return np.array([own, sum(others)])


def milliseconds_a_turn(server, conversation, tokens, turns):
    conversation.grow(tokens)
    for _ in range(2):
        conversation.take_turn()
        time.sleep(PREWARM_SECONDS)
        while server.cache()["pending_prewarms"]:  # A tool loop's first prewarm computes all of it again.
            time.sleep(1)
        server.settle()
    before = cpu_seconds(server)
    for _ in range(turns):
        assert computed(conversation.take_turn()) < 200
        time.sleep(PREWARM_SECONDS)
    spent = 1000 * (cpu_seconds(server) - before) / turns
    server.http.delete("/v1/cache")
    return spent


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model")
    parser.add_argument("--chat-template")
    parser.add_argument("--tokens", type=int, default=10000, help="the shorter history")
    parser.add_argument("--message-tokens", type=int, nargs="+", default=[250, 50])
    parser.add_argument("--turns", type=int, default=20)
    arguments = parser.parse_args()
    flags = ["--threads", "1", "--cache-memory", "2GiB"]
    flags += ["--chat-template", arguments.chat_template] if arguments.chat_template else []
    with contextlib.ExitStack() as stack:
        model = arguments.model or make_narrow_model(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        server = stack.enter_context(Server(model, *flags))
        for kind, size in product((Chat, ToolLoop), arguments.message_tokens):
            short, long = (
                milliseconds_a_turn(server, kind(server, size), tokens, arguments.turns)
                for tokens in (arguments.tokens, 10 * arguments.tokens)
            )
            print(
                f"{kind.__name__}, messages of {size} tokens: {long.sum() / short.sum():.1f} times the CPU "
                f"(server {short[0]:.0f} to {long[0]:.0f} ms, worker {short[1]:.0f} to {long[1]:.0f} ms)",
                flush=True,
            )


if __name__ == "__main__":
    main()
