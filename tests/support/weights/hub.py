"""This is a mock of the Hugging Face hub, on loopback."""

import hashlib
import json
import re
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

ROUTE = re.compile(
    r"(/api/models)?/(?P<repository>[^/]+/[^/]+)(/(?P<action>revision|resolve)/(?P<revision>[^/]+)/?(?P<file>.*))?"
)
FIND = """
import sys
from warmstate.core.backend_choice import find_model
from warmstate.errors import ModelError
for name in sys.argv[1:]:
    try:
        print(find_model(name).path)
    except ModelError as error:
        print(error)
"""


def find(environment, *names, **variables):
    """Returns each name's path or error from a new process, since the hub's address is read at import."""
    command = [sys.executable, "-c", FIND, *names]
    result = subprocess.run(command, env=environment | variables, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@dataclass
class Hub:
    branches: dict = field(default_factory=dict)  # This maps (repository, branch) to a commit.
    commits: dict = field(default_factory=dict)  # Each commit has its files' bytes, or only their sizes.
    gated: set = field(default_factory=set)
    downloads: list = field(default_factory=list)
    lists_only_names: bool = False  # Some mirrors do this.
    unavailable: set = field(default_factory=set)  # These files are listed, but not served.

    def push(self, repository, files, branch="main"):
        commit = hashlib.sha1(f"{len(self.commits)}".encode()).hexdigest()
        self.commits[commit], self.branches[repository, branch] = files, commit
        return commit

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()


def _digest(content):
    return hashlib.sha1(content if isinstance(content, bytes) else b"%d" % content).hexdigest()


def _size(content):
    return content if isinstance(content, int) else len(content)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, route = self.server.hub, ROUTE.fullmatch(urlsplit(self.path).path)
        if route is None or (route["repository"], "main") not in hub.branches:
            return self._send(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        repository, revision = route["repository"], unquote(route["revision"] or "main")
        commit = hub.branches.get((repository, revision), revision)
        if commit not in hub.commits:
            return self._send(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if route["action"] != "resolve":
            listing = [{"rfilename": name} for name in files]
            if "blobs=true" in self.path.lower() and not hub.lists_only_names:
                for entry, content in zip(listing, files.values(), strict=True):
                    entry |= {"blobId": _digest(content), "size": _size(content)}
            return self._send(
                200, json.dumps({"id": repository, "sha": commit, "siblings": listing}).encode()
            )
        if repository in hub.gated and self.headers.get("Authorization") != "Bearer hf_right":
            return self._send(401, b"{}", {"X-Error-Code": "GatedRepo"})
        content = files[name := unquote(route["file"])]
        if name in hub.unavailable:
            return self._send(404, b"{}")
        if self.command == "GET":
            hub.downloads.append(name)
        return self._send(200, content, {"X-Repo-Commit": commit, "ETag": f'"{_digest(content)}"'})

    do_HEAD = do_GET

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": _size(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
