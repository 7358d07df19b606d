"""The cache's real allocator decides, and the pool must always have lines for it."""

import random

import numpy as np
import pytest
import torch

from tests.backends.triton.interpreter import DEVICE
from warmstate.backends.batch import SequenceRows, token_indices
from warmstate.backends.triton.pool import PageTables, Pool, lines_needed
from warmstate.cache import CacheSpec
from warmstate.cache.allocator import Allocator
from warmstate.cache.windows import NO_WINDOW

LINE_BYTES, SLOT_LINES, BUDGET = 16, 37, 9000


@pytest.mark.parametrize(("page_size", "head_bytes"), [(1, 0), (5, 0), (1, 4)])
def test_kv_and_states_take_turns_in_one_budget_and_never_share_a_line(page_size, head_bytes):
    spec = CacheSpec(LINE_BYTES + head_bytes, SLOT_LINES * LINE_BYTES + head_bytes, BUDGET, page_size)
    sizes = spec.max_extents, spec.extent_tokens, spec.max_slots, SLOT_LINES
    kv = torch.empty(lines_needed(*sizes), LINE_BYTES // 4, device=DEVICE)
    assert kv.nbytes <= BUDGET + spec.state_bytes
    allocator, pool = Allocator(spec), Pool(kv, *sizes)
    tables, slots, most = [], [], [0, 0]
    on_device = PageTables(pool, page_size)
    for step in range(600):
        wants_slots = step // 60 % 2
        if tables and random.random() < (0.8 if wants_slots else 0.1):
            allocator.free_pages(tables.pop(random.randrange(len(tables))))
        if slots and random.random() < (0.1 if wants_slots else 0.8):
            allocator.free_slot(slots.pop(random.randrange(len(slots))))
        if wants_slots and allocator.fits(0, 1):
            slots.append(allocator.take_slot())
        elif not wants_slots and allocator.fits(count := random.randint(1, 60 // page_size), 0):
            tables.append(allocator.take_pages(count))
        extents, released = allocator.trim(BUDGET)[:2]
        pool.release(extents, released)
        if extents:
            on_device.forget()
        lines = [
            pool.token_lines(token_indices(each, page_size, 0, len(each) * page_size)) for each in tables
        ]
        if tables:
            on_device.update(
                [SequenceRows(0, 0, len(each) * page_size, each, [], NO_WINDOW) for each in tables]
            )
            sent = on_device.lines.cpu().numpy()
            assert all(np.array_equal(row[: len(own)], own) for row, own in zip(sent, lines, strict=False))
        taken = np.concatenate([[], *lines, *(pool.slot_lines(slot).cpu() for slot in slots)])
        assert len(set(taken)) == len(taken)
        most = np.maximum(most, [allocator.extents.used, len(slots)])
    assert list(most) == [spec.max_extents, spec.max_slots]
