"""Rounds float weights to few bits at load, searching each group of 32 for the scale that loses least."""

import numpy as np

from warmstate.kernels.cpu.runtime.compiler import Compiler
from warmstate.kernels.cpu.runtime.simd import (
    Pointer,
    absolute,
    floats,
    fma,
    load,
    maximum,
    minimum,
    nearest,
    splat,
    store,
    unpack,
    where_less,
)
from warmstate.kernels.cpu.runtime.threads import Jobs, Threads
from warmstate.kernels.cpu.weights.formats import FORMATS, GROUP, GROUPS_PER_HEADER
from warmstate.kernels.cpu.weights.packing import Codes
from warmstate.kernels.matrix import Floats

CANDIDATES = 20


def search_symmetric(job: Pointer, task: int, scratch: int) -> None:
    """For 8 bits. A task is 16 groups, one in each lane."""
    values, scales = unpack(job, 2)
    x, extreme = floats(values + 64 * GROUP * task), splat(1e-30)
    for i in range(GROUP):
        extreme = where_less(absolute(extreme), absolute(load(x, 16 * i)), load(x, 16 * i), extreme)
    best, least = splat(0.0), splat(np.inf)
    for candidate in range(CANDIDATES):
        scale = extreme / splat(0.25 * candidate - 128.25)
        spread = scale * splat(8193.0)
        scale = spread - (spread - scale)  # rounded to the 11 bits of a float16
        inverse, error = splat(1.0) / scale, splat(0.0)
        for i in range(GROUP):
            code = minimum(maximum(nearest(load(x, 16 * i) * inverse), splat(-128.0)), splat(127.0))
            miss = code * scale - load(x, 16 * i)
            error = fma(miss, miss, error)
        best, least = where_less(error, least, scale, best), minimum(error, least)
    store(floats(scales), 16 * task, best)


def search_affine(job: Pointer, task: int, scratch: int) -> None:
    """Tries several grids, fits scale and minimum to each one's codes by least squares, and keeps
    the best.
    """
    values, scales, minimums, levels = unpack(job, 4)
    x, top = floats(values + 64 * GROUP * task), splat(levels)
    low, high, sum_x, sum_xx = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
    for i in range(GROUP):
        value = load(x, 16 * i)
        low, high, sum_x, sum_xx = (
            minimum(low, value),
            maximum(high, value),
            sum_x + value,
            fma(value, value, sum_xx),
        )
    best_scale, best_low, least = (high - low) / top, low, splat(np.inf)
    for candidate in range(CANDIDATES):
        inverse = splat(levels - 0.6 + 0.4 * (candidate // 4)) / maximum(high - low, splat(1e-30))
        shift = splat(0.2 - 0.2 * (candidate % 4))
        sum_q, sum_qq, sum_qx = splat(0.0), splat(0.0), splat(0.0)
        for i in range(GROUP):
            value = load(x, 16 * i)
            code = minimum(maximum(nearest(fma(value - low, inverse, shift)), splat(0.0)), top)
            sum_q, sum_qq, sum_qx = sum_q + code, fma(code, code, sum_qq), fma(code, value, sum_qx)
        count = splat(GROUP)
        scale = (count * sum_qx - sum_q * sum_x) / (count * sum_qq - sum_q * sum_q)
        base = (sum_x - scale * sum_q) / count
        error = where_less(base, splat(0.0), sum_xx - scale * sum_qx - base * sum_x, splat(np.inf))
        best_scale, best_low = (
            where_less(error, least, scale, best_scale),
            where_less(error, least, base, best_low),
        )
        least = where_less(error, least, error, least)
    store(floats(scales), 16 * task, best_scale)
    store(floats(minimums), 16 * task, splat(0.0) - best_low)


def quantise(values: Floats, format_name: str, compiler: Compiler, threads: Threads) -> Codes:
    """`values` is [a multiple of 16 rows, a multiple of 32 inputs]. The format is Q8_0, Q4_K or Q5_K."""
    rows, bits = len(values), FORMATS[format_name].bits
    groups = values.reshape(rows, -1, GROUP)
    lanes = np.ascontiguousarray(values.reshape(-1, 16, GROUP).transpose(0, 2, 1))
    scales, minimums = np.empty((2, *groups.shape[:2]), np.float32)
    jobs, kernel = Jobs(), compiler.address(search_symmetric if bits == 8 else search_affine)
    jobs.add(kernel, len(lanes), lanes.ctypes.data, scales.ctypes.data, minimums.ctypes.data, 2**bits - 1)
    threads.run_alone(jobs)
    if bits == 8:
        halves = scales.astype(np.float16)[..., None]
        signed = _round(groups * _inverse(halves.astype(np.float32)), -128, 127).astype(np.int8)
        return Codes(signed.view(np.uint8).reshape(rows, -1), halves.view(np.uint8))

    pairs = np.stack([scales, minimums], axis=2)
    peaks = np.maximum.reduceat(pairs, np.arange(0, pairs.shape[1], GROUPS_PER_HEADER), axis=1)
    factors = np.nextafter((peaks / 255).astype(np.float16), np.float16(np.inf))
    spread = np.repeat(factors.astype(np.float32), GROUPS_PER_HEADER, axis=1)[:, : pairs.shape[1]]
    small = _round(pairs / spread, 0, 255)
    stored = small * spread
    codes = _round((groups + stored[..., 1:]) * _inverse(stored[..., :1]), 0, 2**bits - 1)
    return Codes(codes.astype(np.uint8).reshape(rows, -1), small.astype(np.uint8), factors.view(np.uint8))


def _round(values: Floats, low: int, high: int) -> Floats:
    return np.clip(np.rint(values, out=values), low, high, out=values)


def _inverse(values: Floats) -> Floats:
    inverse: Floats = np.divide(1, values, out=np.zeros_like(values), where=values != 0)
    return inverse
