"""An adapter reads and writes its protocol with no server around it."""

import json

import pytest

from warmstate.frontend.generation import Defaults
from warmstate.frontend.tokenizer import Tokenizer
from warmstate.protocols.adapter import Context
from warmstate.protocols.anthropic import Messages
from warmstate.protocols.chat_completions import ChatCompletions
from warmstate.protocols.completions import TextCompletions
from warmstate.protocols.responses import Responses

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def context(model):
    return Context("name", Tokenizer(model("tiny")), "", False, 100, Defaults())


def test_a_chat_is_kept_alive_with_an_event_and_a_raw_prompt_with_a_comment(context):
    def event(adapter):
        return json.loads(adapter.keep_alive().partition("data: ")[2])

    assert event(ChatCompletions({"messages": CHAT}, context))["choices"][0]["delta"] == {}
    assert event(Responses({"input": CHAT}, context))["type"] == "response.in_progress"
    assert Messages({"messages": CHAT}, context).keep_alive() == 'event: ping\ndata: {"type":"ping"}\n\n'
    assert TextCompletions({"prompt": "Hi"}, context).keep_alive() == ": keep-alive\n\n"
