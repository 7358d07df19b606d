"""The worker in a process of its own, so that the server's Python never waits for it, and outlives it."""

import contextlib
import logging
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from typing import Any

from warmstate.core.plan import StepPlan, StepResult
from warmstate.core.watchdog import Heartbeat, Watchdog
from warmstate.errors import WarmstateError
from warmstate.executor.setup import ExecutorSetup, ModelInfo, PoolSetup, WorkerDiedError
from warmstate.system.children import Connection, connect_to_parent, start_child
from warmstate.system.logs import log_to_stderr
from warmstate.system.process import STOP_SIGNALS
from warmstate.system.progress import Stage

FROZEN_SECONDS = 20  # in a step, with no kernel task ending
FROZEN_LOADING_SECONDS = 45  # while loading, with no sign of life
EXIT_SECONDS = 2  # a process that waits for a dead disk cannot even be killed


class WorkerProcess:
    def __init__(self, setup: ExecutorSetup) -> None:
        log_level = logging.getLogger("warmstate").getEffectiveLevel()
        self._process, (self._connection, beats) = start_child(
            "warmstate.core.process",
            pipes=2,
            arguments=[str(log_level)],
            variables={"OPENBLAS_NUM_THREADS": "1"},  # no kernel uses BLAS, so it needs no pool
        )
        self._watchdog = Watchdog(beats, on_frozen=self.interrupt)
        self._connection.send(setup)  # it starts loading at once

    def load(self) -> ModelInfo:
        info: ModelInfo = self._call(None, FROZEN_LOADING_SECONDS)
        return info

    def allocate(self, setup: PoolSetup) -> None:
        self._call(setup, FROZEN_LOADING_SECONDS)

    def run(self, plan: StepPlan, meanwhile: Callable[[], None]) -> StepResult:
        result: StepResult = self._call(plan, FROZEN_SECONDS, meanwhile)
        return result

    def interrupt(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        self._connection.close()

    def _call(
        self,
        message: PoolSetup | StepPlan | None,
        frozen_seconds: int,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Any:
        self._watchdog.limit_seconds = frozen_seconds
        try:
            if message is not None:
                self._connection.send(message)
            meanwhile()
            answer = self._connection.recv()
        except (EOFError, OSError) as error:
            if self._watchdog.found_frozen:
                raise WorkerDiedError(f"the worker made no progress for {frozen_seconds} s") from error
            raise WorkerDiedError(f"the worker process ended with status {self._process.wait()}") from error
        finally:
            self._watchdog.limit_seconds = None
        if isinstance(answer, WarmstateError):
            raise answer
        return answer


def _serve(connection: Connection, heartbeat: Heartbeat) -> None:
    from warmstate.executor.executor import Executor

    try:
        worker = Executor(connection.recv())
        connection.send(worker.load())
        worker.allocate(connection.recv())
        connection.send(None)
        steps = 0
        heartbeat.progress = lambda: (steps, worker.progress())
        while True:
            result = worker.run(connection.recv())
            connection.send(result)
            if drawn := [sample.token for chunk in result.chunks for sample in chunk.samples]:
                worker.backend.expect(drawn)
            steps += 1
    except WarmstateError as error:
        connection.send(error)
    except (EOFError, ConnectionError):
        return


def _main() -> None:
    # A signal to the whole process group is for the server, which drains and then ends the worker.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    (connection, beats), (log_level,) = connect_to_parent()
    log_to_stderr(int(log_level))
    stage = Stage("")
    heartbeat = Heartbeat(beats, stage)

    def exit_with_parent() -> None:
        heartbeat.run()
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    with stage:
        _serve(connection, heartbeat)


if __name__ == "__main__":
    _main()
