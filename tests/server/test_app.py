"""The server's own files are served whole. The tests in page/ drive them in a browser."""

import re


def test_the_page_and_every_file_that_it_loads_are_served(server):
    wanted, served = {"/"}, set()
    while wanted - served:
        served.add(path := min(wanted - served))
        response = server.http.get(path)
        assert (
            response.status_code == 200 and "script-src 'self'" in response.headers["content-security-policy"]
        )
        wanted |= {f"/static/{name}" for name in re.findall(r'"(?:static|\.)/([\w.]+)"', response.text)}
    assert {"/static/page.css", "/static/chat.js", "/static/turn.js"} < served
