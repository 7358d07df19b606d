"""Threads for work that stops when nobody waits for it any more, or when it takes too long."""

import asyncio
import ctypes
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from warmstate.errors import RequestError

WORK_SECONDS = 20.0

T = TypeVar("T")


class Interrupted(BaseException):
    """Not an Exception, so that the code which it stops does not catch it."""


class _Work(Generic[T]):
    """A chat template is a program that we cannot make check a flag, so its thread is interrupted."""

    def __init__(self, function: Callable[[], T], on_start: Callable[[], object]) -> None:
        self._function = function
        self._on_start = on_start
        self._lock = threading.Lock()
        self._thread: int | None = None
        self._is_stopped = False

    def run(self) -> T:
        try:
            with self._lock:
                if self._is_stopped:
                    raise Interrupted
                self._on_start()
                self._thread = threading.get_ident()
            return self._function()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the request, until the next collection
            raise
        finally:
            with self._lock:
                self._thread = None
                _raise_in(threading.get_ident(), None)  # one that came too late must not hit the next work

    def stop(self) -> None:
        """Only once. A call into a library first runs to its end."""
        with self._lock:
            self._is_stopped = True
            if self._thread is not None:
                _raise_in(self._thread, Interrupted)


def _raise_in(thread: int, error: type[BaseException] | None) -> None:
    pending = ctypes.py_object(error) if error else None
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), pending)


class Lane:
    """One thread, which takes work in turn."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "warmstate-text")

    async def run(self, function: Callable[[], T]) -> T:
        loop = asyncio.get_running_loop()
        started = asyncio.Event()
        work = _Work(function, lambda: loop.call_soon_threadsafe(started.set))
        result = loop.run_in_executor(self._thread, work.run)
        try:
            await started.wait()
            return await asyncio.wait_for(result, WORK_SECONDS)
        except TimeoutError:
            raise RequestError(f"the request takes more than {WORK_SECONDS:g} s to prepare") from None
        finally:
            result.cancel()
            work.stop()
            del result  # or it and its error would keep each other, and the request, alive
