"""Images reach a real server on each protocol, through the vendors' clients."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import ollama
import openai
import pytest

from tests.support.costly import claiming
from tests.support.protocols import PROTOCOLS, ROUTES, body_for, send_reported
from tests.support.servers import NO_THINKING, Server, cached, run_cli, wait_until, words
from tests.support.weights.vision_model import base64_of, data_url, file_of, image_part, picture, user

SHOT, OTHER = picture(320, 200), picture(96, 160)
ASKED = [user("Compare", SHOT, OTHER, "please.")]
FLAGS = ["--cache-memory", "64MiB", "--max-model-len", 4000, "--no-prewarm"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return tmp_path_factory.mktemp("image-server")


@pytest.fixture(scope="module")
def seeing(model, files):
    """This server's cache folder has been warmed."""
    folder, flags = model("vision"), [*FLAGS, "--cache-dir", files / "cache"]
    (files / "saved.jsonl").write_text(json.dumps({"messages": ASKED, "cache_salt": "warm"} | NO_THINKING))
    warmed = run_cli("warm", folder, files / "saved.jsonl", *flags)
    assert warmed.returncode == 0, warmed.stderr
    with Server(folder, *flags, "--record", files / "trace.jsonl") as running:
        yield running


def block(image):
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": base64_of(image)},
    }


def ask_each(server, chat, messages, responses):
    """The same conversation is the same prompt on all three, so the later ones reuse the whole of it."""
    first = server.openai.chat.completions.create(
        model="m", messages=chat, max_tokens=5, temperature=0, extra_body=NO_THINKING
    )
    text, length = first.choices[0].message.content, first.usage.prompt_tokens
    with server.anthropic.messages.stream(
        model="m", messages=messages, max_tokens=5, extra_body={"temperature": 0}
    ) as stream:
        second = stream.get_final_message()
    assert (second.content[0].text, second.usage.cache_read_input_tokens) == (text, length - 1)
    assert server.anthropic.messages.count_tokens(model="m", messages=messages).input_tokens == length
    assert server.post("/tokenize", messages=chat, **NO_THINKING)["count"] == length
    third = server.openai.responses.create(
        model="m", input=responses, max_output_tokens=5, temperature=0, extra_body=NO_THINKING
    )
    assert (third.output_text, third.usage.input_tokens_details.cached_tokens) == (text, length - 1)
    return length


def test_images_in_a_user_message(seeing):
    texts = [{"type": "text", "text": each} for each in ("Compare", "please.")]
    items = [{"type": "input_image", "image_url": data_url(each), "detail": "auto"} for each in (SHOT, OTHER)]
    inputs = [each | {"type": "input_text"} for each in texts]
    length = ask_each(
        seeing,
        ASKED,
        [{"role": "user", "content": [texts[0], block(SHOT), block(OTHER), texts[1]]}],
        [{"role": "user", "content": [inputs[0], *items, inputs[1]]}],
    )
    assert 60 + 15 < length < 60 + 15 + 25


def test_an_image_in_a_tool_result(seeing):
    question = {"role": "user", "content": "What is on the screen?"}
    function = {"name": "screenshot", "arguments": "{}"}
    marked = block(SHOT) | {"cache_control": {"type": "ephemeral"}}
    length = ask_each(
        seeing,
        [
            question,
            {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": "a", "content": [image_part(SHOT)]},
        ],
        [
            question,
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "a", "name": "screenshot", "input": {}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [marked]}]},
        ],
        [
            question,
            {"type": "function_call", "call_id": "a", **function},
            {
                "type": "function_call_output",
                "call_id": "a",
                "output": [{"type": "input_image", "image_url": data_url(SHOT)}],
            },
        ],
    )
    assert length > 60 + 25


def test_warm_record_and_the_status_routes(seeing, files):
    response = seeing.chat(ASKED, cache_salt="warm", n=2)
    assert response["warmstate"]["tier"] == "disk" and cached(response) > 75
    length = response["usage"]["prompt_tokens"]
    wait_until(lambda: f'"input_length": {length}' in (files / "trace.jsonl").read_text())
    assert any(branch["end"] >= length - 8 for branch in seeing.cache()["tree"])
    assert 'event="encoded_images"' in seeing.http.get("/metrics").text


def test_a_url_gets_a_400_that_says_so(seeing):
    url = f"{seeing.url}/health"
    with pytest.raises(openai.BadRequestError, match=r"messages\[0\].content\[0\].*inline.*URLs"):
        seeing.openai.chat.completions.create(
            model="m",
            messages=[{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}],
        )
    with pytest.raises(anthropic.BadRequestError, match="URLs"):
        content = [{"type": "image", "source": {"type": "url", "url": url}}]
        seeing.anthropic.messages.count_tokens(model="m", messages=[{"role": "user", "content": content}])


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (user(file_of(SHOT)[:5000]), "damaged"),
        (user(b"<svg/>"), "not an image"),
        (user(claiming(60000, 60000)), "pixels"),
        (user(*[file_of(picture(2, 2))] * 601), "at most 600 images"),
        (user(claiming(4000, 4000)), "images alone take 4096 tokens"),  # It is refused undecoded.
        (user(OTHER) | {"role": "system"}, "outside user messages and tool results"),
    ],
    ids=["cut", "svg", "bomb", "many", "long", "system"],
)
def test_what_is_refused_in_a_new_message(seeing, message, cause):
    response = seeing.http.post("/v1/chat/completions", json={"messages": [message]})
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


UNREADABLE = [
    image_part(file_of(SHOT)[:5000]),
    image_part(b"<svg/>"),
    image_part(claiming(60000, 60000)),
    image_part(claiming(4000, 4000)),  # This takes more tokens than the context holds.
    {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}},
    {"type": "image", "source": {"type": "base64", "data": "?"}},
]


def tool_loop(*parts):
    call = {"id": "a", "type": "function", "function": {"name": "screenshot", "arguments": "{}"}}
    return [
        {"role": "user", "content": words(10)},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": list(parts)},
    ]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_no_image_in_a_tool_result_ends_a_conversation_and_later_turns_hit(seeing, server, protocol):
    for running in (seeing, server):
        loop = tool_loop(*UNREADABLE[:3], image_part(OTHER), *UNREADABLE[3:])
        first, second = (
            running.post(ROUTES[protocol], **body_for(protocol, each), max_tokens=1, **NO_THINKING)[
                "warmstate"
            ]
            for each in (loop, [*loop, *tool_loop(image_part(SHOT))[1:]])
        )
        assert second["matched_tokens"] >= first["prompt_tokens"] - 8 and second["restored_tokens"] > 100
        assert len(first["unread_images"]) == len(UNREADABLE) + (running is server)


def test_each_image_that_cannot_be_shown_leaves_a_note(seeing, server):
    def shown(running, messages):
        length = running.chat(messages, max_tokens=0)["usage"]["prompt_tokens"]
        assert running.post("/tokenize", messages=messages, **NO_THINKING)["count"] == length
        text = running.post("/apply-template", messages=messages)["prompt"]
        return text.count("[An image was here"), text.count("<|image_pad|>")

    parts = [*UNREADABLE, image_part(OTHER), {"type": "text", "text": "So.", "cache_control": {}}]
    earlier = [{"role": "user", "content": parts}, user("Well?")]
    after_result = [*tool_loop("ok"), {"role": "user", "content": parts}]
    for messages in (tool_loop(*parts), earlier, after_result):
        assert (shown(seeing, messages), shown(server, messages)) == ((6, 1), (7, 0))
    assert shown(seeing, [user("Draw."), user(OTHER) | {"role": "assistant"}, user("Well?")]) == (1, 0)
    crowded = seeing.post("/apply-template", messages=tool_loop(*[image_part(picture(2, 2))] * 602))["prompt"]
    assert (crowded.count("<|image_pad|>"), crowded.count("[An image was here")) == (600, 2)
    send_reported(seeing, "an SVG in an earlier tool result")


@pytest.mark.slow
def test_a_worker_that_dies_while_it_encodes_is_replaced(seeing):
    messages = [user(picture(1280, 1280))]
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(seeing.chat, messages, logprobs=True)
        wait_until(lambda: seeing.cache()["running"])
        seeing.children[0].kill()
        assert (
            answer.result()["choices"] == seeing.chat(messages, logprobs=True, cache_salt="cold")["choices"]
        )
    assert seeing.cache()["counts"]["worker_restarts"] == 1


def test_ollamas_client_sends_images_with_a_chat_or_a_prompt(seeing):
    expected = seeing.chat([user(SHOT, "Describe it.")])
    client, images = ollama.Client(seeing.url), [base64_of(SHOT)]
    options = {"think": False, "options": {"temperature": 0, "num_predict": 8}}
    chat = client.chat("any", [{"role": "user", "content": "Describe it.", "images": images}], **options)
    prompt = client.generate("any", "Describe it.", images=images, **options)
    assert chat.message.content == prompt.response == expected["choices"][0]["message"]["content"]
    assert chat.prompt_eval_count == expected["usage"]["prompt_tokens"]
    assert "vision" in client.show("any").capabilities
