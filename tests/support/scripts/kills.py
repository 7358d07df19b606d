"""Kills a real server while it writes or empties its cache folder, and checks the answers after each start.

python -m tests.support.scripts.kills MODEL --kills 100
"""

import argparse
import contextlib
import random
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import httpx

from tests.support.servers import Server

LIMIT_BYTES = 3 << 20


def begin_write(server, folder, prompt, seconds):
    request = server.http.build_request("POST", "/v1/completions", json={"prompt": prompt, "stream": True})
    server.http.send(request, stream=True)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not any(folder.glob("*/*/*.partial")):
        pass


def begin_deletion(server, folder):
    """Returns as soon as the first file has gone."""

    def delete():
        with contextlib.suppress(httpx.TransportError):
            server.http.delete("/v1/cache")

    server.settle()
    files, deleting = list(folder.rglob("*.safetensors")), threading.Thread(target=delete)
    deleting.start()
    while all(map(Path.exists, files)) and deleting.is_alive():
        pass


def kill_while_writing(model, kills, seed=0):
    pick, counts = random.Random(seed), Counter()
    backbone = pick.choices(range(100, 40000), k=600)
    prompts = [backbone[: pick.randrange(600)] + pick.choices(range(100, 40000), k=400) for _ in range(30)]
    with Server(model, "--no-prefix-cache") as cold:
        expected = [cold.complete(prompt)["choices"] for prompt in prompts]
    with tempfile.TemporaryDirectory() as disk:
        for kill in range(kills):
            # The memory is so small that every entry is written at once.
            with Server(
                model, "--cache-dir", disk, "--cache-disk", LIMIT_BYTES, "--cache-memory", "1MiB"
            ) as server:
                processes = [server.process, *server.children]
                for number in pick.choices(range(len(prompts)), k=4):
                    response = server.complete(prompts[number])
                    assert response["choices"] == expected[number]
                    counts[response["warmstate"]["tier"]] += 1
                if kill % 4 == 2:
                    begin_deletion(server, Path(disk))
                else:
                    begin_write(server, Path(disk), pick.choice(prompts), pick.uniform(0, 0.2))
                for process in reversed(processes):
                    process.kill()
            if kill % 4 == 2:
                counts["deletions cut short"] += any(Path(disk).rglob("*.safetensors"))
            counts["partial files"] += len(list(Path(disk).rglob("*.partial")))
            assert sum(path.stat().st_size for path in Path(disk).rglob("*")) <= LIMIT_BYTES
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--kills", type=int, default=100)
    arguments = parser.parse_args()
    print(dict(kill_while_writing(arguments.model, arguments.kills)))
