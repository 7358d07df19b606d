"""Cores that share processors never step at once, and none is left out."""

import time
from concurrent.futures import ThreadPoolExecutor

from warmstate.core.turns import Turns


def test_cores_step_one_at_a_time_and_each_gets_its_turns(tmp_path):
    stepping, steps = set(), []

    def core(name):
        turns = Turns(tmp_path)
        while min(map(steps.count, "abc")) < 10:
            turns.take()
            stepping.add(name)
            time.sleep(0.002)
            assert stepping == {name}
            stepping.remove(name)
            steps.append(name)
        turns.give_up()

    with ThreadPoolExecutor(3) as cores:
        list(cores.map(core, "abc", timeout=60))
