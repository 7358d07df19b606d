"""The program of reciting.py's server. It is kept apart from the clients, which are slow to import."""

import json
import re
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path

RESULT = re.compile(
    r"<tool_response>|>ipython<|<\|tool_response>|<\|start\|>(?:functions\.|tool )"
    r"|<\|im_start\|>tool(?:\n<tool_response>)?|<\|message_tool\|>"
)


class Recital:
    def __init__(self, text, unruly, bundle):
        self._tokenizer, self._unruly = bundle.tokenizer, unruly
        self._tokens = [*self._tokenizer.encode(text).ids, bundle.stop_tokens[0]]

    def next_token(self, allowed):
        def is_allowed(token):
            return self._unruly or allowed is None or allowed[token // 32] >> token % 32 & 1

        if is_allowed(self._tokens[0]):
            return self._tokens.pop(0)
        # A grammar may want the same text in other tokens.
        *rest, end = self._tokens
        text = self._tokenizer.decode(rest)
        for length in range(min(len(text), 32), 0, -1):
            first = self._tokenizer.encode(text[:length]).ids
            if len(first) == 1 and is_allowed(first[0]):
                self._tokens = [*self._tokenizer.encode(text[length:]).ids, end]
                return first[0]
        raise LookupError(f"the grammar forbids {text[:40]!r}")


def main():
    from warmstate import cli
    from warmstate.core import client
    from warmstate.executor import runner

    scripts, recitals, seeds, sample = Path(sys.argv.pop(1)), {}, count(1 << 63), runner.sample

    def recite(logits, rules, position, known_tokens):
        drawn = sample(logits, rules, position, known_tokens)
        if rules.sampling.seed not in recitals:
            return drawn
        try:
            return replace(drawn, token=recitals[rules.sampling.seed].next_token(rules.allowed))
        except LookupError as error:
            raise runner.SamplingError(str(error)) from None

    class RecitingClient(client.CoreClient):
        def __init__(self, model, options, isolated, **rest):
            super().__init__(model, options, False, **rest)

        def submit(self, requests, past_limit=False):
            return super().submit(
                [(self._with_script(request), listener) for request, listener in requests], past_limit
            )

        def _with_script(self, request):
            prompt = self.bundle.tokenizer.decode(request.prompt.tolist())
            named = re.search(r"Follow script ([0-9a-f]{16})", prompt)
            if named is None:
                return request
            script, seed = json.loads((scripts / named[1]).read_text()), next(seeds)
            turn = len(RESULT.findall(prompt[named.end() :]))
            text = script["replies"][min(turn, len(script["replies"]) - 1)]
            if (chat := request.output.chat) and not chat.in_reasoning and not script["unruly"]:
                text = text.split("</think>\n\n", 1)[-1]
            recitals[seed] = Recital(text, script["unruly"], self.bundle)
            return replace(request, sampling=replace(request.sampling, seed=seed))

    runner.sample, client.CoreClient = recite, RecitingClient
    sys.exit(cli.main())


if __name__ == "__main__":
    main()
