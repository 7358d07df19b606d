"""These parameters say how tokens are chosen."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from warmstate.errors import RequestError

MAX_LOGPROBS = 20


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0  # Both 0 and -1 mean no limit.
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    repeat_last_n: int = -1  # The penalties count only so many of the last tokens. -1 means all.
    seed: int = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    suppress_tokens: Sequence[int] = ()  # These are never drawn, whatever their bias.
    logprobs: int | None = None  # So many alternatives are reported beside the chosen token.

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, 100)
        check_number("top_k", self.top_k, -1, math.inf, whole=True)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("repetition_penalty", self.repetition_penalty, 0.01, 100)
        check_number("repeat_last_n", self.repeat_last_n, -1, math.inf, whole=True)
        check_number("seed", self.seed, -(2**63), 2**64 - 1, whole=True)
        if self.logprobs is not None:
            check_number("logprobs", self.logprobs, 0, MAX_LOGPROBS, whole=True)
        for bias in self.logit_bias.values():
            check_number("logit_bias", bias, -100, 100)
        for token in self.suppress_tokens:
            check_number("suppress_tokens", token, 0, 2**31, whole=True)

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


def check_number(name: str, value: object, low: float, high: float, whole: bool = False) -> None:
    kinds = int if whole else int | float
    if isinstance(value, bool) or not isinstance(value, kinds) or not low <= value <= high:
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        kind = "a whole number" if whole else "a number"
        raise RequestError(f"{name} must be {kind} {limits}, not {value!r}", name)
