"""`warmstate`, printing the parts of each step's time as a line of JSON."""

import json
import sys
import time

from warmstate import cli
from warmstate.core import client
from warmstate.executor.executor import Executor


def main():
    run, start = Executor.run, client.CoreClient
    last_end = time.perf_counter()

    def timed(executor, plan):
        nonlocal last_end
        started = time.perf_counter()
        result = run(executor, plan)
        ended = time.perf_counter()
        parts = {
            "the forward pass": result.forward_seconds,
            "sampling": result.seconds - result.forward_seconds,
            "scheduler, text and HTTP": started - last_end,
        }
        if plan.chunks:
            print(json.dumps(parts), flush=True)
        last_end = ended
        return result

    Executor.run = timed
    # The core stays in this process, where it is timed.
    client.CoreClient = lambda model, options, **rest: start(model, options, **rest | {"isolated": False})
    sys.exit(cli.main())


if __name__ == "__main__":
    main()
