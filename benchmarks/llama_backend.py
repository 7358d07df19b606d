"""The llama backend beside the same build's llama-server, both at their defaults but for the threads.

    python -m benchmarks.llama_backend FILE --llama-server PATH [--rounds N]

The servers take turns. It prints speeds, then the prompt tokens that each computes in three scenarios, and
then those of a chat's next turn after both have been restarted.
"""

import argparse
import contextlib
import statistics
import tempfile

import openai

from benchmarks.compare import CASES, Case, over_http, wait_until_quiet
from benchmarks.workload import SCENARIOS, Player
from tests.support.servers import Process, Server

NAMES = ("warmstate", "llama-server")


@contextlib.contextmanager
def both_servers(arguments, folder):
    flags = ["--backend", "llama", "-t", arguments.threads, "--cache-dir", folder]
    with (
        Server(arguments.file, *flags) as ours,
        Process([arguments.llama_server, "-m", arguments.file, "-t", arguments.threads]) as peer,
    ):
        yield ours, peer


def player_for(server, seed):
    return Player(openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", timeout=3600), seed)


def print_row(label, ours, theirs, ratio=None):
    print(f"{label:<24}{ours:>14.1f}{theirs:>14.1f}{ratio or ours / theirs:>8.2f}", flush=True)


def compare_speeds(servers, prefill_rounds):
    """A ratio is the median of those in each round, since a shared machine's speed drifts."""
    for kind, rounds in (("prefill", prefill_rounds), ("decode", 3 * prefill_rounds)):
        speeds = [], []
        for _ in range(rounds):
            for server, own in zip(servers, speeds, strict=True):
                own.append(over_http(server, CASES[kind])[kind])
                wait_until_quiet(servers[0])
        ratio = statistics.median(ours / theirs for ours, theirs in zip(*speeds, strict=True))
        print_row(f"{kind}, tokens a second", *map(statistics.median, speeds), ratio)


def compare_scenarios(servers):
    rows = []
    for seed, name in enumerate(("chat", "document", "burst")):
        players = [player_for(server, seed) for server in servers]
        for player in players:
            SCENARIOS[name](player)
            wait_until_quiet(servers[0])
        rows.append([sum(turn.computed_tokens for turn in player.turns) for player in players])
        print_row(f"{name}, tokens", *rows[-1])
    print_row("all three, tokens", *map(sum, zip(*rows, strict=True)))


def next_turn(server, history):
    """Adds a question and its answer to the history, and returns how many tokens were computed."""
    player = player_for(server, seed=100 + len(history))
    history.append(player.message("user", 24) if history else player.message("user", 1500))
    history.append(player.ask(history))
    return player.turns[0].computed_tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", help="a GGUF file")
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5, help="of prefill; decode gets three times as many")
    parser.add_argument("--speeds-only", action="store_true", help="for a model that has no chat template")
    arguments = parser.parse_args()
    print(f"{'':<24}{NAMES[0]:>14}{NAMES[1]:>14}{'ratio':>8}")
    histories = [], []
    with tempfile.TemporaryDirectory() as folder:
        with both_servers(arguments, folder) as servers:
            for server in servers:
                over_http(server, Case(16, 8))
            compare_speeds(servers, arguments.rounds)
            if arguments.speeds_only:
                return
            compare_scenarios(servers)
            for server, history in zip(servers, histories, strict=True):
                next_turn(server, history)
        with both_servers(arguments, folder) as servers:
            print_row("after a restart, tokens", *map(next_turn, servers, histories))


if __name__ == "__main__":
    main()
