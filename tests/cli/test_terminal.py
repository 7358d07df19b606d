"""`warmstate chat` lets no text from a model or a server steer the terminal."""

import json
import threading
import unicodedata
from http.server import BaseHTTPRequestHandler, HTTPServer

from tests.support.servers import run_cli

CODES = "\x1b]0;title\x07\x1b[2J\x9b1m\x08\x00\x7f\r\ud83d"
TEXT = "a\tb\r\nné 👩\u200d🔬 می\u200cروم"


def stream(*chunks):
    events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    return f"HTTP/1.0 200 OK\r\n\r\n{events}"


def test_control_characters_are_spelled_out_and_other_text_stays():
    deltas = [{"reasoning_content": CODES}, *({"content": each} for each in CODES + TEXT)]
    report = {"restored_tokens": CODES, "prompt_tokens": 1, "explanation": CODES}
    error = {"error": {"message": CODES}}
    responses = [
        stream(*({"choices": [{"delta": delta}], "warmstate": None} for delta in deltas)),
        stream({"choices": [{"delta": {}}], "warmstate": report}, error),
        f"HTTP/1.0 400 Bad\r\n\r\n{json.dumps(error)}",
        "\x1b[2Jnot HTTP\r\n",
    ]
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.wfile.write(responses[len(asked) - 1].encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        result = run_cli("chat", "--port", server.server_port, input="hello\n" * len(responses))
        server.shutdown()
    printed = result.stdout + result.stderr
    assert {each for each in printed if unicodedata.category(each) == "Cc"} == {"\t", "\n"}
    assert printed.count(r"\x1b[2J") == 7 and TEXT.replace("\r", "") in printed
    assert asked[1]["messages"][1]["content"] == CODES + TEXT  # The history keeps the reply as it came.
