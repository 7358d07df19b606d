"""A job that is abandoned or past its deadline stops, and frees its worker thread for the next one."""

import asyncio
import threading

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.costly import doubling_rules
from warmstate import RequestError
from warmstate.frontend.cancellation import Cancelled
from warmstate.frontend.grammar.output_format import read_output_format
from warmstate.frontend.grammar.process import GrammarProcess
from warmstate.frontend.grammar.writer import GrammarSource
from warmstate.frontend.prompt.sandbox import compile_template
from warmstate.server import worker_threads
from warmstate.server.worker_threads import WorkerThread

MANY = list(range(200_000))
SPINNING = {
    "nested loops": "{% for a in many %}{% for b in many %}{% endfor %}{% endfor %}",
    "loops that know their length": "{% for a in many %}{{ loop.length }}{{ many | sum }}{% endfor %}",
    "huge ranges": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "a loop's test": "{% for a in many if many | sum < 0 %}{% endfor %}",
    "a recursive loop": "{% for a in many[:2] recursive %}{{ loop([1, 2]) if loop.depth < 60 }}{% endfor %}",
    "a recursive macro": "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
    "a recursive caller": (
        "{% macro m() %}{{ caller(caller, 60) }}{% endmacro %}"
        "{% call(f, n) m() %}{{ f(f, n - 1) ~ f(f, n - 1) if n }}{% endcall %}"
    ),
    "a test on each item": "{{ many | reject('in', many) | list }}",
    "a filter on each item": "{{ ([many] * 200000) | map('sum') | max }}",
    "endless slices": "{{ many[:1] | slice(10 ** 15) | max }}",
}


def outcome_after_deadline(job, monkeypatch):
    """Returns the exception that ended a job which ran past its deadline."""
    errors = []

    def watched():
        try:
            job()
        except BaseException as error:
            errors.append(error)

    async def run():
        thread = WorkerThread()
        with monkeypatch.context() as patch, pytest.raises(RequestError, match="s to prepare"):
            patch.setattr(worker_threads, "WORK_SECONDS", 0.05)
            await thread.run(watched)
        return await thread.run(errors.pop)

    return asyncio.run(run())


@pytest.mark.parametrize("name", SPINNING)
def test_a_template_that_spins_stops_at_the_deadline(name, monkeypatch):
    template = compile_template(SPINNING[name])
    assert isinstance(outcome_after_deadline(lambda: template.render(many=MANY), monkeypatch), Cancelled)


def test_a_grammar_that_is_still_compiling_stops_at_the_deadline(monkeypatch):
    grammars = GrammarProcess()
    source = GrammarSource(read_output_format({"grammar": doubling_rules(60)}))
    assert isinstance(outcome_after_deadline(lambda: grammars.write(source), monkeypatch), Cancelled)
    assert grammars.write(GrammarSource(read_output_format({"guided_regex": "a+"}))).reply
    grammars.close()


def test_an_abandoned_job_stops_and_one_that_still_waits_never_starts():
    template, ran = compile_template(SPINNING["nested loops"]), []
    started = threading.Event()

    def spin():
        started.set()
        template.render(many=MANY)

    async def run():
        thread = WorkerThread()
        jobs = [asyncio.ensure_future(thread.run(job)) for job in (spin, lambda: ran.append("waiting"))]
        await asyncio.to_thread(started.wait)
        for job in reversed(jobs):
            job.cancel()
        await thread.run(lambda: ran.append("next"))

    asyncio.run(run())
    assert ran == ["next"]


def test_the_checks_change_no_text():
    source = """
    {% macro shout(text) %}  {{ text | upper }}{{ caller() if caller }}
    {% endmacro %}
    {% for each in messages if each.role != 'tool' -%}
        {% generation %} {{ loop.index }}/{{ loop.length }} {{ each | tojson }} {% endgeneration %}
        {%+ call shout(each.content) %} {{ loop.nextitem }}{% endcall %}
        {% if loop.index == 2 %}{% break %}{% endif %}
    {% else %}none{% endfor %}
    {% block end %} {{ messages | map(attribute="role") | select("ne", "user") | slice(3, 0) | list }}
    {% endblock %}
    """
    messages = [{"role": role, "content": "<é>"} for role in ("user", "tool", "assistant", "user")]
    (expected,), _ = render_jinja_template([messages], chat_template=source)
    assert compile_template(source).render(messages=messages) == expected
