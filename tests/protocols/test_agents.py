"""Real agents read a file, edit it and run a command, against a worker that recites the calls."""

import asyncio
import datetime
import os
import re
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
from pydantic import BaseModel

from tests.support.protocols import xml_call
from tests.support.reciting import pydantic_ai_model
from tests.support.servers import WARMSTATE

EDIT = {"old": "colour", "new": "color"}
PLAN = {"title": "1", "steps": [{"title": "edit", "steps": []}]}


class Step(BaseModel):
    title: str
    steps: list["Step"]


class Workshop:
    """These tools have argument types that a reply's text must be converted to."""

    def __init__(self, folder):
        self.file, self.seen = folder / "notes.txt", []
        self.file.write_text("colour\n")
        self.replies = [
            "First I look.\n</think>\n\n" + xml_call("read", path=str(self.file)),
            "Now the edit.\n</think>\n\n" + xml_call("edit", path=str(self.file), **EDIT, plan=PLAN),
            "And count.\n</think>\n\n" + xml_call("run", due="2028-02-29", flags=["-c"], program="wc"),
            "That is all.\n</think>\n\nDone.",
        ]

    def tools(self):
        def read(path: Path) -> str:
            """Reads a file."""
            return path.read_text()

        def edit(path: Path, old: str, new: str, plan: Step) -> str:
            """Edits a file."""
            self.seen.append(plan.model_dump())
            return str(path.write_text(path.read_text().replace(old, new)))

        def run(program: str, flags: set[str], due: datetime.date) -> str:
            """Runs a program on the file."""
            printed = subprocess.check_output([program, *flags], input=self.file.read_text(), text=True)
            self.seen += [flags, due, printed.strip()]
            return printed

        return [read, edit, run]

    def check(self):
        assert self.file.read_text() == "color\n"
        assert self.seen == [PLAN, {"-c"}, datetime.date(2028, 2, 29), "6"]


def turns_since(server, mark):
    """Returns each request's prompt tokens and reused tokens, from the log."""
    found = re.findall(r": (?:reused (\d+) of )?(\d+) prompt tokens", server.log[mark:])
    return [(int(prompt), int(reused or 0)) for reused, prompt in found]


def check_cached(turns):
    assert len(turns) == 4, turns
    for (earlier, _), (_, restored) in pairwise(turns):
        assert restored >= earlier - 1, turns


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
def test_pydantic_ai(reciter, tmp_path, protocol):
    from pydantic_ai import Agent

    model = pydantic_ai_model(reciter, protocol)
    workshop, mark = Workshop(tmp_path), len(reciter.log)
    result = asyncio.run(Agent(model, tools=workshop.tools()).run(reciter.script(*workshop.replies)))
    assert result.output == "Done."
    workshop.check()
    check_cached(turns_since(reciter, mark))


@pytest.mark.parametrize("protocol", ["chat", "responses", "stored responses"])
def test_openai_agents_with_its_strict_tools(reciter, tmp_path, protocol):
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    kind = agents.OpenAIChatCompletionsModel if protocol == "chat" else agents.OpenAIResponsesModel
    workshop, mark = Workshop(tmp_path), len(reciter.log)
    tools = [agents.function_tool(each) for each in workshop.tools()]
    assert all(each.strict_json_schema for each in tools)

    async def run():
        async with AsyncOpenAI(base_url=f"{reciter.url}/v1", api_key="none") as client:
            agent = agents.Agent("worker", model=kind("local", client), tools=tools)
            result = agents.Runner.run_streamed(
                agent,
                reciter.script(*workshop.replies),
                auto_previous_response_id=protocol == "stored responses",
            )
            async for _ in result.stream_events():
                pass
            return result

    result = asyncio.run(run())
    last = reciter.http.get(f"/v1/responses/{result.last_response_id}").json()
    assert result.final_output == "Done."
    assert bool(last.get("previous_response_id")) == (protocol == "stored responses")
    workshop.check()
    check_cached(turns_since(reciter, mark))


def claude_code(file):
    calls = [
        xml_call("Read", file_path=str(file)),
        xml_call("Edit", file_path=str(file), old_string=EDIT["old"], new_string=EDIT["new"]),
        xml_call("Bash", command="cp notes.txt copy.txt"),
    ]
    flags = ["--allowedTools", "Read,Edit,Bash", "--permission-mode", "acceptEdits", "-p"]
    return calls, flags, {"DISABLE_AUTOUPDATER": "1"}


def codex(file):
    patch = "*** Begin Patch\n*** Update File: notes.txt\n@@\n-colour\n+color\n*** End Patch"
    commands = ["cat notes.txt", f"apply_patch <<'EOF'\n{patch}\nEOF", "cp notes.txt copy.txt"]
    switches = ("check_for_update_on_startup", "analytics.enabled", "features.plugins")
    flags = [part for each in switches for part in ("-c", f"{each}=false")]
    flags += ["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access"]
    return [xml_call("exec_command", cmd=each) for each in commands], flags, {}


def opencode(file):
    calls = [
        xml_call("read", filePath=str(file)),
        xml_call("edit", filePath=str(file), oldString=EDIT["old"], newString=EDIT["new"]),
        xml_call("bash", command="cp notes.txt copy.txt", description="Copies the notes"),
    ]
    switches = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")
    return calls, ["run", "--title", "test"], {f"OPENCODE_DISABLE_{each}": "1" for each in switches}


def pi(file):
    calls = [
        xml_call("read", path=str(file)),
        xml_call("edit", path=str(file), edits=[{"oldText": EDIT["old"], "newText": EDIT["new"]}]),
        xml_call("bash", command="cp notes.txt copy.txt"),
    ]
    return calls, ["-p"], {"PI_OFFLINE": "1"}


AGENTS = {"claude": claude_code, "codex": codex, "opencode": opencode, "pi": pi}


@pytest.mark.slow
@pytest.mark.parametrize("program", AGENTS)
def test_a_coding_agent(reciter, tmp_path, program):
    if not os.environ.get("WARMSTATE_TEST_AGENTS"):
        pytest.skip("runs the installed agents only on request: see docs/guides/connect-a-client.md")
    assert shutil.which(program), f"{program} is not on the PATH"
    work, home = tmp_path / "work", tmp_path / "home"
    work.mkdir()
    home.mkdir()
    (work / "notes.txt").write_text("colour\n")
    calls, flags, settings = AGENTS[program](work / "notes.txt")
    script = reciter.script(*(f"Next.\n</think>\n\n{reply}" for reply in (*calls, "Done.")))
    mark, environment = len(reciter.log), {"HOME": str(home), "PATH": os.environ["PATH"], **settings}
    finished = subprocess.run(
        [*WARMSTATE, "launch", program, "--url", reciter.url, "--", *flags, script],
        cwd=work,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert "Done." in finished.stdout, finished.stdout + finished.stderr
    assert (work / "copy.txt").read_text() == "color\n", finished.stdout + finished.stderr
    print(program, turns_since(reciter, mark))
    check_cached(turns_since(reciter, mark))
