"""This module prefetches a long run of bytes that a kernel reads in order.

Intel's cores read ahead within each page by themselves, but only a few lines at a time, so several pages must
be under way at once to reach memory's rate. Each page is therefore fetched a part at a time, while the
`HOST.prefetched_pages` pages before it are read.
"""

from warmstate.backends.cpu.runtime.host import HOST
from warmstate.backends.cpu.runtime.simd import I8, I64, Builder, Value, at, emit_prefetch

PAGE_BYTES = 4096
LINE_BYTES = 64
FIRST_LEVEL = 3  # Only a prefetch into this cache makes the processor read ahead too.
SECOND_LEVEL = 2  # The L2 cache can wait for more lines at once than the L1 cache.
NON_TEMPORAL = 0  # The line is read once, so it need push nothing out of the larger caches.


def emit_stream_prefetches(b: Builder, position: Value, consumed_bytes: int, end: Value) -> None:
    """Prefetches as much as a loop's turn reads from `position` on. The run stops at the address `end`."""
    pages = HOST.prefetched_pages
    address = b.ptrtoint(position, I64)
    within_page = b.urem(address, I64(PAGE_BYTES))
    start = b.inttoptr(b.add(b.sub(address, within_page), b.udiv(within_page, I64(pages))), I8.as_pointer())
    level = FIRST_LEVEL if pages > 1 else NON_TEMPORAL if HOST.non_temporal else SECOND_LEVEL
    # What lies past the end is likely to be another thread's.
    with b.if_then(b.icmp_signed("<", address, b.sub(end, I64(pages // 2 * PAGE_BYTES)))):
        for line in range(0, consumed_bytes // pages, LINE_BYTES):
            for page in range(1, pages + 1):
                fetched_bytes = (pages - page) * PAGE_BYTES // pages
                emit_prefetch(b, at(b, start, page * PAGE_BYTES + fetched_bytes + line, I8), level)
