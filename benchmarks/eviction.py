"""Prints what eviction keeps in seeded mixes of agents, chats and other clients, as the docs' table gives it.

python -m benchmarks.eviction [--seeds 2] [--budgets 4 8] [--scale 1]

A figure is the percentage of their earlier prompts that conversations reused. The cache is simulated, with
the sizes of `tiny`, so no figure depends on the machine.
"""

import argparse

from tests.support.scheduling.mixes import MIXES, Mix

MAX_REDONE_TOKENS = 200  # An agent that computes more of its history again counts as evicted.


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=2, help="runs of each mix; default: 2")
    parser.add_argument("--budgets", type=int, nargs="+", default=[4, 8], help="in MiB; default: 4 8")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the clients; default: 1")
    arguments = parser.parse_args()
    print("| mix |", *(f"{budget} MiB |" for budget in arguments.budgets), "agents evicted that fitted |")
    print("|---" * (len(arguments.budgets) + 2) + "|")
    for name, clients in MIXES.items():
        scaled = [(client, times * arguments.scale, options) for client, times, options in clients]
        cells, waits = [name], []
        for budget in arguments.budgets:
            runs = [Mix(seed, budget << 20).run(scaled) for seed in range(arguments.seeds)]
            redone = sum(run.traffic.redone for run in runs) / sum(run.traffic.reusable for run in runs)
            cells.append(f"{100 * (1 - redone):.1f}")
            waits += [tokens > MAX_REDONE_TOKENS for run in runs for tokens in run.waits]
        print("|", " | ".join(cells), f"| {sum(waits)} of {len(waits)} |" if waits else "| |", flush=True)


if __name__ == "__main__":
    main()
