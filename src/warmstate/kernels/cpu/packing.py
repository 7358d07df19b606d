"""Rearranges rows of weights into the panels of formats.py. No value changes."""

from dataclasses import dataclass

import numpy as np

from warmstate.kernels.cpu.formats import FORMATS, GROUP, GROUPS_PER_HEADER, PANEL, WEAVE
from warmstate.kernels.matrix import Bytes


@dataclass(frozen=True)
class Codes:
    """Quantised rows, taken apart. Every field holds raw bytes."""

    codes: Bytes  # [rows, depth]
    scales: Bytes  # [rows, groups, 2]: one float16, or two small integers
    factors: Bytes | None = None  # [rows, headers, 4]: two float16 that the small integers multiply


def pack_floats(data: Bytes, format_name: str, depth: int) -> Bytes:
    """`data` is [whole blocks of rows, row bytes]."""
    data = np.pad(data, ((0, 0), (0, depth * FORMATS[format_name].bits // 8 - data.shape[1])))
    units = data.view(np.uint16 if format_name == "F16" else np.uint32)
    turns = units.reshape(
        len(units) // (WEAVE * PANEL), WEAVE, PANEL, depth // FORMATS[format_name].turn_inputs, -1
    )
    return np.ascontiguousarray(turns.transpose(0, 3, 1, 4, 2)).view(np.uint8)


def pack_codes(parts: Codes, format_name: str) -> Bytes:
    layout = FORMATS[format_name]
    panels, groups = len(parts.codes) // PANEL, parts.codes.shape[1] // GROUP
    steps = np.ascontiguousarray(parts.codes).view(np.uint32).reshape(panels, PANEL, groups, 8)
    vectors = np.ascontiguousarray(steps.transpose(0, 2, 3, 1))  # [panel, group, step, lane]
    if layout.bits < 8:
        planes = [vectors[:, :, :4] & 0x0F0F0F0F | (vectors[:, :, 4:] & 0x0F0F0F0F) << 4]
        if extra := layout.bits - 4:
            high = (vectors >> 4 & 0x03030303).reshape(panels, groups, extra, 8 // extra, PANEL)
            shifts = np.arange(0, 8, extra, dtype=np.uint32)[:, None]
            planes.append(np.bitwise_or.reduce(high << shifts, axis=3))
        vectors = np.concatenate(planes, axis=2)
    scales = parts.scales.reshape(panels, PANEL, groups, 2)
    scales = scales.transpose(0, 2, 3, 1) if layout.two_level else scales.transpose(0, 2, 1, 3)
    records = np.concatenate(
        [scales.reshape(panels, groups, -1), vectors.view(np.uint8).reshape(panels, groups, -1)], axis=2
    )
    records = _weave(records)
    if parts.factors is None:
        return records
    headers = _weave(parts.factors.reshape(panels, PANEL, -1, 2, 2).transpose(0, 2, 3, 1, 4))
    pieces = []
    for header in range(headers.shape[1]):
        following = records[:, header * GROUPS_PER_HEADER : (header + 1) * GROUPS_PER_HEADER]
        pieces += [headers[:, header], following.reshape(len(records), -1)]
    return np.concatenate(pieces, axis=1)


def _weave(turns: Bytes) -> Bytes:
    """[panels, turns, ...] to [panels / WEAVE, turns, bytes]."""
    count = len(turns) // WEAVE, turns.shape[1]
    return turns.reshape(count[0], WEAVE, count[1], -1).transpose(0, 2, 1, 3).reshape(*count, -1)
