"""warmstate beside llama-server, through HTTP, on the same threads. Prints medians and ratios.

    python -m benchmarks.compare MODEL --llama-server PATH --gguf FILE [--quantize int4] [--transformers]

Both servers stay loaded and take turns, so that a machine whose speed drifts treats them alike.
"""

import argparse
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.servers import Process, Server

QUIET_SECONDS = 2.5


@dataclass(frozen=True)
class Case:
    prompt: int
    reply: int
    at_once: int = 1
    reports: tuple = ("decode",)


CASES = {
    "prefill": Case(2048, 1, reports=("prefill",)),
    "decode": Case(16, 64),
    "decode8": Case(16, 48, at_once=8),
    "long": Case(16000, 48, reports=("prefill", "decode")),
}


def fresh_prompt(length):
    return random.choices(range(1000, 40000), k=length)


def token_times(server, prompt, reply):
    """When each token arrived. Requests have default sampling, which both servers then pay for."""
    body = {
        "prompt": prompt,
        "max_tokens": reply,
        "stream": True,
        "ignore_eos": True,
        "temperature": 0.7,
        "top_k": 20,
        "top_p": 0.8,
    }
    times = []
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        response.raise_for_status()
        for line in response.iter_lines():
            if line.startswith("data: {") and json.loads(line[6:])["choices"][0]["text"]:
                times.append(time.perf_counter())
    return times or [time.perf_counter()]


def over_http(server, case):
    started = time.perf_counter()
    with ThreadPoolExecutor(case.at_once) as pool:
        streams = list(
            pool.map(
                lambda _: token_times(server, fresh_prompt(case.prompt), case.reply), range(case.at_once)
            )
        )
    speeds = {"prefill": case.prompt / (streams[0][0] - started)}
    if case.reply > 1:  # only while all of them are decoding
        begin, end = max(times[0] for times in streams), min(times[-1] for times in streams)
        speeds["decode"] = sum(begin < moment <= end for times in streams for moment in times) / (end - begin)
    return speeds


def in_transformers(model, case):
    import torch

    with torch.no_grad():
        started = time.perf_counter()
        output = model(torch.tensor([fresh_prompt(case.prompt)] * case.at_once), logits_to_keep=1)
        prefilled, steps = time.perf_counter(), min(case.reply, 12)
        for _ in range(steps):
            output = model(output.logits.argmax(-1), cache=output.cache)
    return {
        "prefill": case.prompt / (prefilled - started),
        "decode": steps * case.at_once / (time.perf_counter() - prefilled),
    }


def when_quiet(function, *arguments):
    """warmstate works for a moment after a request, which must not fall into the peer's turn."""
    time.sleep(QUIET_SECONDS)
    return function(*arguments)


def add_server_flags(parser):
    parser.add_argument("model", help="for warmstate: a folder, or the GGUF file itself")
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--gguf", required=True)
    parser.add_argument("--quantize", choices=("int8", "int4"))
    parser.add_argument("--threads", type=int, default=2)


def start_ours(arguments):
    quantize = ["--quantize", arguments.quantize] if arguments.quantize else []
    flags = [
        "--threads",
        arguments.threads,
        "--cache-memory",
        "4GiB",
        "--no-drafts",
    ]  # nor has the peer
    return Server(arguments.model, *flags, *quantize)


def start_peer(arguments, *flags):
    return Process([arguments.llama_server, "-m", arguments.gguf, "-t", arguments.threads, *flags])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_server_flags(parser)
    parser.add_argument("--cases", default="prefill,decode,decode8", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--transformers", action="store_true", help="add it as a third column, in bfloat16")
    arguments = parser.parse_args()
    cases = {name: CASES[name] for name in arguments.cases.split(",")}
    slots = max(case.at_once for case in cases.values())
    context = slots * max(case.prompt + 256 for case in cases.values())

    with start_ours(arguments):  # packs the weights and compiles the kernels, if that is still to do
        pass
    with start_peer(arguments, "-np", slots, "-c", context) as peer, start_ours(arguments) as ours:
        print(f"ready after: warmstate {ours.start_seconds:.1f} s, llama.cpp {peer.start_seconds:.1f} s")
        print(
            f"resident then: warmstate {ours.resident_bytes() / 1e6:.0f} MB, llama.cpp "
            f"{peer.resident_bytes() / 1e6:.0f} MB"
        )
        runners = {
            "warmstate": lambda case: over_http(ours, case),
            "llama.cpp": lambda case: over_http(peer, case),
        }
        for run in runners.values():
            run(Case(16, 8))
        if arguments.transformers:
            import torch
            from transformers import AutoModelForCausalLM

            torch.set_num_threads(arguments.threads)
            model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
            runners["transformers"] = lambda case: in_transformers(model, case)
        print(f"{'tokens a second':<18}" + "".join(f"{name:>14}" for name in [*runners, "ratio"]))
        for name, case in cases.items():
            rounds = [
                {runner: when_quiet(run, case) for runner, run in runners.items()}
                for _ in range(arguments.rounds)
            ]
            for kind in case.reports:
                medians = [statistics.median(each[runner][kind] for each in rounds) for runner in runners]
                label = name if len(case.reports) == 1 else f"{name} {kind}"
                print(
                    f"{label:<18}"
                    + "".join(f"{value:>14.1f}" for value in medians)
                    + f"{medians[0] / medians[1]:>14.2f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
