"""A real Chromium drives the server's page, and other pages that call the server."""

import re
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.servers import Server, wait_until, words

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH"),
]
expect.set_options(timeout=60_000)

ATTACK = "<img src=x onerror=alert(1)>"
QUESTIONS = [f"What is a {thing}? Answer in one sentence." for thing in ("cache", "compiler", "database")]
OPENAI_CLIENT = "openai@6"
STREAM = """async ([url, apiKey]) => {
  const {OpenAI} = await import("/node_modules/openai/index.mjs");
  const client = new OpenAI({baseURL: `${url}/v1`, apiKey, dangerouslyAllowBrowser: true, maxRetries: 0});
  const request = {messages: [{role: "user", content: "Hello"}], max_tokens: 5, temperature: 0, stream: true};
  const pieces = [];
  try {
    const stream = await client.chat.completions.create({...request, enable_thinking: false});
    for await (const chunk of stream) pieces.push(chunk.choices[0].delta.content);
  } catch (error) {
    return error.constructor.name;
  }
  return pieces.filter(Boolean);
}"""
POST_AS_A_FORM = """url => fetch(`${url}/v1/completions`, {
  method: "POST", mode: "no-cors", credentials: "include", body: JSON.stringify({prompt: "Hello"}),
}).then(() => null)"""


@pytest.fixture(scope="module")
def browser():
    # Names under .test lead to this machine, and no other name leads anywhere.
    rules = "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[rules, "--disable-quic"]
        )


@pytest.fixture
def visit(browser):
    """Opens a server's page. No script may fail, and nothing may be fetched from elsewhere."""
    contexts, problems = [], []

    def open_page(server, key=None, **options):
        credentials = key and {"username": "", "password": key}
        contexts.append(browser.new_context(http_credentials=credentials, **options))
        page = contexts[-1].new_page()
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("console", lambda message: "Content Security" in message.text and problems.append(message))
        page.on("request", lambda request: request.url.startswith(server.url) or problems.append(request))
        page.goto(server.url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not problems


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def finished(page, turns):
    expect(page.locator(".turn[aria-busy=false]")).to_have_count(turns)
    expect(page.locator("#send")).to_be_visible()
    return page.locator(".turn").last


def reuse(turn):
    pattern = r"(?:Reused (\d+) of )?(\d+) prompt tokens.*generated \d+ at [\d.]+ tokens/s"
    found = re.search(pattern, turn.inner_text())
    return int(found[1] or 0), int(found[2])


def ends(page, selector):
    """Returns where each of these lines of the tree begins and ends."""
    points = "lines => lines.map(line => [0, line.getTotalLength()].map(at => line.getPointAtLength(at)))"
    return page.locator(selector).evaluate_all(f"{points}.map(pair => pair.map(({{x, y}}) => [x, y]))")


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
        expect(page.locator("#recent button").first).to_contain_text("cancelled")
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
    assert turn.locator(".answer").inner_text() == f"{ATTACK}\n  **two**"
    expect(turn.get_by_text("I wonder")).to_be_hidden()
    turn.get_by_text("Thinking").press("Enter")
    expect(turn.get_by_text(f"I wonder {ATTACK}")).to_be_visible()
    expect(page.locator("#recent button", has_text=ATTACK)).to_have_count(2)
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    ground = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", ground))) < 50


def test_a_refused_message_does_not_end_the_chat(server, visit):
    page = visit(server)
    page.get_by_text("Settings").click()
    page.get_by_label("Most tokens").fill("3")
    send(page, words(20_001))
    expect(finished(page, 1)).to_contain_text("the prompt is too long")
    send(page, words(5))
    expect(finished(page, 2)).to_contain_text(
        re.compile(r"Cut at its limit\. (Reused \d+ of )?\d+ prompt tokens")
    )
    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".turn")).to_have_count(0)


def test_a_crowded_tree_shows_the_latest_chats_and_any_chosen_path(server, visit):
    server.http.delete("/v1/cache")  # Other tests may have filled it, and the oldest would then be evicted.
    system = {"role": "system", "content": words(300)}
    server.chat([{"role": "user", "content": words(5)}])
    oldest = server.complete([899, 5, 6, 7], max_tokens=1)
    # These make more branches than the page draws, and begin after the one that all chats share.
    server.complete([[900 + number, 5] for number in range(100)], max_tokens=1)
    for _ in range(2):
        server.chat([system, {"role": "user", "content": words(100)}])
    for first in (1000, 1100):  # These are cancelled, so the oldest stays among the recent ones.
        body = {"prompt": [[first + number, 5] for number in range(30)], "max_tokens": 9000, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            lines = response.iter_lines()
            assert sum(1 for line, _ in zip(lines, range(200), strict=False) if line) == 100
    server.complete([[1200 + number, 5] for number in range(60)], max_tokens=1)
    for _ in range(2):
        server.chat([system, {"role": "user", "content": words(100)}])
    assert len(server.settle()["tree"]) == 200
    tree = server.http.get("/v1/cache", params={"request": oldest["id"]}).json()["tree"]
    assert len(tree) == 201 and [each["path_end"] for each in tree if "path_end" in each] == [4]

    page = visit(server)
    expect(page.locator("#figures")).to_contain_text("hit rate")
    expect(page.locator("#recent")).to_contain_text("diverged in message 1")
    expect(page.locator(".checkpoint title", has_text="system at").first).to_be_attached()
    page.locator("#recent button").first.click()
    expect(page.locator("#caption")).to_contain_text("Others part from it at")
    before = ends(page, ".path")
    page.get_by_label("Stretch short branches").check()
    after = ends(page, ".path")
    assert after[0][1][0] > before[0][1][0]  # These are the few tokens that all chats share.


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Yields the port of a web site that has OpenAI's JavaScript client."""
    if not shutil.which("npm"):
        pytest.skip("needs npm on PATH")
    folder = tmp_path_factory.mktemp("site")
    subprocess.run(
        ["npm", "install", "--silent", "--no-audit", "--prefix", folder, OPENAI_CLIENT], check=True
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as http:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        yield http.server_port
        http.shutdown()


@pytest.mark.parametrize("key", [None, "secret"])
def test_openais_client_streams_from_an_allowed_page_and_from_no_other(model, browser, site, server, key):
    flags = ["--cors-origins", f"https://x.test, HTTP://Allowed.test:{site}/", "--cache-memory", "32MiB"]
    credentials = key and {"username": "", "password": key}
    with (
        Server(model("tiny"), *flags, *(["--api-key", key] if key else []), key=key) as allowing,
        browser.new_context(http_credentials=credentials) as context,
    ):
        page = context.new_page()
        page.goto(allowing.url)  # From now on, the browser remembers the key.
        page.goto(f"http://allowed.test:{site}")
        assert len(page.evaluate(STREAM, [allowing.url, key or "none"])) == 5
        assert page.evaluate(STREAM, [server.url, "none"]) == "APIConnectionError"  # CORS is off by default.
        page.goto(f"http://other.test:{site}")
        assert page.evaluate(STREAM, [allowing.url, key or "none"]) == "APIConnectionError"
        assert "--cors-origins does not allow" in allowing.log
        page.evaluate(POST_AS_A_FORM, allowing.url)
        wait_until(lambda: "POST /v1/completions: refused" in allowing.log)
        # A browser would send this if it added the password.
        form = {
            "content": '{"prompt": "Hello"}',
            "headers": {"origin": "http://other.test"},
            "auth": ("", "secret"),
        }
        assert httpx.post(f"{allowing.url}/v1/completions", **form).status_code == 403
        assert len(allowing.cache()["recent"]) == 1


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
