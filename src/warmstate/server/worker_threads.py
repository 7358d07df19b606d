"""A worker thread runs jobs off the event loop, and cancels one that is abandoned or takes too long."""

import asyncio
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from warmstate.errors import RequestError
from warmstate.frontend.cancellation import cancel_event, check_cancelled

WORK_SECONDS = 20.0

T = TypeVar("T")


class WorkerThread:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "warmstate-text")

    async def run(self, function: Callable[[], T]) -> T:
        """Runs a job after the earlier ones. Its deadline counts from its start, and not from this call."""
        loop = asyncio.get_running_loop()
        started, cancelled = asyncio.Event(), threading.Event()

        def job() -> T:
            cancel_event.set(cancelled)
            try:
                check_cancelled()
                loop.call_soon_threadsafe(started.set)
                return function()
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # The frames would keep the request in memory.
                raise

        result = loop.run_in_executor(self._thread, job)
        try:
            await started.wait()
            return await asyncio.wait_for(result, WORK_SECONDS)
        except TimeoutError:
            raise RequestError(f"the request takes more than {WORK_SECONDS:g} s to prepare") from None
        finally:
            result.cancel()
            cancelled.set()
            del result  # Otherwise the future and its error form a cycle that keeps the request in memory.
