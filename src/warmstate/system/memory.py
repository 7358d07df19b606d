"""This module reserves address space, and manages the pages behind it."""

import contextlib
import ctypes
import mmap
import os
import sys
import weakref

import numpy as np
from numpy.typing import NDArray

if sys.platform == "win32":
    from warmstate.system import win32

PAGE_BYTES = mmap.PAGESIZE
MAP_FIXED = 0x10  # macOS and Linux have the same value.


def release_free_heap() -> None:
    """Hands the heap's free pages back to the system. Only glibc keeps them, and only it has this call."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def advise_huge_pages(mapping: mmap.mmap, wanted: bool = True) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):  # Some kernels and Python builds lack them.
            mapping.madvise(mmap.MADV_HUGEPAGE if wanted else mmap.MADV_NOHUGEPAGE)


if sys.platform == "win32":

    class Reservation:
        """Windows charges what is committed, written or not, to its memory and paging file."""

        def __init__(self, size_bytes: int, huge_pages: bool) -> None:
            self._address = win32.virtual_alloc(None, size_bytes, win32.MEM_RESERVE, win32.PAGE_READWRITE)
            self._committed_bytes = 0
            memory = (ctypes.c_uint8 * size_bytes).from_address(self._address)
            # Nothing is freed at exit, when a kernel's thread may still run.
            weakref.finalize(memory, win32.virtual_free, self._address, 0, win32.MEM_RELEASE).atexit = False
            self.bytes: NDArray[np.uint8] = np.ctypeslib.as_array(memory)

        def commit(self, size_bytes: int) -> None:
            size_bytes = min(size_bytes, len(self.bytes))
            if size_bytes > self._committed_bytes:
                self._commit(self._committed_bytes, size_bytes)
                self._committed_bytes = size_bytes

        def release(self, start: int, stop: int) -> None:
            stop = min(stop, self._committed_bytes)
            if stop > start:
                win32.virtual_free(self._address + start, stop - start, win32.MEM_DECOMMIT)
                self._commit(start, stop)

        def _commit(self, start: int, stop: int) -> None:
            win32.virtual_alloc(self._address + start, stop - start, win32.MEM_COMMIT, win32.PAGE_READWRITE)

else:

    class Reservation:
        """A reservation is zeros that take memory only where written. It lasts as long as `bytes` does."""

        def __init__(self, size_bytes: int, huge_pages: bool) -> None:
            flags = mmap.MAP_PRIVATE
            if sys.platform == "linux":
                flags |= getattr(mmap, "MAP_NORESERVE", 0x4000)  # Older Pythons lack the name.
            self._mapping = mmap.mmap(-1, size_bytes, flags=flags)
            advise_huge_pages(self._mapping, huge_pages)
            self.bytes: NDArray[np.uint8] = np.frombuffer(self._mapping, np.uint8)

        def commit(self, size_bytes: int) -> None:
            """Call this before using the first `size_bytes` bytes. Only Windows has anything to do."""

        def release(self, start: int, stop: int) -> None:
            """Returns whole pages to the system, after which they read as zeros again."""
            if sys.platform == "linux":
                self._mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)
            else:  # On macOS that advice frees nothing.
                _map_afresh(self.bytes[start:stop])

    def _map_afresh(pages: NDArray[np.uint8]) -> None:
        call = ctypes.CDLL(None, use_errno=True).mmap
        call.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
        call.restype = ctypes.c_void_p
        address = pages.ctypes.data
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANON | MAP_FIXED
        if call(address, len(pages), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
