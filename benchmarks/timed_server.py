"""`warmstate`, printing the parts of each step's time as a line of JSON."""

import json
import sys
import time

from warmstate import cli
from warmstate.core.process import WorkerProcess


def main():
    run = WorkerProcess.run
    last_end = time.perf_counter()

    def timed(worker, plan, meanwhile):
        nonlocal last_end
        started = time.perf_counter()
        result = run(worker, plan, meanwhile)
        ended = time.perf_counter()
        parts = {
            "the forward pass": result.forward_seconds,
            "sampling": result.seconds - result.forward_seconds,
            "between the processes": ended - started - result.seconds,
            "scheduler, text and HTTP": started - last_end,
        }
        if plan.chunks:
            print(json.dumps(parts), flush=True)
        last_end = ended
        return result

    WorkerProcess.run = timed
    sys.exit(cli.main())


if __name__ == "__main__":
    main()
