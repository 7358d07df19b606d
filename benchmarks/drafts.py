"""How much drafts speed up the decoding of a recorded conversation's replies.

    python -m benchmarks.drafts MODEL TRANSCRIPT [--json]

The real engine runs, and only the sampler's choice is replaced by the recorded token. The text is therefore
another model's. Passages are taken evenly from all the replies' tokens until the time is up. Each is played
with drafts and without, after the tokens that came just before it.
"""

import argparse
import json
import time
from bisect import bisect_right
from collections import Counter
from dataclasses import replace
from itertools import accumulate, count
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from warmstate import Engine
from warmstate.errors import WarmstateError
from warmstate.executor import runner
from warmstate.frontend.messages import Conversation
from warmstate.frontend.prompt.builder import PromptBuilder
from warmstate.protocols.saved_requests import read_request, read_saved
from warmstate.system.progress import ProgressBar

PASSAGE_TOKENS = 320
GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples spread evenly, however many are taken


class Turn(NamedTuple):
    conversation: Conversation
    message: int
    reply: list


class Piece(NamedTuple):
    prompt: list
    reply: list


class Transcript:
    def __init__(self, path, frontend):
        self._tokenizer, self._template = frontend.bundle.tokenizer, frontend.builder.template
        self._builder = PromptBuilder(self._tokenizer, self._template, max_tokens=1 << 30)
        self._end = frontend.bundle.stop_tokens[:1]
        self.turns = []
        for _, record in read_saved(path):
            conversation = read_request(record, placeholders=True).input
            if isinstance(conversation, Conversation):
                self._add(conversation)
        if not self.turns:
            raise WarmstateError(f"{path} has no conversation with a reply")
        self._ends = list(accumulate(len(turn.reply) for turn in self.turns))

    def _add(self, conversation):
        conversation = replace(conversation, template_options={"enable_thinking": False})
        for number, message in enumerate(conversation.messages):
            if number and message.role == "assistant":
                calls = "\n".join(
                    self._template.tool_format.write(c.name, c.arguments) for c in message.calls
                )
                text = "\n\n".join(filter(None, [message.content.strip(), calls]))
                self.turns.append(Turn(conversation, number, [*self._tokenizer.encode(text).ids, *self._end]))

    def passages(self, context):
        """No token comes twice."""
        taken = []
        for number in range(1, 4 * self._ends[-1] // PASSAGE_TOKENS + 2):
            start = int(number * GOLDEN_RATIO % 1 * max(0, self._ends[-1] - PASSAGE_TOKENS))
            if all(abs(start - other) >= PASSAGE_TOKENS for other in taken):
                taken.append(start)
                yield list(self._pieces(start, context))

    def _pieces(self, start, context):
        """A passage may begin inside a reply, and go on through the next ones."""
        first = bisect_right(self._ends, start)
        skipped = start - self._ends[first] + len(self.turns[first].reply)
        left, cut = PASSAGE_TOKENS, None
        for turn in self.turns[first:]:
            history = replace(turn.conversation, messages=turn.conversation.messages[: turn.message])
            prompt = self._builder.build(history).tokens.tolist() + turn.reply[:skipped]
            if cut is None or not 0 < len(prompt) - cut <= 1.5 * context or turn.message < 3:
                cut = max(0, len(prompt) - context)
            reply = turn.reply[skipped : skipped + left]
            yield Piece(prompt[cut:], reply)
            skipped, left = 0, left - len(reply)
            if not left:
                return


def play(engine, piece, drafter):
    """Returns the seconds from the first token to the last, and the completion."""
    sample = runner.sample

    def recorded(logits, rules, position, known_tokens):
        drawn = sample(logits, rules, position, known_tokens)
        return replace(drawn, token=piece.reply[position - len(piece.prompt)])

    options = {"max_tokens": len(piece.reply), "ignore_eos": True, "temperature": 0.7, "top_k": 20}
    engine._client.use_drafter(drafter)
    with patch.object(runner, "sample", recorded):
        times, deltas = zip(
            *((time.perf_counter(), d) for d in engine.stream(piece.prompt, **options)), strict=True
        )
    assert list(deltas[-1].completion.tokens) == piece.reply
    return times[-1] - times[0], deltas[-1].completion


def measure(engine, transcript, context, deadline):
    drafter, total, turns = engine._client.use_drafter(None), Counter(), count()
    longest = 0.0
    with ProgressBar(desc="writing", unit=" tokens") as bar:
        for passage in transcript.passages(context):
            for piece in passage:
                started = time.monotonic()
                if started + longest > deadline and total["tokens"]:
                    return total
                modes = [("drafted", drafter), ("plain", None)]
                for name, chosen in modes if next(turns) % 2 else reversed(modes):
                    seconds, completion = play(engine, piece, chosen)
                    total[name] += seconds
                    total["accepted"] += completion.accepted_drafts
                    total["rejected"] += completion.rejected_drafts
                total["tokens"] += len(piece.reply) - 1  # the first comes with the prompt
                longest = max(longest, time.monotonic() - started)
                bar.update(len(piece.reply))
            total["passages"] += 1
    return total


def main():
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("transcript", type=Path, help="saved requests, as `warmstate warm` reads them")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--seconds", type=float, default=500, help="in all; default: 500")
    parser.add_argument("--context", type=int, default=4096, help="tokens before a passage; default: 4096")
    parser.add_argument("--quantize", choices=("int8", "int4"))
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    try:
        with Engine(arguments.model, quantize=arguments.quantize, threads=arguments.threads) as engine:
            transcript = Transcript(arguments.transcript, engine._frontend)
            context = min(
                arguments.context, (engine._frontend.limits.max_model_len - PASSAGE_TOKENS) * 2 // 3
            )
            total = measure(engine, transcript, context, started + arguments.seconds)
    except WarmstateError as error:
        parser.exit(1, f"{error}\n")
    if not total["tokens"]:
        parser.exit(1, f"{arguments.transcript} has no reply of more than one token\n")
    figures = {
        "speedup": round(total["plain"] / total["drafted"], 3),
        "tokens_per_step": round(total["tokens"] / (total["tokens"] - total["accepted"]), 3),
        "plain_tokens_per_second": round(total["tokens"] / total["plain"], 1),
        "drafted_tokens_per_second": round(total["tokens"] / total["drafted"], 1),
        **{name: total[name] for name in ("tokens", "passages", "accepted", "rejected")},
    }
    lines = (f"{name.replace('_', ' ')}: {value}" for name, value in figures.items())
    print(json.dumps(figures) if arguments.json else "\n".join(lines))


if __name__ == "__main__":
    main()
