"""Chooses one token from one row of logits. The result depends on nothing but its arguments."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.draws import PlainDraw
from warmstate.core.plan import Sample, SamplingRules
from warmstate.core.sampling import MAX_LOGPROBS, Sampling
from warmstate.core.scores import NO_TOKEN, SCORE, Scores

Floats = NDArray[np.float32]
BLOCK = 512
GREEDY_BELOW = 1e-5
NOTHING_TO_DRAW = "no token can be drawn: the logits are not finite, or the grammar allows none"


class SamplingError(Exception):
    pass


def sample(logits: Floats, rules: SamplingRules, position: int, known_tokens: int) -> Sample:
    """Draws a token. Its log-probabilities are the model's own, before penalties, bias and temperature."""
    token = _choose(logits, rules, position, known_tokens) if rules.drawn is None else rules.drawn
    if rules.sampling.logprobs is None:
        return Sample(token)
    return with_logprobs(token, logits, rules.sampling.logprobs, known_tokens)


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < GREEDY_BELOW or sampling.top_k == 1


def plain_top_k(rules: SamplingRules, known_tokens: int) -> int:
    """Returns how many of the model's own best tokens a draw chooses among, or 0 if it is not that simple."""
    sampling = rules.sampling
    is_changed = rules.history or sampling.logit_bias or sampling.suppress_tokens or rules.allowed is not None
    return 0 if is_changed else _candidate_count(sampling, known_tokens)


def plain_draw(rules: SamplingRules, position: int, known_tokens: int) -> PlainDraw:
    sampling = rules.sampling
    uniform = uniform_at(sampling.seed, position)
    return PlainDraw(
        plain_top_k(rules, known_tokens), sampling.temperature, sampling.top_p, sampling.min_p, uniform
    )


def with_logprobs(token: int, logits: Floats, alternatives: int, known_tokens: int) -> Sample:
    normaliser = _normaliser(logits)
    best = _largest(logits[:known_tokens], alternatives).tolist()
    top_logprobs = [(other, float(logits[other]) - normaliser) for other in best]
    return Sample(token, float(logits[token]) - normaliser, top_logprobs)


def score(logits: Floats, tokens: NDArray[np.int32], known_tokens: int) -> Scores:
    """Scores one given token for each row, with the very numbers that `sample` would report for it."""
    scores = np.zeros(len(tokens), SCORE)
    scores["top_tokens"] = NO_TOKEN
    for entry, row, token in zip(scores, logits, tokens, strict=True):
        entry["normaliser"] = _normaliser(row)
        if not np.isfinite(entry["normaliser"]):
            raise SamplingError("the prompt cannot be scored: the logits are not finite")
        entry["logit"] = row[token]
        entry["rank"] = 1 + np.count_nonzero(row[:known_tokens] > row[token])
        best = _largest(row[:known_tokens], MAX_LOGPROBS)
        entry["top_tokens"][: len(best)] = best
        entry["top_logits"][: len(best)] = row[best]
    return scores


def _choose(logits: Floats, rules: SamplingRules, position: int, known_tokens: int) -> int:
    sampling = rules.sampling
    scores = _adjust(logits, rules, known_tokens)
    count = _candidate_count(sampling, len(scores))
    if not count:
        return _draw(scores, _finite(scores.max()), sampling, position)
    candidates = _best_tokens(scores, count)
    if is_greedy(sampling):
        return int(candidates[0])
    weights = scores[candidates]
    return int(candidates[_draw(weights, weights[0], sampling, position)])


def _normaliser(logits: Floats) -> float:
    peak = logits.max()
    return float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))


def _candidate_count(sampling: Sampling, tokens: int) -> int:
    """Returns 0 if all tokens are candidates."""
    return 1 if is_greedy(sampling) else sampling.top_k if 0 < sampling.top_k < tokens else 0


def _finite(peak: np.float32) -> np.float32:
    if not np.isfinite(peak):
        raise SamplingError(NOTHING_TO_DRAW)
    return peak


def _adjust(logits: Floats, rules: SamplingRules, known_tokens: int) -> Floats:
    sampling = rules.sampling
    if plain_top_k(rules, known_tokens):
        return logits[:known_tokens]  # Nothing will write to them.
    scores = logits.copy()
    if rules.history:
        rules.history.penalise(scores, sampling)
    if bias := sampling.logit_bias:
        scores[list(bias)] += list(bias.values())
    if rules.allowed is not None:
        bits = np.unpackbits(rules.allowed.view(np.uint8), count=len(scores), bitorder="little")
        scores[bits == 0] = -np.inf
    scores[suppressed(sampling, known_tokens)] = -np.inf
    scores[known_tokens:] = -np.inf
    return scores


def suppressed(sampling: Sampling, known_tokens: int) -> NDArray[np.int64]:
    tokens = np.array(sampling.suppress_tokens, np.int64)
    return tokens[tokens < known_tokens]


def _block_peaks(scores: Floats) -> Floats:
    return np.maximum.reduceat(scores, np.arange(0, len(scores), BLOCK))


def _best_tokens(scores: Floats, count: int) -> NDArray[np.intp]:
    peaks = _block_peaks(scores)
    _finite(peaks.max())
    if count > 1:
        return _largest(scores, count, peaks)
    start = int(peaks.argmax()) * BLOCK
    return np.array([start + scores[start : start + BLOCK].argmax()])


def _largest(scores: Floats, count: int, peaks: Floats | None = None) -> NDArray[np.intp]:
    """Returns the best `count` tokens, best first. The count-th largest block peak is a lower bound."""
    if count == 0:
        return np.empty(0, np.intp)
    if peaks is None:
        peaks = _block_peaks(scores)
    pool = peaks if count <= len(peaks) else scores
    floor = np.partition(pool, -min(count, len(pool)))[-min(count, len(pool))]
    floor = max(floor, np.finfo(np.float32).min)
    near = (np.flatnonzero(peaks >= floor)[:, None] * BLOCK + np.arange(BLOCK)).ravel()
    near = near[: near.searchsorted(len(scores))]
    candidates: NDArray[np.intp] = near[scores[near] >= floor]
    return candidates[np.argsort(-scores[candidates], kind="stable")[:count]]


def _draw(weights: Floats, peak: np.float32, sampling: Sampling, position: int) -> int:
    """Draws one of these scores. It overwrites them, since a copy costs more than the arithmetic."""
    weights -= peak
    weights /= np.float32(sampling.temperature)
    np.exp(weights, out=weights)
    floor = sampling.min_p
    if sampling.top_p < 1:
        mass = float(weights.sum(dtype=np.float64))
        # Tokens below this bound cannot add up to 1 - top_p, so they need no sorting.
        bound = (1 - sampling.top_p) * mass / len(weights) * 0.99
        ranked = np.sort(weights.compress(weights >= bound))[::-1]
        floor = max(floor, float(ranked[_first_past(ranked, sampling.top_p * mass)]))
    if floor:
        weights *= weights >= np.float32(floor)
    return _first_past(weights, uniform_at(sampling.seed, position) * float(weights.sum(dtype=np.float64)))


def _first_past(weights: Floats, mass: float) -> int:
    """Returns the first entry at which the running sum exceeds `mass`, or the last one with any weight."""
    start = 0
    if len(weights) > BLOCK:
        block, mass = _search(np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)), mass)
        start = block * BLOCK
    return start + _search(weights[start : start + BLOCK], mass)[0]


def _search(weights: Floats, mass: float) -> tuple[int, float]:
    """Does the same for a short list, and also returns how much of the mass falls to that entry."""
    running = weights.cumsum(dtype=np.float64)
    index = int(running.searchsorted(mass, side="right"))
    if index == len(weights):
        index = int(np.flatnonzero(weights)[-1])
    return index, max(0.0, mass - (running.item(index) - weights.item(index)))


def uniform_at(seed: int, position: int) -> float:
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53
