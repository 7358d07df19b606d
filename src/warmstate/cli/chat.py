"""Chat with a running server, and see what each turn reused."""

import argparse
import contextlib
import json
import re
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from typing import Any

from warmstate.cli.flags import positive
from warmstate.errors import RequestError, WarmstateError
from warmstate.system.process import END_OF_INPUT_KEY

HELP = f"/clear starts a new chat, /exit or {END_OF_INPUT_KEY} leaves, and Ctrl-C stops a reply."
PASSING_STATUSES = (400, 413, 429, 503)  # after which the chat can go on
PROGRESS_MS = 500  # a shorter prefill shows nothing
CLEAR_LINE = "\r\x1b[K"
# These are Unicode's control characters but tab and line feed, and the surrogates, which cannot be printed.
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help="default: http://127.0.0.1:PORT")
    parser.add_argument("--port", type=positive, default=8000, help="default: %(default)s")
    parser.add_argument("--api-key", action="append", metavar="KEY", help="of several, the first is used")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--max-tokens", type=positive, default=1024, metavar="N", help="default: %(default)s")


def run(arguments: argparse.Namespace) -> None:
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    history = list(opening)
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - it gives `input` line editing and a history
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
    """What it adds to the history: nothing if it failed, or was stopped before any text."""
    reply = {"role": "assistant", "content": "", "reasoning_content": ""}
    try:
        for chunk in _ask(arguments, [*history, question]):
            _show(chunk, reply)
    except RequestError as error:
        print(f"error: {error}", file=sys.stderr)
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
        with urllib.request.urlopen(
            urllib.request.Request(url, json.dumps(body).encode(), headers)
        ) as stream:
            for line in stream:
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])
    except urllib.error.HTTPError as error:
        try:
            message = json.load(error)["error"]["message"]
        except (ValueError, LookupError, TypeError):
            message = f"status {error.code}"
        kind = RequestError if error.code in PASSING_STATUSES else WarmstateError
        raise kind(_inert(message)) from error
    except (OSError, ValueError, HTTPException) as error:
        reason = _inert(getattr(error, "reason", error))
        raise WarmstateError(f"no server answers at {server}: {reason}") from error


def _inert(text: object) -> str:
    """Spells out what a terminal would obey. Each character goes by itself, so a code may be cut anywhere.

    Carriage returns are left out, since they mostly come before a line feed.
    """
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], str(text).replace("\r", ""))


def _show(chunk: dict[str, Any], reply: dict[str, str]) -> None:
    if "error" in chunk:
        raise RequestError(_inert(chunk["error"]["message"]))
    progress = chunk.get("prompt_progress")
    if progress and progress["time_ms"] > PROGRESS_MS and sys.stdout.isatty():
        is_done = progress["processed"] == progress["total"]
        line = "" if is_done else f"[read {progress['processed']} of {progress['total']} tokens]"
        print(CLEAR_LINE + _inert(line), end="", flush=True)
    for field in ("reasoning_content", "content"):
        if text := chunk["choices"][0]["delta"].get(field):
            if field == "content" and not reply["content"] and reply["reasoning_content"]:
                print("\n")
            dim = field == "reasoning_content" and sys.stdout.isatty()
            print(f"\x1b[2m{_inert(text)}\x1b[0m" if dim else _inert(text), end="", flush=True)
            reply[field] += text
    if report := chunk.get("warmstate"):
        reused = f"reused {report['restored_tokens']} of {report['prompt_tokens']} prompt tokens"
        print(_inert(f"\n[{reused}: {report['explanation']}]"))
    if timings := chunk.get("timings"):
        computed = f"computed {timings['prompt_n']} at {timings['prompt_per_second']:.1f} tokens/s"
        generated = f"generated {timings['predicted_n']} at {timings['predicted_per_second']:.1f} tokens/s"
        print(_inert(f"[{computed}, {generated}]"))
