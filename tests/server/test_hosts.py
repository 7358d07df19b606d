"""A server with no key refuses a public name in `Host`, since its owner can point it at this machine."""

import pytest

from tests.support.servers import Server, run_cli
from warmstate.server.app import ADAPTERS, POOLING_ADAPTERS

READ = ("/", "/static/page.js", "/v1/cache", "/v1/models", "/metrics", "/health", "/props", "/api/tags")
POSTED = (
    *ADAPTERS,
    *POOLING_ADAPTERS,
    "/api/show",
    "/tokenize",
    "/detokenize",
    "/apply-template",
    "/v1/messages/count_tokens",
)
PUBLIC = ["example.com", "EXAMPLE.com.:8000", "localhost.example.com", "127.0.0.1.example.com:80"]
PUBLIC += ["a.localhost.example.com", "example.com@localhost", "example.com/.local", "[::1].example.com"]
PRIVATE = ["localhost", "LocalHost.:8000", "app.localhost:1", "127.0.0.1:8000", "[::1]:8000", "0.0.0.0"]
PRIVATE += ["192.168.1.5", "attic", "attic.local.", "host.docker.internal:8000", "[fe80::1%25eth0]:80"]
SMALL = ("--cache-memory", "16MiB")


def status(server, host, **headers):
    return server.http.get("/v1/cache", headers={"host": host, **headers}).status_code


def test_every_route_refuses_a_public_name(server):
    routes = [
        *(("GET", path) for path in READ),
        *(("POST", path) for path in POSTED),
        ("DELETE", "/v1/cache"),
    ]
    for method, path in routes:
        response = server.http.request(method, path, json={}, headers={"host": "example.com:8000"})
        assert response.status_code == 403 and "--allowed-hosts" in response.text, path
        assert path.startswith("/api/") or response.json()["error"]["code"] == "foreign_host"
        response = server.http.request(method, path, json={}, headers={"origin": "https://example.com"})
        assert response.status_code == 403 and "--cors-origins" in response.text, path
    assert {host: status(server, host) for host in PUBLIC} == dict.fromkeys(PUBLIC, 403)
    assert {host: status(server, host) for host in PRIVATE} == dict.fromkeys(PRIVATE, 200)
    assert status(server, "example.com", **{"x-forwarded-host": "localhost"}) == 403
    assert "no --api-key" not in server.log


def test_a_proxys_name_and_a_web_page_can_be_allowed(model):
    flags = [
        "--allowed-hosts",
        "https://LLM.example.com:8443/, b.example",
        "--cors-origins",
        "https://c.example",
    ]
    with Server(model("tiny"), *flags, *SMALL) as server:
        hosts = ("llm.example.com", "b.example.:80", "c.example", "localhost", "x.llm.example.com")
        assert [status(server, host) for host in hosts] == [200, 200, 200, 200, 403]
        assert status(server, "llm.example.com", origin="https://llm.example.com") == 200
        assert status(server, "llm.example.com", origin="https://example.com") == 403
        for origin, allowed in (("https://c.example", "https://c.example"), ("https://d.example", None)):
            preflight = {"origin": origin, "access-control-request-method": "POST"}
            response = server.http.options("/v1/completions", headers=preflight)
            assert response.headers.get("access-control-allow-origin") == allowed


@pytest.mark.parametrize(("flags", "warns"), [([], True), (["--api-key", "k"], False)])
def test_the_start_warns_beyond_loopback_with_no_key(tmp_path, flags, warns):
    """No model is there, so nothing is ever served."""
    result = run_cli("serve", tmp_path, "--host", "0.0.0.0", "--port", 0, *flags)
    assert ("anyone who can reach this port" in result.stderr) == warns
