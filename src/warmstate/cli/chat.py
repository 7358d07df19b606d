"""Chat with a running server, and see what each turn reused."""

import argparse
import contextlib
import json
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from typing import Any

from warmstate.cli.flags import Group, positive
from warmstate.cli.parser import escape_controls
from warmstate.errors import RequestError, WarmstateError
from warmstate.system.process import END_OF_INPUT_KEY

HELP = f"/clear starts a new chat, /exit or {END_OF_INPUT_KEY} leaves, and Ctrl-C stops a reply."
RECOVERABLE_STATUSES = (400, 413, 429, 503)  # The chat can go on after these.
PROGRESS_MS = 500  # A shorter prefill shows no progress.
CLEAR_LINE = "\r\x1b[K"


def configure(parser: argparse.ArgumentParser) -> None:
    add = Group(parser, "options")
    add("--url URL", "the server's address (default: http://127.0.0.1:PORT)")
    add("--port PORT", "the port of a server on this machine", type=positive, default=8000)
    add("--api-key KEY", "the server's API key; of several, the first is used", action="append")
    add("--system TEXT", "a system message to begin the chat with")
    add("--max-tokens N", "the most tokens in a reply", default=1024)


def run(arguments: argparse.Namespace) -> None:
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    history = list(opening)
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - This gives `input` line editing and a history.
        print(HELP)
    while (text := _read_line()).strip() != "/exit":
        if text.strip() == "/clear":
            history = list(opening)
            print("[a new chat]")
        elif text.strip() == "/help":
            print(HELP)
        elif text.strip():
            history += _turn(arguments, history, {"role": "user", "content": text})


def _read_line() -> str:
    try:
        return input("> ")
    except EOFError:
        print()
        return "/exit"


def _turn(
    arguments: argparse.Namespace, history: list[dict[str, str]], question: dict[str, str]
) -> list[dict[str, str]]:
    """Returns the messages for the history, which are none if the turn failed or stopped before any text."""
    reply = {"role": "assistant", "content": "", "reasoning_content": ""}
    try:
        for chunk in _ask(arguments, [*history, question]):
            _show(chunk, reply)
    except RequestError as error:
        print(escape_controls(f"error: {error}"), file=sys.stderr)
        return []
    except KeyboardInterrupt:
        print("\n[stopped]")
        return [question, reply] if reply["content"] else []
    return [question, reply]


def _ask(arguments: argparse.Namespace, messages: list[dict[str, str]]) -> Iterator[dict[str, Any]]:
    server = arguments.url or f"http://127.0.0.1:{arguments.port}"
    url = server.rstrip("/").removesuffix("/v1") + "/v1/chat/completions"
    key = arguments.api_key[0] if arguments.api_key else ""
    body = {"messages": messages, "max_tokens": arguments.max_tokens, "stream": True, "return_progress": True}
    try:
        headers = {"content-type": "application/json", "authorization": f"Bearer {key}"}
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as stream:
            for line in stream:
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])
    except urllib.error.HTTPError as error:
        try:
            message = json.load(error)["error"]["message"]
        except (ValueError, LookupError, TypeError):
            message = f"status {error.code}"
        kind = RequestError if error.code in RECOVERABLE_STATUSES else WarmstateError
        raise kind(str(message)) from error
    except (OSError, ValueError, HTTPException) as error:
        raise WarmstateError(f"no server answers at {server}: {getattr(error, 'reason', error)}") from error


def _show(chunk: dict[str, Any], reply: dict[str, str]) -> None:
    if "error" in chunk:
        raise RequestError(str(chunk["error"]["message"]))
    progress = chunk.get("prompt_progress")
    if progress and progress["time_ms"] > PROGRESS_MS and sys.stdout.isatty():
        is_done = progress["processed"] == progress["total"]
        line = "" if is_done else f"[read {progress['processed']} of {progress['total']} tokens]"
        print(CLEAR_LINE + escape_controls(line), end="", flush=True)
    for field in ("reasoning_content", "content"):
        if text := chunk["choices"][0]["delta"].get(field):
            if field == "content" and not reply["content"] and reply["reasoning_content"]:
                print("\n")
            shown = escape_controls(text)
            is_dim = field == "reasoning_content" and sys.stdout.isatty()
            print(f"\x1b[2m{shown}\x1b[0m" if is_dim else shown, end="", flush=True)
            reply[field] += text
    if report := chunk.get("warmstate"):
        reused = f"reused {report['restored_tokens']} of " if report["restored_tokens"] else ""
        print(
            escape_controls(f"\n[{reused}{report['prompt_tokens']} prompt tokens: {report['explanation']}]")
        )
    if timings := chunk.get("timings"):
        work = [_work("computed", timings["prompt_n"], timings["prompt_per_second"])]
        work.append(_work("generated", timings["predicted_n"], timings["predicted_per_second"]))
        print(escape_controls(f"[{', '.join(work)}]"))


def _work(verb: str, tokens: int, speed: float) -> str:
    return f"{verb} {tokens} at {speed:.1f} tokens/s" if speed else f"{verb} {tokens}"
