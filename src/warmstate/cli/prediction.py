"""Checks that a model makes sense, by how well it predicts a simple story.

The bar is the best that a model could do without reading the context: it would give each token the frequency
that it has in this very story. That needs no constant, and suits any tokenizer.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from warmstate.errors import RequestError

if TYPE_CHECKING:
    from warmstate.api.engine import Engine
    from warmstate.api.results import TokenLogprob

REQUEST = "Tell me a short, simple story about a girl who grows a garden."
TEXT = (
    "Once upon a time, there was a little girl who lived with her mother and father in a small house at the "
    "edge of the forest. One day in the spring, she decided to plant a garden. She dug a hole in the ground, "
    "put a seed in the hole, and covered it with soil. Every morning she went out to water it, and every "
    "night she looked out of the window before she went to bed. She waited on Monday, Tuesday, Wednesday, "
    "Thursday and Friday, but nothing happened. Her mother told her not to give up, because it takes a long "
    "time for a plant to grow. A few days later, the sun came out from behind the clouds, and she saw a "
    "tiny green leaf. By the end of the summer, the garden was full of flowers, and the little girl was so "
    "happy that she could not wait to show them to all of her friends."
)


class Prediction(NamedTuple):
    bits: float  # for each token
    bits_without_context: float

    @property
    def makes_sense(self) -> bool:
        return self.bits < self.bits_without_context


def predict_story(engine: "Engine") -> Prediction:
    """Scores the story as plain text and as a reply, and returns the better: some models know only chats."""
    plain = engine.score(TEXT).prompt_logprobs[1:]  # with a BOS, the story's first token is scored too
    predictions = [_measure(plain)]
    messages = [{"role": "user", "content": REQUEST}, {"role": "assistant", "content": TEXT}]
    with contextlib.suppress(RequestError):  # a base model has no chat template
        chat = engine.chat(messages, continue_final_message=True, max_tokens=0, prompt_logprobs=0)
        predictions.append(_measure(chat.prompt_logprobs[-len(plain) :]))
    return min(predictions)


def _measure(scored: Sequence["TokenLogprob"]) -> Prediction:
    counts = Counter(each.token for each in scored)
    return Prediction(
        bits=-sum(each.logprob for each in scored) / math.log(2) / len(scored),
        bits_without_context=-sum(n * math.log2(n / len(scored)) for n in counts.values()) / len(scored),
    )
