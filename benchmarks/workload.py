"""The request patterns of agents and chats, played to any server with the OpenAI protocol."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.support.servers import NO_THINKING, WORDS


class Turn(NamedTuple):
    computed_tokens: int
    wait_seconds: float  # for the first token


class Player:
    """With the same seed, every server gets the same text, but for its own replies."""

    def __init__(self, client, seed):
        self.turns = []
        self._client = client
        self._random = random.Random(seed)

    def text(self, tokens):
        return " ".join(self._random.choices(WORDS.split(), k=tokens))

    def message(self, role, tokens):
        return {"role": role, "content": self.text(tokens)}

    def pause(self):
        """While the user reads."""
        time.sleep(2)

    def ask(self, messages, reply_tokens=8, counted=True, **options):
        started = time.perf_counter()
        first_token = None
        reply = ""
        for chunk in self._client.chat.completions.create(
            model="local",
            messages=messages,
            max_tokens=reply_tokens,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            extra_body=NO_THINKING,
            **options,
        ):
            if chunk.choices and chunk.choices[0].delta.content:
                first_token = first_token or time.perf_counter()
                reply += chunk.choices[0].delta.content
        if counted:
            computed = chunk.usage.prompt_tokens - chunk.usage.prompt_tokens_details.cached_tokens
            self.turns.append(Turn(computed, (first_token or time.perf_counter()) - started))
        return {"role": "assistant", "content": reply}


def chat(player):
    """Short questions and long replies, which the template writes differently once they are history."""
    history = [player.message("system", 500)]
    for turn in range(5):
        history.append(player.message("user", 24))
        history.append(player.ask(history, reply_tokens=160, counted=turn > 0))
        player.pause()


def document(player):
    """A new question each time, in one message with the document."""
    text = player.text(2000)
    for number in range(4):
        player.ask([{"role": "user", "content": f"{text}\n\n{player.text(20)}"}], counted=number > 0)


def burst(player):
    """Four sub-agents start at once, on a system prompt that the server has never seen."""
    system = player.message("system", 1200)
    conversations = [[system, player.message("user", 30)] for _ in range(4)]
    with ThreadPoolExecutor(len(conversations)) as pool:
        list(pool.map(player.ask, conversations))


def shared_system(player):
    """Four users, one after another, behind one system prompt."""
    system = player.message("system", 1500)
    for user in range(4):
        player.ask([system, player.message("user", 40)], counted=user > 0)


def edit(player):
    """The last reply is asked for again. Then the third question is rewritten, and the second."""
    history = [player.message("system", 300)]
    for _ in range(4):
        history.append(player.message("user", 300))
        history.append(player.ask(history, counted=False))
    player.ask(history[:-1])
    player.ask([*history[:5], player.message("user", 30)])
    player.ask([*history[:3], player.message("user", 30)])


def pruned_tool_result(player):
    """A tool loop, after which the client blanks an old result to save context."""
    history = [player.message("system", 400), player.message("user", 40)]
    for step in range(6):
        function = {"name": "read", "arguments": json.dumps({"path": player.text(2)})}
        call = {"id": f"call_{step}", "type": "function", "function": function}
        history.append({"role": "assistant", "content": "", "tool_calls": [call]})
        history.append(player.message("tool", 300) | {"tool_call_id": call["id"]})
        player.ask(history, counted=False)
    history[-3]["content"] = "[cleared]"
    player.ask(history)


def side_requests(player):
    """Requests for a title and tags come between the turns of a long conversation."""
    history = [player.message("system", 1500)]
    for turn in range(3):
        history.append(player.message("user", 24))
        history.append(player.ask(history, counted=turn > 0))
        for _ in range(3):
            player.ask([player.message("user", 60)], counted=False)


def recorded(player, conversations, tools):
    """Every turn of some recorded conversations, but the very first."""
    prompts = [
        messages[:end]
        for messages in conversations
        for end, message in enumerate(messages)
        if message["role"] == "assistant"
    ]
    options = {"tools": tools} if tools else {}
    for number, prompt in enumerate(prompts):
        player.ask(prompt, reply_tokens=1, counted=number > 0, **options)


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (chat, document, burst, shared_system, edit, pruned_tool_result, side_requests)
}
