"""A real server under caps on memory and time, with a bystander whom no fault may keep waiting."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

BYSTANDER_SECONDS = 2.0
SHORT_REQUEST = {"prompt": "Hello", "max_tokens": 1}


@contextlib.contextmanager
def capped(server, extra_bytes=400 << 20, seconds=60):
    """Kills the server, and fails, if it grows by more than so much or the block takes longer."""
    limit, deadline, over = (
        server.resident_bytes() + extra_bytes,
        time.monotonic() + seconds,
        threading.Event(),
    )

    def watch():
        while not over.wait(0.02):
            with contextlib.suppress(psutil.NoSuchProcess):
                resident = server.resident_bytes()
                if resident > limit or time.monotonic() > deadline:
                    server.process.kill()
                    raise AssertionError(f"over a cap: {resident >> 20} MiB of {limit >> 20}, or {seconds} s")

    with _beside(watch, over):
        yield


@contextlib.contextmanager
def bystander(server, paths=("/v1/completions",)):
    """Asks again and again during the block, and at least once. Each answer must come in time."""
    over = threading.Event()

    def ask():
        with httpx.Client(
            base_url=server.url, headers=server.http.headers, timeout=BYSTANDER_SECONDS
        ) as http:
            while True:
                for path in paths:
                    if path.endswith("completions"):
                        http.post(path, json=SHORT_REQUEST).raise_for_status()
                    else:
                        assert http.get(path).status_code in (200, 503)
                if over.wait(0.1):
                    return

    with _beside(ask, over):
        yield


@contextlib.contextmanager
def _beside(function, over):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(function)
        try:
            yield
        finally:
            over.set()
            running.result()
