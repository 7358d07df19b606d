"""A real server with faults built in, or with other deadlines, so that tests neither wait for nor race them.

python -m tests.support.faulty {hasty,patient,poisoned} serve MODEL ...
"""

import sys

from warmstate import cli
from warmstate.core import client, worker
from warmstate.executor import executor, runner
from warmstate.frontend import frontend
from warmstate.frontend.output import processor
from warmstate.server import response_stream, run, worker_threads
from warmstate.server.http import bodies, connections

FROZEN_SECONDS = 3
SILENCE_SECONDS = 2
POISON = {"forward": 7771, "sampler": 7772, "reader": 7773}  # a prompt's token, a seed, a reply's token


def program(kind):
    return [sys.executable, "-m", "tests.support.faulty", kind]


def hasty():
    worker.FROZEN_SECONDS = FROZEN_SECONDS
    run.DRAIN_SECONDS = client.FLUSH_SECONDS = 1
    response_stream.UNREAD_SECONDS = 2
    bodies.SILENCE_SECONDS = connections.HEADER_SECONDS = SILENCE_SECONDS
    bodies.BODY_SECONDS = worker_threads.WORK_SECONDS = 2 * SILENCE_SECONDS


def patient():
    run.DRAIN_SECONDS = run.EXIT_SECONDS = 120


def poisoned():
    def failing_if(is_poisoned, function):
        def call(*arguments):
            result = function(*arguments)  # first, so that whatever it changes is changed
            if is_poisoned(*arguments):
                raise IndexError("poisoned")
            return result

        return call

    network, reader, start = executor.Executor, processor.OutputProcessor, client.CoreClient
    network.forward = failing_if(lambda _, batch: POISON["forward"] in batch.tokens, network.forward)
    runner.sample = failing_if(
        lambda _, rules, *rest: rules.sampling.seed == POISON["sampler"], runner.sample
    )
    reader.push = failing_if(lambda _, token, reason: token == POISON["reader"], reader.push)
    front = frontend.Frontend
    front.prewarm = failing_if(lambda _, reply, __: reply.request.salt.endswith("prewarm"), front.prewarm)
    front.grammar_source = failing_if(
        lambda _, reply: reply.request.salt.endswith("route"), front.grammar_source
    )
    # The worker stays in this process, where these changes are.
    client.CoreClient = lambda model, options, isolated, **rest: start(model, options, False, **rest)


if __name__ == "__main__":
    {"hasty": hasty, "patient": patient, "poisoned": poisoned}[sys.argv.pop(1)]()
    sys.exit(cli.main())
