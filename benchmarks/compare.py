"""warmstate beside llama.cpp and ik_llama.cpp, through HTTP, on the same threads. Prints medians and ratios.

    python -m benchmarks.compare MODEL --llama-server PATH [--ik-server PATH] --gguf FILE [--quantize int4]

All servers stay loaded and take turns, so that a machine whose speed drifts treats them alike.
"""

import argparse
import contextlib
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from benchmarks.limits import Limits, decode_bytes
from tests.support.servers import Process, Server
from warmstate.backends.cpu.runtime.host import HOST

QUIET_SECONDS = 2.5
PEERS = ("llama.cpp", "ik_llama.cpp")


@dataclass(frozen=True)
class Case:
    prompt: int
    reply: int
    at_once: int = 1
    reports: tuple = ("decode",)
    peers: tuple = PEERS


CASES = {
    "prefill": Case(1024, 1, reports=("prefill",)),
    "decode": Case(16, 64),
    "decode8": Case(16, 32, at_once=8, peers=PEERS[:1]),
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


def wait_until_quiet(ours):
    """warmstate works for a moment after a request, which must not fall into a peer's turn."""
    time.sleep(QUIET_SECONDS)
    ours.settle()


def add_server_flags(parser):
    parser.add_argument("model", help="for warmstate: a folder, or the GGUF file itself")
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--gguf", required=True)
    parser.add_argument("--quantize", choices=("int8", "int4"))
    parser.add_argument("--threads", type=int, default=2)


def start_ours(arguments):
    quantize = ["--quantize", arguments.quantize] if arguments.quantize else []
    flags = ["--threads", arguments.threads, "--cache-memory", "4GiB", "--no-drafts"]  # nor have the peers
    return Server(arguments.model, *flags, *quantize)


def start_peer(program, arguments, *flags):
    return Process([program, "-m", arguments.gguf, "-t", arguments.threads, *flags])


def start_servers(arguments, cases, stack):
    slots = max(case.at_once for case in cases)
    context = max(case.prompt + 256 for case in cases)
    with start_ours(arguments):  # packs the weights and compiles the kernels, if that is still to do
        pass
    servers = {"warmstate": stack.enter_context(start_ours(arguments))}
    peer = start_peer(arguments.llama_server, arguments, "-np", slots, "-c", slots * context)
    servers["llama.cpp"] = stack.enter_context(peer)
    if arguments.ik_server:  # with its weights repacked, which is its fastest
        peer = start_peer(arguments.ik_server, arguments, "-rtr", "-c", context)
        servers["ik_llama.cpp"] = stack.enter_context(peer)
    for name, server in servers.items():
        print(
            f"{name}: ready after {server.start_seconds:.1f} s, with {server.resident_bytes() / 1e6:.0f} MB"
        )
        over_http(server, Case(16, 8))
    return servers


def load_transformers(arguments):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(arguments.threads)
    return AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)


def play_round(runners, case, ours, limits):
    """Each engine's speeds, and the rate of memory around our turn."""
    before = limits.read_rate()
    speeds = {"warmstate": runners["warmstate"](case)}
    wait_until_quiet(ours)
    read_rate = (before + limits.read_rate()) / 2
    for name, run in runners.items():
        if name in (*case.peers, "transformers"):
            speeds[name] = run(case)
    return speeds, read_rate


def print_row(label, kind, names, rounds):
    """The ratio is to the faster peer."""
    medians = {name: statistics.median(each[name][kind] for each in rounds) for name in rounds[0]}
    cells = "".join(f"{medians[name]:>14.1f}" if name in medians else " " * 14 for name in names)
    ratio = medians["warmstate"] / max(medians.get(name, 0) for name in PEERS)
    print(f"{label:<18}{cells}{ratio:>14.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_server_flags(parser)
    parser.add_argument("--ik-server", help="ik_llama.cpp's llama-server")
    parser.add_argument("--cases", default="prefill,decode,decode8", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--transformers", action="store_true", help="add it as a column, in bfloat16")
    arguments = parser.parse_args()
    cases = {name: CASES[name] for name in arguments.cases.split(",")}
    limits = Limits(arguments.threads)
    print(f"{HOST.lanes} lanes, {HOST.byte_dot}; {limits.describe()}")

    with contextlib.ExitStack() as stack:
        servers = start_servers(arguments, cases.values(), stack)
        runners = {name: partial(over_http, server) for name, server in servers.items()}
        if arguments.transformers:
            runners["transformers"] = partial(in_transformers, load_transformers(arguments))
        print(f"{'tokens a second':<18}" + "".join(f"{name:>14}" for name in [*runners, "ratio"]))
        shares = []
        for name, case in cases.items():
            played = [
                play_round(runners, case, servers["warmstate"], limits) for _ in range(arguments.rounds)
            ]
            for kind in case.reports:
                label = name if len(case.reports) == 1 else f"{name} {kind}"
                print_row(label, kind, runners, [speeds for speeds, _ in played])
            if name == "decode":
                shares = [speeds["warmstate"]["decode"] / read_rate for speeds, read_rate in played]
    if shares:
        size = decode_bytes(arguments.model, arguments.quantize)
        share = size * statistics.median(shares)
        print(f"lone decode reads {size / 1e6:.0f} MB a token, at {share:.0%} of the memory's rate")


if __name__ == "__main__":
    main()
