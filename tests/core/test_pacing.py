"""The scheduler sizes mixed steps by their times, which here come from models of machines."""

import pytest

from tests.support.scheduling.rig import Rig
from warmstate.core.scheduler.pacing import GAP_STEPS, LEAST_PROMPT_TOKENS, RETIME_STEPS, UNNOTICED_SECONDS

# Each of these gives the seconds of a step with so many rows.
MACHINES = {
    "a small model": lambda rows: 0.022 + 0.0025 * rows,
    "a large model": lambda rows: 0.3 + 0.07 * rows,
    "experts": lambda rows: 0.1 * rows**0.6,
    "a GPU": lambda rows: max(0.005, 0.0002 * rows),
}


def step(rig, machine):
    """Returns the step's rows and its seconds."""
    plan = rig.scheduler.schedule()
    result = rig.executor.run(plan)
    rows = sum(len(chunk.tokens) for chunk in plan.chunks)
    result.seconds = machine(rows)
    rig.scheduler.commit(result)
    return rows, result.seconds


def beside_a_stream(rig, machine, prompt_tokens=3000):
    """Returns the steps in which a prompt prefills, after one more request has begun to decode."""
    stream = rig.add(rig.text(4), reply=5000)
    while not stream.generated:
        step(rig, machine)
    prompt, steps = rig.add(rig.text(prompt_tokens)), []
    while not prompt.finish_reason:
        steps.append(step(rig, machine))
    assert stream.generated == 1 + len(steps)
    rig.scheduler.finish(stream, "abort")
    return steps


@pytest.mark.parametrize("name", MACHINES)
def test_a_stream_waits_a_few_decode_steps_and_the_prompt_gets_most_of_that_time(name):
    machine = MACHINES[name]
    rows, seconds = zip(*beside_a_stream(Rig(), machine), strict=True)
    allowed = max(UNNOTICED_SECONDS, GAP_STEPS * machine(1))
    assert max(seconds) <= allowed
    assert sorted(seconds)[len(seconds) // 2] > allowed / 2
    assert len(set(rows)) <= 8  # Each size costs a program.


def test_step_tokens_is_the_limit_however_fast_the_machine():
    for machine in (lambda rows: 0.0, lambda rows: 1e-6 * rows):
        assert max(beside_a_stream(Rig(step_tokens=200), machine))[0] == 1 + 200


def test_a_prompt_advances_however_dear_its_tokens():
    steps = beside_a_stream(Rig(), lambda rows: 10.0**rows, prompt_tokens=40)
    assert max(steps[1:])[0] == 1 + LEAST_PROMPT_TOKENS


def test_a_prompt_alone_takes_whole_steps():
    rig, machine = Rig(), MACHINES["a large model"]
    beside_a_stream(rig, machine, prompt_tokens=100)
    rig.add(rig.text(2000))
    assert step(rig, machine)[0] == 512


def test_the_size_recovers_from_a_stall_and_follows_a_machine_that_slows_down():
    rig, machine = Rig(), MACHINES["a small model"]
    rig.add(rig.text(4), reply=5000)
    step(rig, machine)
    rig.add(rig.text(20_000))
    usual, _ = [step(rig, machine) for _ in range(12)][-1]
    step(rig, lambda rows: 30.0)
    assert [step(rig, machine)[0] for _ in range(6)][::5] == [1 + LEAST_PROMPT_TOKENS, usual]
    slowed = [step(rig, lambda rows: 3 * machine(rows))[0] for _ in range(3 * RETIME_STEPS)]
    assert slowed[2] < usual == max(slowed[-3:])


def test_a_short_prompt_does_not_wait_for_a_long_one_beside_a_stream():
    rig, machine = Rig(), MACHINES["a large model"]
    rig.add(rig.text(4), reply=5000)
    long = rig.add(rig.text(3000))
    while long.remaining > 1500:
        step(rig, machine)
    before, shorts = long.remaining, []
    for _ in range(40):
        if not shorts or shorts[-1].finish_reason:
            shorts.append(rig.add(rig.text(60)))
        step(rig, machine)
    assert len(shorts) > 4 and long.remaining < before
