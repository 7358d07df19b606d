"""The page's views of the cache tell the truth under pressure."""

import re

import pytest
from playwright.sync_api import expect

from tests.server.page.actions import ATTACK, ends
from tests.support.servers import Server, wait_until, words

pytestmark = pytest.mark.slow


def ask(server, system, question="Hello", **fields):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return server.chat(messages, max_tokens=1, **fields)


def endless(server, prompt):
    body = {"prompt": prompt, "max_tokens": 19_000, "ignore_eos": True, "stream": True}
    return server.http.stream("POST", "/v1/completions", json=body)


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
    status = server.settle()
    assert len(status["tree"]) == 200 and status["hidden_branches"] > 20
    tree = server.http.get("/v1/cache", params={"request": oldest["id"]}).json()["tree"]
    assert len(tree) == 201 and [each["path_end"] for each in tree if "path_end" in each] == [4]

    page = visit(server)
    expect(page.locator("#figures")).to_contain_text("hit rate")
    expect(page.locator("#hidden")).to_have_text(f"{status['hidden_branches']} older branches are hidden.")
    expect(page.locator("#recent")).to_contain_text("diverged in message 1")
    expect(page.locator(".checkpoint title", has_text="the system message").first).to_be_attached()
    page.locator("#recent button").first.click()
    expect(page.locator("#caption")).to_contain_text("Others part from it at")
    before = ends(page, ".path")
    page.get_by_label("Stretch short branches").check()
    after = ends(page, ".path")
    assert after[0][1][0] > before[0][1][0]  # These are the few tokens that all chats share.


def test_evictions_are_counted_and_their_tokens_are_not_called_new(model, visit):
    with Server(model("tiny"), "--cache-memory", "4MiB", "--no-prewarm") as server:
        systems = [words(300) for _ in range(60)]
        for system in systems:
            ask(server, system)
        lost = next(
            each for system in systems if (each := ask(server, system))["warmstate"]["reason"] == "kv_evicted"
        )
        page = visit(server)
        evicted = server.settle()["counts"]["evicted_tokens"]
        expect(page.locator("#figures")).to_contain_text(f"{evicted:,}tokens evicted")
        row = page.locator("#recent button", has_text=lost["id"])
        expect(row).to_contain_text(re.compile(r"3\d\d evicted, 1 new"))
        expect(page.locator("#causes")).to_contain_text(re.compile("were evicted: 3.*--cache-memory"))
        assert server.http.delete("/v1/cache").json()["counts"]["evicted_tokens"] == evicted


def test_requests_are_listed_as_they_end_and_a_row_keeps_the_focus(server, visit):
    page = visit(server)
    with endless(server, words(30)) as response:
        lines = response.iter_lines()
        next(lines)
        page.locator("#running button").focus()
        long_id = server.cache()["active"][0]["id"]
        for user in ("first", "second"):
            server.http.post("/v1/chat/completions", json={"messages": [], "user": user})
        refused = page.locator("#recent button", has_text="Refused: 400, messages")
        expect(refused.nth(1)).to_contain_text("first")
        expect(refused.first).to_contain_text("second")
        assert len({re.search(r"req-\w{24}", refused.nth(n).inner_text())[0] for n in (0, 1)}) == 2
        server.complete([words(3) for _ in range(50)], max_tokens=1)
    newest = page.locator("#recent button").first
    expect(newest).to_contain_text(re.compile(f"{long_id}.*Cancelled: its client closed the connection"))
    expect(newest).to_be_focused()


def test_a_miss_comes_into_view_with_its_words_and_the_keyboard_reads_checkpoints(model, visit, tmp_path):
    with Server(
        model("tiny"), "--explain-text", "--cache-dir", tmp_path, "--cache-memory", "256MiB"
    ) as server:
        rules = words(300)
        ask(server, f"{rules} It is 09:00 now. {rules}")
        missed = ask(server, f"{rules} It is {ATTACK} now. {rules}")
        server.complete([[900 + number, 5] for number in range(40)], max_tokens=1)
        wait_until(lambda: server.settle()["disk_written_today_bytes"])
        page = visit(server, viewport={"width": 1100, "height": 600})
        figures = page.locator("#figures")
        expect(figures).to_contain_text(re.compile(r"MiBof [\d.]+ GiB on disk.*MiBwritten today"))
        assert "0.0 MiB" not in figures.inner_text()

        page.locator("#recent button", has_text=missed["id"]).click()
        expect(page.locator("#difference del")).to_have_text("09:00")
        expect(page.locator("#difference ins")).to_have_text(ATTACK)
        expect(page.locator("#caption")).to_contain_text(
            f"missed at token {missed['warmstate']['matched_tokens']}"
        )
        for part in (".miss", "#difference"):
            expect(page.locator(part)).to_be_in_viewport(ratio=1)

        page.locator("#tree").press("End")
        reading = page.locator("#reading")
        expect(reading).to_contain_text(re.compile(r"^(\d+) of \1\. Checkpoint at token \d+ of row"))
        before = int(reading.inner_text().split()[0])
        branches = page.locator(".branch").count()
        server.complete([1500, 5], max_tokens=1)
        expect(page.locator(".branch")).to_have_count(branches + 1)
        page.keyboard.press("ArrowLeft")
        expect(reading).to_contain_text(f"{before - 1} of")
        expect(page.locator(".checkpoint.current")).to_be_in_viewport()


def test_the_views_add_up_replicas(model, visit):
    pytest.importorskip("ray")
    flags = ["--replicas", 2, "--threads", 1, "--cache-memory", "32MiB", "--explain-text"]
    with Server(model("tiny"), *flags) as server:
        rules = words(400)
        ask(server, rules)
        server.settle()
        ask(server, rules, "Good morning")
        page = visit(server)
        expect(page.locator("#figures")).to_contain_text(re.compile("of 64.0 MiB in memory.*2replicas"))
        page.locator("#recent button").first.click()
        expect(page.locator("#difference ins")).to_contain_text("Good morning")
        expect(page.locator(".miss")).to_be_in_viewport()
