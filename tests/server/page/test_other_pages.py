"""Other sites' pages call the server."""

import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tests.support.servers import Server, wait_until

pytestmark = pytest.mark.slow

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
