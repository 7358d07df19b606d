"""Start a coding agent against a running server."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from warmstate.cli.flags import Group
from warmstate.cli.remote import Remote, add_server_flags
from warmstate.errors import WarmstateError

KEY_VARIABLE = "WARMSTATE_API_KEY"  # The key goes in a variable, since other users can read a command line.
MAX_REPLY_TOKENS = 32_000


@dataclass(frozen=True)
class Target:
    """An agent is told this much of the server and its model."""

    url: str
    key: str
    model: str
    context_tokens: int
    sees: bool
    scratch: Path  # This folder lasts as long as the agent runs.

    @property
    def reply_tokens(self) -> int:
        """Agents keep this much of the context free, so it must leave most of a short one."""
        return min(MAX_REPLY_TOKENS, self.context_tokens // 4)


Setup = tuple[list[str], dict[str, str]]  # These are an agent's first arguments, and its variables.


def _claude(target: Target) -> Setup:
    roles = (f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("OPUS", "SONNET", "HAIKU"))
    variables = dict.fromkeys(("ANTHROPIC_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL", *roles), target.model) | {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_AUTH_TOKEN": target.key,
        "ANTHROPIC_API_KEY": "",  # A key for Anthropic's own service must not reach this server.
        **{f"CLAUDE_CODE_USE_{cloud}": "" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context_tokens),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.reply_tokens),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    # The user's own settings would override the variables, and could send the prompts elsewhere.
    settings = target.scratch / "settings.json"
    settings.write_text(json.dumps({"env": variables}))
    return ["--settings", str(settings)], variables


def _codex(target: Target) -> Setup:
    provider = {
        "name": "warmstate",
        "base_url": f"{target.url}/v1",
        "wire_api": "responses",
        "env_key": KEY_VARIABLE,
    }
    settings = {
        "model": target.model,
        "model_provider": "warmstate",
        "model_context_window": target.context_tokens,
    }
    settings |= {f"model_providers.warmstate.{name}": value for name, value in provider.items()}
    lines = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in settings.items())
    return [part for line in lines for part in ("-c", line)], {KEY_VARIABLE: target.key}


def _opencode(target: Target) -> Setup:
    model = {
        "limit": {"context": target.context_tokens, "output": target.reply_tokens},
        "modalities": {"input": _inputs(target), "output": ["text"]},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": target.key},
        "models": {target.model: model},
    }
    config = dict.fromkeys(("model", "small_model"), f"warmstate/{target.model}")
    return [], {"OPENCODE_CONFIG_CONTENT": json.dumps(config | {"provider": {"warmstate": provider}})}


def _pi(target: Target) -> Setup:
    model = {
        "id": target.model,
        "name": target.model,
        "reasoning": False,
        "input": _inputs(target),
        "cost": dict.fromkeys(("input", "output", "cacheRead", "cacheWrite"), 0),
        "contextWindow": target.context_tokens,
        "maxTokens": target.reply_tokens,
    }
    provider = {
        "baseUrl": f"{target.url}/v1",
        "apiKey": target.key,
        "api": "openai-completions",
        "models": [model],
    }
    extension = target.scratch / "warmstate.js"
    extension.write_text(f'export default pi => pi.registerProvider("warmstate", {json.dumps(provider)});\n')
    return ["--extension", str(extension), "--provider", "warmstate", "--model", target.model], {}


def _inputs(target: Target) -> list[str]:
    return ["text", "image"] if target.sees else ["text"]


AGENTS: dict[str, Callable[[Target], Setup]] = {
    "claude": _claude,
    "codex": _codex,
    "opencode": _opencode,
    "pi": _pi,
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("agent", choices=AGENTS, metavar="AGENT", help=f"one of {', '.join(AGENTS)}")
    parser.set_defaults(rest=[])  # These go to the agent.
    add = Group(parser, "options")
    add_server_flags(add)
    add("-m --model NAME", "one of the server's models (default: the first that generates text)")


def run(arguments: argparse.Namespace) -> int:
    if not (program := shutil.which(arguments.agent)):
        raise WarmstateError(f"{arguments.agent} is not on the PATH: install it first")
    server = Remote.of(arguments)
    # A request with no prompt loads the model, and only then is its context length sure.
    model = server.ask("/api/generate", {"model": arguments.model or server.default_model()})["model"]
    props = server.ask(f"/props?model={quote(model)}")
    context_tokens, sees = props["default_generation_settings"]["n_ctx"], props["modalities"]["vision"]
    with tempfile.TemporaryDirectory(prefix="warmstate-") as scratch:
        target = Target(server.url, server.key or "none", model, context_tokens, sees, Path(scratch))
        first_arguments, variables = AGENTS[arguments.agent](target)
        with subprocess.Popen(
            [program, *first_arguments, *arguments.rest], env=os.environ | variables
        ) as agent:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the agent.
            signal.signal(signal.SIGTERM, lambda *_: agent.terminate())
            return agent.wait()
