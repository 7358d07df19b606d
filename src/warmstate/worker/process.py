"""The worker in a process of its own, so that the server's Python never waits for it, and outlives it."""

import logging
import os
import signal
import subprocess
import sys
import threading
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from warmstate.errors import WarmstateError
from warmstate.plan import StepPlan, StepResult
from warmstate.worker.protocol import ModelInfo, PoolSetup, WorkerDiedError, WorkerSetup


class WorkerProcess:
    def __init__(self, setup: WorkerSetup) -> None:
        self._connection, theirs = Pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-m", "warmstate.worker.process", str(theirs.fileno())],
            stdin=subprocess.PIPE,  # closes when this process ends, however it ends
            pass_fds=[theirs.fileno()],
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # no kernel uses BLAS, so it needs no pool
        )
        theirs.close()
        self._connection.send(setup)  # it starts loading at once

    def load(self) -> ModelInfo:
        info: ModelInfo = self._ask(None)
        return info

    def allocate(self, setup: PoolSetup) -> None:
        self._ask(setup)

    def run(self, plan: StepPlan) -> StepResult:
        result: StepResult = self._ask(plan)
        return result

    def close(self) -> None:
        if self._process.returncode is None:
            self._process.kill()
            self._process.communicate()
        self._connection.close()

    def _ask(self, message: PoolSetup | StepPlan | None) -> Any:
        try:
            if message is not None:
                self._connection.send(message)
            answer = self._connection.recv()
        except (EOFError, OSError) as error:
            raise WorkerDiedError(f"the worker process ended with status {self._process.wait()}") from error
        if isinstance(answer, WarmstateError):
            raise answer
        return answer


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _serve(connection: Connection) -> None:
    from warmstate.worker.runner import Runner

    try:
        runner = Runner(connection.recv())
        connection.send(runner.load())
        runner.allocate(connection.recv())
        connection.send(None)
        while True:
            connection.send(runner.run(connection.recv()))
    except WarmstateError as error:
        connection.send(error)
    except (EOFError, ConnectionError):
        return


if __name__ == "__main__":
    # A signal to the whole process group is for the server, which drains and then ends the worker.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    logging.basicConfig(format="%(message)s")
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _serve(Connection(int(sys.argv[1])))
