"""Grammars are written and validated in a child process.

A few lines of schema or regular expression can make llguidance take minutes or gigabytes, or overflow its
stack. None of that can be stopped or survived in a thread. What passes here is safe to compile again.
"""

import os
import pickle
import threading
import traceback

import psutil

from warmstate.errors import RequestError
from warmstate.frontend.cancellation import check_cancelled
from warmstate.frontend.grammar.writer import Grammars, GrammarSource
from warmstate.system.children import Connection, connect_to_parent, start_child

MAX_RESIDENT_BYTES = 192 << 20
IDLE_RESIDENT_BYTES = 80 << 20  # A child that has grown past this is replaced.
IDLE_GROWTH_BYTES = 32 << 20  # But it must have grown by this much, as some systems start it larger.
MAX_ANSWER_BYTES = 16 << 20
STACK_BYTES = 4 << 20  # This is half of what the server's threads have.
POLL_SECONDS = 0.01
SECONDS = 2.0
SECONDS_PER_TOOL = 0.004
MAX_SECONDS = 6.0


class TooSlowError(RequestError):
    """The grammar needs more time than it was given."""


class GrammarProcess:
    """The child starts on first use, and writes one request's grammars at a time."""

    def __init__(self) -> None:
        self._idle: _Child | None = None
        self._lock = threading.Lock()

    def write(self, source: GrammarSource, seconds: float | None = None) -> Grammars:
        """Returns the grammars. The default for `seconds` grows with the number of tools."""
        seconds = seconds or min(SECONDS + SECONDS_PER_TOOL * len(source.tools), MAX_SECONDS)
        with self._lock:
            child = self._idle if self._idle and self._idle.is_alive else _Child()
            self._idle = None
            try:
                answer = child.ask(source, seconds)
                if child.resident_bytes < max(IDLE_RESIDENT_BYTES, child.start_bytes + IDLE_GROWTH_BYTES):
                    self._idle = child
            finally:
                if self._idle is None:
                    child.kill()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        with self._lock:
            if self._idle:
                self._idle.kill()
            self._idle = None


class _Child:
    def __init__(self) -> None:
        self._process, (self._connection,) = start_child(__name__, pipes=1, own_session=True)
        self._usage = psutil.Process(self._process.pid)
        self._connection.recv_bytes()  # The child says that it is ready.
        self.start_bytes = self.resident_bytes

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    @property
    def resident_bytes(self) -> int:
        return self._usage.memory_info().rss

    def ask(self, source: GrammarSource, seconds: float) -> Grammars | Exception:
        deadline = self._processor_seconds() + seconds
        try:
            self._connection.send(source)
            while not self._connection.poll(POLL_SECONDS):
                check_cancelled()
                if self.resident_bytes > MAX_RESIDENT_BYTES:
                    raise _refusal(source, f"it takes more than {MAX_RESIDENT_BYTES >> 20} MiB to compile")
                if self._processor_seconds() > deadline:
                    raise _refusal(source, f"it takes more than {seconds:.1f} s to compile", TooSlowError)
            answer: Grammars | Exception = self._connection.recv()
        except (EOFError, ConnectionError, psutil.NoSuchProcess):
            raise _refusal(source, "its rules or references are nested too deeply") from None
        return answer

    def kill(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.wait()

    def _processor_seconds(self) -> float:
        times = self._usage.cpu_times()
        return times.user + times.system


def _refusal(source: GrammarSource, cause: str, kind: type[RequestError] = RequestError) -> RequestError:
    return kind(f"the grammar for {source.field} is too large to enforce: {cause}", source.field)


def _answer(connection: Connection, source: GrammarSource) -> None:
    answer: Grammars | Exception
    try:
        answer = source.write()
        source.validate(answer)
    except RequestError as error:
        answer = error
    except BaseException:  # A panic in Rust is not an Exception.
        answer = RuntimeError(f"writing a grammar failed:\n{traceback.format_exc()}")
    data = pickle.dumps(answer)
    if len(data) > MAX_ANSWER_BYTES:
        data = pickle.dumps(_refusal(source, f"its rules are over {MAX_ANSWER_BYTES >> 20} MiB"))
    connection.send_bytes(data)


def main() -> None:
    (connection,), _ = connect_to_parent()
    threading.stack_size(STACK_BYTES)
    try:
        connection.send_bytes(b"")
        while True:  # This thread only listens, so it notices at once when the server is gone.
            threading.Thread(target=_answer, args=(connection, connection.recv())).start()
    except (EOFError, OSError):
        os._exit(0)


if __name__ == "__main__":
    main()
