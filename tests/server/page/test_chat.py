"""The page's chat loses no text, whatever fails."""

import contextlib
import re

import pytest
from playwright.sync_api import expect

from tests.server.page.actions import ATTACK, QUESTIONS, ends, finished, reuse, send
from tests.support.servers import Server, words

pytestmark = pytest.mark.slow

ALTERNATING = """{%- for message in messages -%}
{%- if (message.role == "user") != (loop.index0 % 2 == 0) -%}
{{ raise_exception("roles must alternate") }}{% endif -%}
<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
CODE = 'if a < b:\n    print("<b>")\n'
MARKDOWN = f"""# Title

Some *stress*, [a link](https://site.test/), [none](javascript:alert(1)) and ![no image](https://site.test/a.png).

| a | b |
|--:|---|
| 1 | <script>alert(1)</script> |

```python
{CODE}```"""


def set_limit(page, tokens):
    page.get_by_text("Settings").click()
    page.get_by_label("Most tokens").fill(str(tokens))
    page.get_by_text("Settings").click()


def sent_chats(page):
    """Returns a list that gets the messages of each request that the page sends."""
    chats = []
    page.on("request", lambda each: each.method == "POST" and chats.append(each.post_data_json["messages"]))
    return chats


@contextlib.contextmanager
def no_first_token(page):
    """The page's requests get no answer meanwhile, as behind a long queue."""
    page.route("**/chat/completions", lambda route: None)
    yield
    page.unroute_all(behavior="ignoreErrors")


def test_a_chat_is_held_edited_and_stopped_and_its_fork_shows(model, visit):
    flags = ["--temp", 0, "-n", 60, "--cache-memory", "512MiB", "--no-prewarm", "--api-key", "secret"]
    with Server(model("talking"), *flags, key="secret") as server:
        page = visit(server, "secret")
        prompts = [0]
        for number, question in enumerate(QUESTIONS, 1):
            send(page, question)
            reused, total = reuse(finished(page, number))
            assert prompts[-1] <= reused < total
            prompts.append(total)
        assert "data" in page.locator(".answer").first.inner_text()
        expect(page.locator(".branch")).to_have_count(1)

        page.get_by_role("button", name="Edit").nth(1).press("Enter")
        page.get_by_label("Edited message").fill("What is a kernel? Answer in one sentence.")
        page.keyboard.press("Enter")
        edited = finished(page, 2)
        assert prompts[1] < reuse(edited)[0] < prompts[2] and "diverged in message 2" in edited.inner_text()
        expect(edited.locator("h3").first).to_have_text("You, message 2")
        answer = edited.locator(".answer").inner_text()
        page.get_by_role("button", name="Regenerate").press("Enter")
        expect(page.locator(".turn").last).to_contain_text("everything was reused")
        assert finished(page, 2).locator(".answer").inner_text() == answer

        page.get_by_text("Settings").press("Enter")
        page.get_by_label("Most tokens").fill("5000")
        send(page, "Write a very long story about a lighthouse.")
        expect(page.locator("#running")).to_contain_text("Writing: generated")
        page.get_by_role("button", name="Stop").click()
        stopped = finished(page, 3)
        assert "Stopped." in stopped.inner_text() and stopped.locator(".answer").inner_text()
        expect(page.locator("#recent button").first).to_contain_text("Cancelled: its client closed")
        expect(page.locator("#running button")).to_have_count(0)

        expect(page.locator(".branch")).to_have_count(3)
        backbone, newer, older = ends(page, ".branch")
        assert newer[0] == older[0] == pytest.approx(backbone[1], abs=0.01) and older[1][1] > newer[1][1]
        assert [end[1] for _, end in ends(page, ".path")] == pytest.approx([backbone[1][1], newer[1][1]])
        page.locator("#recent button").nth(3).press("Enter")  # This is the third turn, before the edit.
        expect(page.locator("#recent button").nth(3)).to_have_attribute("aria-pressed", "true")
        assert ends(page, ".path") == [backbone, older]
        expect(page.locator("#recent button").nth(3)).to_be_focused()

        said = page.locator("#turns").inner_text()
        page.reload()
        expect(page.locator("#turns")).to_have_text(said, use_inner_text=True)


def test_thinking_is_folded_and_text_stays_text_on_a_dark_phone(reciter, visit):
    page = visit(reciter, viewport={"width": 360, "height": 700}, color_scheme="dark")
    reciter.complete(words(20), user=ATTACK)
    reciter.http.post("/v1/chat/completions", json={"messages": [{"role": ATTACK}]})
    send(page, ATTACK + "x" * 200 + reciter.script(f"I wonder {ATTACK}\n</think>\n\n{ATTACK}\n  **two**"))
    turn = finished(page, 1)
    assert turn.locator(".answer").inner_text() == f"{ATTACK}\ntwo"
    expect(turn.get_by_text("I wonder")).to_be_hidden()
    turn.get_by_text("Thinking").press("Enter")
    expect(turn.get_by_text(f"I wonder {ATTACK}")).to_be_visible()
    expect(page.locator("#recent button", has_text=ATTACK)).to_have_count(2)
    assert page.locator("img").count() == 0
    expect(page.locator(".prewarmed").first).to_be_attached()  # The next turn will leave the thinking out.
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    ground = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", ground))) < 50


def test_a_message_that_got_no_reply_goes_back_to_the_box_and_is_not_sent_again(server, visit):
    page = visit(server)
    set_limit(page, 3)
    chats, box, too_long = sent_chats(page), page.locator("#message"), words(20_001)
    send(page, too_long)
    expect(page.locator("#notice")).to_contain_text("the prompt is too long")
    expect(box).to_have_value(too_long)
    with no_first_token(page):
        send(page, "Never mind.")
        box.fill("I typed on.")
        page.get_by_role("button", name="Stop").click()
        expect(box).to_have_value("Never mind.\n\nI typed on.")
    expect(page.locator(".turn")).to_have_count(0)
    send(page, "Hi")
    expect(finished(page, 1)).to_contain_text("Cut at its limit.")
    assert chats[-1] == [{"role": "user", "content": "Hi"}]


def test_the_chat_outlasts_an_outage_and_a_new_key(model, visit):
    flags = [model("tiny"), "-n", 5, "--cache-memory", "32MiB", "--reasoning", "off"]
    with Server(*flags) as server:
        page = visit(server)
        for number in (1, 2):
            send(page, QUESTIONS[number])
            finished(page, number)
        answers = page.locator(".answer").all_inner_texts()
    expect(page.locator("#problem")).to_contain_text(re.compile("cannot be reached.* figures are stale"))
    expect(page.locator("#cache")).to_have_class("stale")
    page.get_by_role("button", name="Regenerate").click()
    expect(page.locator("#notice")).to_contain_text(re.compile("cannot be reached.* The chat is unchanged"))
    page.get_by_role("button", name="Edit").first.click()
    page.get_by_label("Edited message").fill("Another question")
    page.keyboard.press("Enter")
    finished(page, 2)
    expect(page.get_by_label("Edited message")).to_have_value("Another question")
    assert all(answers) and page.locator(".answer").all_inner_texts() == answers

    with Server(*flags, "--api-key", "sécret", port=server.port):
        expect(page.locator("#problem")).to_contain_text("needs an API key")
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#problem")).to_contain_text("That API key is wrong")
        page.get_by_label("API key").fill("sécret")
        page.keyboard.press("Enter")
        expect(page.locator("#problem")).to_be_empty()
        expect(page.get_by_label("API key")).to_be_hidden()
        page.get_by_role("button", name="Save").click()
        expect(finished(page, 1)).to_contain_text("Another question")
        page.get_by_role("button", name="Undo").click()
        finished(page, 2)
        assert page.locator(".answer").all_inner_texts() == answers


def test_a_double_click_acts_once_and_stop_is_in_view_on_a_small_phone(server, visit):
    page = visit(server, viewport={"width": 375, "height": 553})
    chats = sent_chats(page)
    page.get_by_text("Settings").click()
    page.locator("#message").fill(words(400))
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator(".turn")).to_contain_text(re.compile(r"generated \d\d"))
    page.evaluate("scrollTo(0, 0)")
    expect(page.locator("#stop")).to_be_in_viewport(ratio=1)
    page.locator("#message").fill("The next one")
    page.get_by_role("button", name="Stop").dblclick()
    expect(finished(page, 1)).to_contain_text("Stopped.")
    expect(page.locator("#message")).to_have_value("The next one")
    assert len(chats) == 1

    page.get_by_role("button", name="New chat").dblclick()
    expect(page.locator(".turn")).to_have_count(0)
    page.get_by_role("button", name="Undo").dblclick()
    expect(finished(page, 1)).to_contain_text("Stopped.")


def test_five_megabytes_are_refused_and_the_stored_chat_stays(server, visit):
    page = visit(server, permissions=["clipboard-read", "clipboard-write"])
    set_limit(page, 3)
    chats = sent_chats(page)
    send(page, "Hello")
    finished(page, 1)
    page.evaluate("navigator.clipboard.writeText('word '.repeat(1_100_000))")
    page.locator("#message").press("Control+V")
    expect(page.locator("#notice")).to_contain_text("too long: a message may have 1,000,000 characters")
    expect(page.locator("#message")).to_have_value("")
    # A text that is dropped into the box gets past that check. Hiding the box saves laying it out.
    page.locator("#message").evaluate("box => { box.hidden = true; box.value = 'word '.repeat(1_100_000) }")
    page.get_by_role("button", name="Send").click()
    page.reload()
    expect(finished(page, 1)).to_contain_text("Hello")
    assert len(chats) == 1


def test_a_full_context_goes_on_without_its_oldest_messages_and_roles_alternate(model, visit, tmp_path):
    (template := tmp_path / "template.jinja").write_text(ALTERNATING)
    with Server(model("tiny"), "--chat-template-file", template, "-c", 1000, "-n", 5) as server:
        page = visit(server)
        chats = sent_chats(page)
        texts = [words(length) for length in (200, 200, 200, 200, 800)]
        for number, text in enumerate(texts[:4], 1):
            with no_first_token(page):
                send(page, "This one is stopped.")
                page.keyboard.press("Escape")
                finished(page, number - 1)
            send(page, text)
            finished(page, number)
        for text, turns in ((words(1001), 4), (texts[4], 5)):
            send(page, text)
            page.get_by_role("button", name="Leave out the oldest messages").click()
            if turns == 4:  # It is too long even by itself, so nothing is left out.
                expect(page.locator("#notice")).to_contain_text("the prompt is too long")
            finished(page, turns)
            expect(page.locator(".skipped")).to_have_count(4 * (turns == 5))
        assert chats[-1] == [{"role": "user", "content": texts[4]}]
        page.reload()
        send(page, "And now?")
        expect(finished(page, 6).locator("h3").first).to_have_text("You, message 2")
        assert [each["role"] for each in chats[-1]] == ["user", "assistant", "user"]


def test_a_reply_that_ends_while_thinking_keeps_its_place(reciter, visit):
    page = visit(reciter)
    set_limit(page, 4)
    chats = sent_chats(page)
    send(page, reciter.script(f"{words(50)}\n</think>\n\nDone."))
    expect(finished(page, 1).get_by_text("Thinking")).to_be_visible()
    send(page, "Go on.")
    finished(page, 2)
    assert chats[-1][1]["content"] == "" and chats[-1][1]["reasoning_content"]


def test_markdown_is_rendered_code_is_copied_and_long_messages_fold(reciter, visit):
    page = visit(reciter, permissions=["clipboard-read"])
    send(page, "A line\n" * 40 + reciter.script(f"\n</think>\n\n{MARKDOWN}"))
    answer = finished(page, 1).locator(".answer")
    expect(answer.locator("h1, em")).to_have_text(["Title", "stress"])
    expect(answer.locator("td")).to_have_text(["1", "<script>alert(1)</script>"])
    expect(answer.locator("td").first).to_have_css("text-align", "right")
    assert answer.locator("img, script, b, a:not([href^=https]), a:not([target])").count() == 0
    expect(answer.locator("pre code")).to_have_css("font-family", re.compile("monospace"))
    answer.get_by_role("button", name="Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == CODE

    question = page.locator(".question")
    folded = question.bounding_box()["height"]
    question.get_by_role("button", name="Show all").click()
    assert question.bounding_box()["height"] > 3 * folded


def test_the_chat_and_the_cache_follow_the_model_that_is_selected(model, visit):
    first, second = str(model("tiny")), str(model("qwen3"))
    with Server(first, second, "-n", 5, "--cache-memory", "64MiB") as server:
        page = visit(server)
        expect(page.locator("#model")).to_have_text("(not loaded)")
        page.get_by_label("Model").select_option(second)
        send(page, QUESTIONS[0])
        reuse(finished(page, 1))
        expect(page.locator("#model")).to_be_empty()
        expect(page.locator("#send")).to_be_in_viewport(ratio=1)
        expect(page.locator("#recent li")).to_have_count(1)
        page.get_by_label("Model").select_option(first)
        expect(page.locator("#recent li")).to_have_count(0)
