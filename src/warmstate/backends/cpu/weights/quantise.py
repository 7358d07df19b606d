"""This module quantises float weights at load, searching each group of 32 for the scale that loses least."""

from typing import NamedTuple

import numpy as np

from warmstate.backends.cpu.runtime.compiler import Compiler, Kernel
from warmstate.backends.cpu.runtime.simd import (
    absolute,
    floats,
    fma,
    load,
    maximum,
    minimum,
    nearest,
    splat,
    store,
    where_less,
)
from warmstate.backends.cpu.runtime.stages import Stages
from warmstate.backends.cpu.runtime.threads import Threads
from warmstate.backends.cpu.weights.formats import FORMATS, GROUP, GROUPS_PER_HEADER, Codes
from warmstate.backends.matrix import Floats

CANDIDATES = 20


class SearchArgs(NamedTuple):
    """A task is 16 groups, one in each lane."""

    values: int  # The shape is [task][GROUP][16].
    top_code: int
    scales: int  # The kernel writes each group's scale here.
    minimums: int  # The affine search writes each group's minimum here.


def search_symmetric(args: SearchArgs, task: int, scratch: int) -> None:
    """Tries 8-bit scales that put the largest weight at or near the code -128, and keeps the best."""
    x = floats(args.values + 64 * GROUP * task)
    extreme = splat(1e-30)
    for i in range(GROUP):
        extreme = where_less(absolute(extreme), absolute(load(x, 16 * i)), load(x, 16 * i), extreme)
    best_scale = splat(0.0)
    least_error = splat(np.inf)
    for candidate in range(CANDIDATES):
        scale = extreme / splat(0.25 * candidate - 128.25)
        # Veltkamp's splitting rounds it to the 11 bits of a float16.
        spread = scale * splat(8193.0)
        scale = spread - (spread - scale)
        inverse = splat(1.0) / scale
        error = splat(0.0)
        for i in range(GROUP):
            code = minimum(maximum(nearest(load(x, 16 * i) * inverse), splat(-128.0)), splat(127.0))
            miss = code * scale - load(x, 16 * i)
            error = fma(miss, miss, error)
        best_scale = where_less(error, least_error, scale, best_scale)
        least_error = minimum(error, least_error)
    store(floats(args.scales), 16 * task, best_scale)


def search_affine(args: SearchArgs, task: int, scratch: int) -> None:
    """Tries several grids, fits scale and minimum to each by least squares, and keeps the best."""
    x = floats(args.values + 64 * GROUP * task)
    top = splat(args.top_code)
    low = splat(0.0)
    high = splat(0.0)
    sum_x = splat(0.0)
    sum_xx = splat(0.0)
    for i in range(GROUP):
        value = load(x, 16 * i)
        low = minimum(low, value)
        high = maximum(high, value)
        sum_x = sum_x + value
        sum_xx = fma(value, value, sum_xx)
    best_scale = (high - low) / top
    best_base = low
    least_error = splat(np.inf)
    for candidate in range(CANDIDATES):  # There are five spacings, each with four shifts.
        inverse = splat(args.top_code - 0.6 + 0.4 * (candidate // 4)) / maximum(high - low, splat(1e-30))
        shift = splat(0.2 - 0.2 * (candidate % 4))
        sum_q = splat(0.0)
        sum_qq = splat(0.0)
        sum_qx = splat(0.0)
        for i in range(GROUP):
            value = load(x, 16 * i)
            code = minimum(maximum(nearest(fma(value - low, inverse, shift)), splat(0.0)), top)
            sum_q = sum_q + code
            sum_qq = fma(code, code, sum_qq)
            sum_qx = fma(code, value, sum_qx)
        count = splat(GROUP)
        scale = (count * sum_qx - sum_q * sum_x) / (count * sum_qq - sum_q * sum_q)
        base = (sum_x - scale * sum_q) / count
        # The minimum is stored unsigned and subtracted, so only a base below zero will do.
        error = where_less(base, splat(0.0), sum_xx - scale * sum_qx - base * sum_x, splat(np.inf))
        best_scale = where_less(error, least_error, scale, best_scale)
        best_base = where_less(error, least_error, base, best_base)
        least_error = where_less(error, least_error, error, least_error)
    store(floats(args.scales), 16 * task, best_scale)
    store(floats(args.minimums), 16 * task, splat(0.0) - best_base)


def search_kernel(format_name: str, compiler: Compiler) -> Kernel:
    return compiler.kernel(search_symmetric if FORMATS[format_name].bits == 8 else search_affine)


def quantise(values: Floats, format_name: str, compiler: Compiler, threads: Threads) -> Codes:
    """Quantises to Q8_0, Q4_K or Q5_K. `values` has a multiple of 16 rows, and of 32 columns."""
    bits = FORMATS[format_name].bits
    groups = values.reshape(len(values), -1, GROUP)
    lanes = np.ascontiguousarray(values.reshape(-1, 16, GROUP).transpose(0, 2, 1))
    scales = np.empty(groups.shape[:2], np.float32)
    minimums = np.empty_like(scales)
    top_code = 2**bits - 1
    args = SearchArgs(lanes.ctypes.data, top_code, scales.ctypes.data, minimums.ctypes.data)
    stages = Stages()
    stages.add(search_kernel(format_name, compiler), len(lanes), args)
    threads.run_alone(stages)
    if bits == 8:
        return _symmetric_codes(groups, scales)
    return _affine_codes(groups, scales, minimums, top_code)


def _symmetric_codes(groups: Floats, scales: Floats) -> Codes:
    halves = scales.astype(np.float16)[..., None]
    signed = _round(groups * _inverse(halves.astype(np.float32)), -128, 127).astype(np.int8)
    return Codes(signed.view(np.uint8).reshape(len(groups), -1), halves.view(np.uint8))


def _affine_codes(groups: Floats, scales: Floats, minimums: Floats, top_code: int) -> Codes:
    """A scale or minimum is stored as a byte, times a float16 factor that the groups of a header share."""
    pairs = np.stack([scales, minimums], axis=2)
    peaks = np.maximum.reduceat(pairs, np.arange(0, pairs.shape[1], GROUPS_PER_HEADER), axis=1)
    factors = np.nextafter((peaks / 255).astype(np.float16), np.float16(np.inf))
    group_factors = np.repeat(factors.astype(np.float32), GROUPS_PER_HEADER, axis=1)[:, : pairs.shape[1]]
    small = _round(pairs / group_factors, 0, 255)
    stored = small * group_factors
    codes = _round((groups + stored[..., 1:]) * _inverse(stored[..., :1]), 0, top_code).astype(np.uint8)
    return Codes(codes.reshape(len(groups), -1), small.astype(np.uint8), factors.view(np.uint8))


def _round(values: Floats, low: int, high: int) -> Floats:
    return np.clip(np.rint(values, out=values), low, high, out=values)


def _inverse(values: Floats) -> Floats:
    inverse: Floats = np.divide(1, values, out=np.zeros_like(values), where=values != 0)
    return inverse
