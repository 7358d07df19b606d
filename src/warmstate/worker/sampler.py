"""Chooses one token from one row of logits. The result depends on nothing but its arguments."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from warmstate.plan import Draw, Sample

Floats = NDArray[np.float32]
BLOCK = 512
GREEDY_BELOW = 1e-5


class SamplingError(Exception):
    pass


def sample(logits: Floats, draw: Draw, position: int, known_tokens: int) -> Sample:
    """Log-probabilities are the model's own, before penalties, bias and temperature."""
    scores = _adjust(logits, draw, known_tokens)
    token = int(scores.argmax())
    if not np.isfinite(scores[token]):
        raise SamplingError("no token can be drawn: the logits are not finite, or the grammar allows none")
    if draw.sampling.temperature >= GREEDY_BELOW and draw.sampling.top_k != 1:
        token = _draw(scores, draw, _uniform(draw.sampling.seed, position))
    if draw.sampling.logprobs is None:
        return Sample(token)
    peak = logits.max()
    normaliser = float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))
    best = _largest(logits[:known_tokens], draw.sampling.logprobs).tolist()
    return Sample(
        token, float(logits[token]) - normaliser, [(i, float(logits[i]) - normaliser) for i in best]
    )


def _adjust(logits: Floats, draw: Draw, known_tokens: int) -> Floats:
    sampling, scores = draw.sampling, logits.copy()
    if draw.history is not None:
        seen = np.unique(draw.history)
        penalty = np.float32(sampling.repetition_penalty)
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        generated, counts = np.unique(draw.history[draw.prompt_length :], return_counts=True)
        scores[generated] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if sampling.logit_bias:
        scores[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
    if draw.allowed is not None:
        scores[
            np.unpackbits(draw.allowed.view(np.uint8), count=len(scores), bitorder="little") == 0
        ] = -np.inf
    scores[known_tokens:] = -np.inf
    return scores


def _largest(scores: Floats, count: int) -> NDArray[np.intp]:
    """The best `count` tokens, best first. The count-th largest block maximum bounds them from below."""
    if count == 0:
        return np.empty(0, np.intp)
    peaks = np.maximum.reduceat(scores, np.arange(0, len(scores), BLOCK))
    pool = peaks if count <= len(peaks) else scores
    floor = np.partition(pool, -min(count, len(pool)))[-min(count, len(pool))]
    candidates = np.flatnonzero(scores >= max(floor, np.finfo(np.float32).min))
    return candidates[np.argsort(-scores[candidates], kind="stable")[:count]]


def _draw(scores: Floats, draw: Draw, uniform: float) -> int:
    sampling = draw.sampling
    candidates = _largest(scores, sampling.top_k) if 0 < sampling.top_k < len(scores) else None
    weights = scores if candidates is None else scores[candidates]
    weights = np.exp((weights - weights.max()) / np.float32(sampling.temperature))
    floor = sampling.min_p
    if sampling.top_p < 1:
        # Tokens below this bound cannot add up to 1 - top_p, so they need no sorting.
        mass = float(weights.sum(dtype=np.float64))
        ranked = np.sort(weights[weights >= (1 - sampling.top_p) * mass / len(weights) * 0.99])[::-1]
        floor = max(floor, float(ranked[_first_past(ranked, sampling.top_p * mass)]))
    if floor:
        weights *= weights >= np.float32(floor)
    chosen = _first_past(weights, uniform * float(weights.sum(dtype=np.float64)))
    return chosen if candidates is None else int(candidates[chosen])


def _first_past(weights: Floats, mass: float) -> int:
    """The first entry at which the running sum exceeds `mass`, or the last one that has any weight."""
    start = 0
    for width in (BLOCK, 1):
        sums = np.add.reduceat(weights, np.arange(0, len(weights), width)).astype(np.float64)
        running = sums.cumsum()
        index = min(int(running.searchsorted(mass, side="right")), int(np.flatnonzero(sums)[-1]))
        mass = max(0.0, mass - (running[index] - sums[index]))
        start, weights = start + index * width, weights[index * width : (index + 1) * width]
    return start


def _uniform(seed: int, position: int) -> float:
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53
