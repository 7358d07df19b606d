"""A worker hosts one core: in a process of its own for the server, and on a thread for `Engine`."""

import contextlib
import logging
import os
import queue
import signal
import subprocess
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from warmstate.core.engine_core import CoreSetup, EngineCore
from warmstate.core.messages import Add, Answer, Call, Outputs, Status
from warmstate.core.status import whole_status
from warmstate.core.watchdog import Heartbeat, Watchdog
from warmstate.errors import ModelError, WarmstateError, first_line
from warmstate.executor.setup import AnyExecutor, ExecutorSetup, ModelInfo
from warmstate.system.children import Connection, connect_to_parent, start_child
from warmstate.system.logs import log_to_stderr
from warmstate.system.process import STOP_SIGNALS, prepare_for_command
from warmstate.system.progress import Stage

FROZEN_SECONDS = 20  # A worker is killed when neither its loop nor a kernel has moved on for so long.
FROZEN_LOADING_SECONDS = 45  # While it loads, any sign of life counts.
EXIT_SECONDS = 2  # A process that waits for a dead disk cannot even be killed.

Receiver = Callable[[Outputs | Answer], None]


class WorkerDiedError(Exception):
    """The worker's process has ended, or was killed because it had frozen."""


class Worker(Protocol):
    """`load`, `start` and `run` are called once each, in that order."""

    def load(self) -> ModelInfo:
        """Waits until the weights are loaded."""

    def start(self, setup: CoreSetup, receive: Receiver) -> Status:
        """Waits until the core is ready, and returns its first status. `receive` gets the core's messages."""

    def run(self) -> None:
        """Returns when the core has shut down, and raises if it fails."""

    def send(self, message: Add | Call) -> None:
        """Any thread may send, and none waits for the core."""

    def kill(self) -> None:
        """Makes the call in progress raise WorkerDiedError, if that can be done. Any thread may call it."""

    def close(self) -> None: ...


class InProcessWorker:
    def __init__(self, setup: ExecutorSetup) -> None:
        self._executor = _new_executor(setup)
        self.core: EngineCore

    def load(self) -> ModelInfo:
        return self._executor.load()

    def start(self, setup: CoreSetup, receive: Receiver) -> Status:
        self.core = EngineCore(self._executor, setup, receive)
        return whole_status(self.core.scheduler)

    def run(self) -> None:
        self.core.run()

    def send(self, message: Add | Call) -> None:
        self.core.receive(message)

    def kill(self) -> None:
        """A kernel cannot be stopped from inside its process, so the step runs to its end."""

    def close(self) -> None:
        self._executor.close()


class WorkerProcess:
    """The core has an interpreter to itself, so no work of the server's delays a step."""

    def __init__(self, setup: ExecutorSetup) -> None:
        log_level = logging.getLogger("warmstate").getEffectiveLevel()
        self._process, (self._connection, beats) = start_child(
            __name__,
            pipes=2,
            arguments=[str(log_level)],
            variables={"OPENBLAS_NUM_THREADS": "1"},  # No kernel uses BLAS, so it needs no pool.
        )
        self._watchdog = Watchdog(beats, FROZEN_LOADING_SECONDS, on_frozen=self.kill)
        self._outbox = _Outbox(self._connection)
        self._outbox.put(setup)  # The child starts to load at once.

    def load(self) -> ModelInfo:
        info: ModelInfo = self._next_message()
        return info

    def start(self, setup: CoreSetup, receive: Receiver) -> Status:
        self._receive = receive
        self._outbox.put(setup)
        status: Status = self._next_message()
        self._watchdog.limit_seconds = FROZEN_SECONDS
        return status

    def run(self) -> None:
        while (message := self._next_message()) is not None:
            self._receive(message)

    def send(self, message: Add | Call) -> None:
        self._outbox.put(message)

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        self._outbox.close()

    def _next_message(self) -> Any:
        try:
            message = self._connection.recv()
        except (EOFError, OSError) as error:
            if self._watchdog.found_frozen:
                seconds = self._watchdog.limit_seconds
                raise WorkerDiedError(f"the worker made no progress for {seconds} s") from error
            self.kill()
            raise WorkerDiedError(f"the worker process ended with status {self._process.wait()}") from error
        if isinstance(message, WarmstateError):
            raise message
        return message


class _Outbox:
    """Writes to a pipe on a thread of its own, so that no sender waits while the other end is busy."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._messages: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.put = self._messages.put
        threading.Thread(target=self._write, name="warmstate-outbox", daemon=True).start()

    def close(self) -> None:
        """Closes the pipe once all earlier messages are written."""
        self.put(self)

    def _write(self) -> None:
        with self._connection:
            while (message := self._messages.get()) is not self:
                with contextlib.suppress(OSError):  # The reader reports that the other end has gone.
                    self._connection.send(message)
                del message  # Otherwise an idle thread would keep the last request alive.


def _new_executor(setup: ExecutorSetup) -> AnyExecutor:
    """The imports are here because a server's own process never needs them."""
    if setup.is_encoder:
        from warmstate.executor.encoder_executor import EncoderExecutor

        return EncoderExecutor(setup)
    if setup.backend != "llama":
        from warmstate.executor.executor import Executor

        return Executor(setup)
    try:
        from warmstate.executor.llama_executor import LlamaExecutor
    except (ImportError, OSError, RuntimeError) as error:  # A build for a GPU needs that GPU's libraries.
        raise ModelError(f"llama-cpp-python cannot be loaded: {first_line(error)}") from error
    return LlamaExecutor(setup)


@contextlib.contextmanager
def _exit_on_failure() -> Iterator[None]:
    """Ends the child from any of its threads, so that the server replaces it."""
    try:
        yield
    except (EOFError, ConnectionError):
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


@_exit_on_failure()
def _read_messages(connection: Connection, core: EngineCore) -> None:
    while True:
        core.receive(connection.recv())


@_exit_on_failure()
def _host_core(connection: Connection, heartbeat: Heartbeat) -> None:
    outbox = _Outbox(connection)
    try:
        executor = _new_executor(connection.recv())
        outbox.put(executor.load())
        core = EngineCore(executor, connection.recv(), outbox.put)
        outbox.put(whole_status(core.scheduler))
        heartbeat.progress = core.progress
        threading.Thread(target=_read_messages, args=(connection, core), daemon=True).start()
        core.run()
        outbox.put(None)
    except WarmstateError as error:
        outbox.put(error)


def _main() -> None:
    # A signal to the whole process group is for the server, which drains and then ends the worker.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    prepare_for_command()
    (connection, beats), (log_level,) = connect_to_parent()
    log_to_stderr(int(log_level))
    with Stage("") as stage:
        heartbeat = Heartbeat(beats, stage)
        threading.Thread(target=_host_core, args=(connection, heartbeat), daemon=True).start()
        heartbeat.run()
    os._exit(0)  # The server has gone.


if __name__ == "__main__":
    _main()
