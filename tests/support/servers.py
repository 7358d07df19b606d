"""A real server process, for tests and benchmarks."""

import contextlib
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anthropic
import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

WARMSTATE = [sys.executable, "-m", "warmstate"]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
WORDS = "time year people way day man thing woman life child world school state family student group"


def words(count, seed=None):
    """Text of exactly so many tokens."""
    return " ".join((random if seed is None else random.Random(seed)).choices(WORDS.split(), k=count))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_cli(*arguments, **options):
    return subprocess.run(
        [*WARMSTATE, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options
    )


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


class Process:
    """Any server with a /health route. The port is appended to its command."""

    def __init__(self, command, key=None, env=None, port=None, **options):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "log")
        self.http = httpx.Client(base_url=self.url, timeout=3600, headers={"x-api-key": key} if key else {})
        started = time.perf_counter()
        command = [*map(str, command), "--port", str(self.port)]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=env, **options)
        try:
            wait_until(self._started, 600)
        except BaseException:
            self.process.kill()
            raise
        self.start_seconds = time.perf_counter() - started

    def _started(self):
        assert self.process.poll() is None, self.log
        try:
            return self.http.get("/health").status_code == 200
        except httpx.TransportError:
            return False

    @property
    def log(self):
        return self._log.read_bytes().decode(errors="replace")  # carriage returns stay

    @property
    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def resident_bytes(self):
        server = psutil.Process(self.process.pid)
        total = server.memory_info().rss
        for child in self.children:
            with contextlib.suppress(psutil.NoSuchProcess):
                # Until a child has begun its own program it reports its parent's pages.
                if child.cmdline() != server.cmdline():
                    total += child.memory_info().rss
        return total

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.process.terminate()
        self.process.wait(60)


class Server(Process):
    def __init__(self, model, *flags, key=None, env=None, program=WARMSTATE, disk=False, **options):
        """Tests share one home, so a server has no disk cache unless `disk` or `--cache-dir` asks for it."""
        flags += () if disk or "--cache-dir" in flags else ("--no-disk-cache",)
        super().__init__([*program, "serve", model, *flags], key, env, **options)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key=key or "none", max_retries=0)

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def complete(self, prompt, **body):
        return self.post(
            "/v1/completions", **{"prompt": prompt, "max_tokens": 4, "temperature": 0, "logprobs": 5} | body
        )

    def chat(self, messages, **body):
        return self.post(
            "/v1/chat/completions",
            **{"messages": messages, "max_tokens": 8, "temperature": 0} | NO_THINKING | body,
        )

    def cache(self):
        return self.http.get("/v1/cache").json()

    def events(self, path, **body):
        """Those of a stream."""
        response = self.http.post(path, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]

    def metrics(self):
        """By name and labels' values."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {
            (each.name, *each.labels.values()): each.value for family in families for each in family.samples
        }

    def settle(self):
        """Waits until nothing runs, and no prewarm or write is pending."""
        time.sleep(0.15)
        busy = ("running", "waiting", "leases", "pending_prewarms", "disk_pending")
        return wait_until(lambda: (status := self.cache()) and not any(map(status.get, busy)) and status)


def cached(response):
    return response["usage"]["prompt_tokens_details"]["cached_tokens"]


def computed(response):
    return response["usage"]["prompt_tokens"] - cached(response)
