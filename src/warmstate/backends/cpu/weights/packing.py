"""Rearranges rows of weights into the panels of formats.py. No value changes."""

from dataclasses import dataclass

import numpy as np

from warmstate.backends.cpu.weights.formats import (
    FORMATS,
    GROUP,
    GROUPS_PER_HEADER,
    PANEL,
    STEPS,
    WEAVE,
    code_fields,
)
from warmstate.backends.matrix import Bytes


@dataclass(frozen=True)
class Codes:
    """Quantised rows, taken apart. Every field holds raw bytes."""

    codes: Bytes  # [rows, depth]
    scales: Bytes  # [rows, groups, bytes]: the scales, then the minimum
    factors: Bytes | None = None  # [rows, headers, bytes]


def bit_fields(data: Bytes, run: int, bits: int) -> Bytes:
    """Each run of bytes gives its lowest bit fields first, then the next higher ones, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (data.reshape(len(data), -1, 1, run) >> shifts & np.uint8(2**bits - 1)).reshape(len(data), -1)


def pack_floats(data: Bytes, format_name: str, depth: int) -> Bytes:
    """`data` is [whole blocks of rows, row bytes]."""
    layout = FORMATS[format_name]
    data = np.pad(data, ((0, 0), (0, depth * layout.bits // 8 - data.shape[1])))
    units = data.view(np.uint16 if format_name == "F16" else np.uint32)
    slices = units.reshape(len(units) // (WEAVE * PANEL), WEAVE, PANEL, depth // layout.slice_inputs, -1)
    # To [weave, slice, panel, unit, lane].
    return np.ascontiguousarray(slices.transpose(0, 3, 1, 4, 2)).view(np.uint8)


def pack_codes(parts: Codes, format_name: str) -> Bytes:
    layout = FORMATS[format_name]
    panels = len(parts.codes) // PANEL
    groups = parts.codes.shape[1] // GROUP
    steps = np.ascontiguousarray(parts.codes).view(np.uint32).reshape(panels, PANEL, groups, STEPS)
    vectors = np.ascontiguousarray(steps.transpose(3, 0, 2, 1))  # [step, panel, group, lane]
    if layout.bits < 8:
        whole = vectors
        vectors = np.zeros((layout.bits, *whole.shape[1:]), np.uint32)
        for step in range(STEPS):
            for field in code_fields(layout.bits, step):
                mask = (2**field.width - 1) * 0x01010101
                vectors[field.vector] |= (whole[step] >> field.place & mask) << field.position
    vectors = np.ascontiguousarray(vectors.transpose(1, 2, 0, 3))
    scales = _by_lane(parts.scales, 2 if layout.scales == "half" else 1)
    slices = np.concatenate(
        [scales.reshape(panels, groups, -1), vectors.view(np.uint8).reshape(panels, groups, -1)], axis=2
    )
    slices = _weave(slices)
    if parts.factors is None:
        return slices
    headers = _weave(_by_lane(parts.factors, 2))
    pieces = []
    for header in range(headers.shape[1]):
        following = slices[:, header * GROUPS_PER_HEADER : (header + 1) * GROUPS_PER_HEADER]
        pieces += [headers[:, header], following.reshape(len(slices), -1)]
    return np.concatenate(pieces, axis=1)


def _by_lane(values: Bytes, value_bytes: int) -> Bytes:
    """[rows, slices, bytes] to [panels, slices, values, lane, bytes of a value]."""
    rows, slices, _ = values.shape
    return values.reshape(rows // PANEL, PANEL, slices, -1, value_bytes).transpose(0, 2, 3, 1, 4)


def _weave(slices: Bytes) -> Bytes:
    """[panels, slices, ...] to [panels / WEAVE, slices, bytes]."""
    weaves = len(slices) // WEAVE
    count = slices.shape[1]
    return slices.reshape(weaves, WEAVE, count, -1).transpose(0, 2, 1, 3).reshape(weaves, count, -1)
