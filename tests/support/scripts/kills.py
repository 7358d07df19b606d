"""Kills a real server while it writes its cache folder, and checks every answer after each new start.

python -m tests.support.scripts.kills MODEL --kills 100
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support.servers import Server

LIMIT_BYTES = 3 << 20


def kill_while_writing(model, kills, seed=0):
    pick, counts = random.Random(seed), Counter()
    backbone = pick.choices(range(100, 40000), k=600)
    prompts = [backbone[: pick.randrange(600)] + pick.choices(range(100, 40000), k=400) for _ in range(30)]
    with Server(model, "--no-prefix-cache") as cold:
        expected = [cold.complete(prompt)["choices"] for prompt in prompts]
    with tempfile.TemporaryDirectory() as disk:
        for _ in range(kills):
            # The memory is so small that every entry is written at once.
            with Server(
                model, "--cache-dir", disk, "--cache-disk", LIMIT_BYTES, "--cache-memory", "1MiB"
            ) as server:
                processes = [server.process, *server.children]
                for number in pick.choices(range(len(prompts)), k=4):
                    response = server.complete(prompts[number])
                    assert response["choices"] == expected[number]
                    counts[response["warmstate"]["tier"]] += 1
                server.http.send(
                    server.http.build_request(
                        "POST", "/v1/completions", json={"prompt": pick.choice(prompts), "stream": True}
                    ),
                    stream=True,
                )
                deadline = time.monotonic() + pick.uniform(0, 0.2)
                while time.monotonic() < deadline and not any(Path(disk).glob("*/*/*.partial")):
                    pass
                for process in reversed(processes):
                    process.kill()
            counts["partial files"] += len(list(Path(disk).rglob("*.partial")))
            assert sum(path.stat().st_size for path in Path(disk).rglob("*")) <= LIMIT_BYTES
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--kills", type=int, default=100)
    arguments = parser.parse_args()
    print(dict(kill_while_writing(arguments.model, arguments.kills)))
