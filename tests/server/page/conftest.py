"""A real Chromium drives the server's page."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium on PATH")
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
