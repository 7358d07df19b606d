"""Summed wait for the first token in agent and chat scenarios, beside llama-server at its defaults.

python -m benchmarks.first_token MODEL --llama-server PATH --gguf FILE [--transcript JSONL --tools JSON]
"""

import argparse
import json
from functools import partial
from pathlib import Path

import openai

from benchmarks.compare import add_server_flags, start_ours, start_peer, wait_until_quiet
from benchmarks.workload import SCENARIOS, Player, recorded

RECORDED_CONVERSATIONS = 2


def chosen_scenarios(arguments):
    scenarios = {name: SCENARIOS[name] for name in arguments.scenarios}
    if arguments.transcript:
        lines = arguments.transcript.read_text().splitlines()[:RECORDED_CONVERSATIONS]
        conversations = [json.loads(line)["messages"] for line in lines]
        tools = arguments.tools and json.loads(arguments.tools.read_text())
        scenarios["recorded"] = partial(recorded, conversations=conversations, tools=tools)
    return scenarios


def play(scenario, server, seed):
    """The tokens computed and the seconds waited, each summed."""
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", timeout=3600, max_retries=0) as client:
        player = Player(client, seed)
        scenario(player)
    return map(sum, zip(*player.turns, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_server_flags(parser)
    parser.add_argument("--scenarios", nargs="*", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument(
        "--transcript", type=Path, help="conversations to play too, as `messages` on each line"
    )
    parser.add_argument("--tools", type=Path, help="the tools that those conversations were offered")
    arguments = parser.parse_args()
    scenarios = chosen_scenarios(arguments)
    print(f"{'':<20}{'computed':>10}{'peer':>8}{'wait, s':>10}{'peer':>8}{'ratio':>8}")
    with start_ours(arguments) as ours, start_peer(arguments.llama_server, arguments, "-c", 32768) as peer:
        for name, scenario in scenarios.items():
            computed, wait = play(scenario, ours, seed=name)
            wait_until_quiet(ours)
            their_computed, their_wait = play(scenario, peer, seed=name)
            waits = f"{wait:>10.2f}{their_wait:>8.2f}{their_wait / wait:>8.1f}"
            print(f"{name:<20}{computed:>10}{their_computed:>8}{waits}", flush=True)


if __name__ == "__main__":
    main()
