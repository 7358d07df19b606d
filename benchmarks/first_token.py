"""Summed wait for the first token in agent and chat scenarios, beside llama-server at its defaults.

python -m benchmarks.first_token MODEL --llama-server PATH --gguf FILE --workload WORKLOAD_PY
"""

import argparse
import json
import subprocess
import sys

from benchmarks.compare import add_server_flags, start_ours, start_peer, when_quiet

SCENARIOS = "chat,document,burst,shared_system,edit,pruned_tool_result,side_requests,airline"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_server_flags(parser)
    parser.add_argument(
        "--workload", required=True, help="the script that drives a server through a scenario"
    )
    parser.add_argument("--scenarios", default=SCENARIOS)
    arguments = parser.parse_args()
    print(f"{'':<20}{'computed':>10}{'peer':>8}{'wait, s':>10}{'peer':>8}{'ratio':>8}")
    with start_ours(arguments) as ours, start_peer(arguments, "-c", 32768) as peer:
        for seed, scenario in enumerate(arguments.scenarios.split(",")):
            flags = [
                arguments.model,
                scenario,
                "--json",
                "--seed",
                str(seed),
                "--think",
                "2" if scenario == "chat" else "0",
            ]
            rows = []
            for server in (ours, peer):
                command = [sys.executable, arguments.workload, server.url, *flags]
                rows.append(json.loads(when_quiet(subprocess.check_output, command)))
                ours.settle()
            own, theirs = rows
            waits = f"{own['wait']:>10.2f}{theirs['wait']:>8.2f}{theirs['wait'] / own['wait']:>8.1f}"
            print(f"{scenario:<20}{own['computed']:>10}{theirs['computed']:>8}{waits}", flush=True)


if __name__ == "__main__":
    main()
