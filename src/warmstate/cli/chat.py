"""Chat with a running server, and see what each turn reused."""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any

from warmstate.cli.flags import Group
from warmstate.cli.parser import escape_controls
from warmstate.cli.remote import Remote, add_server_flags
from warmstate.errors import ContextLengthError, RequestError
from warmstate.system.process import END_OF_INPUT_KEY

HELP = f"/clear starts a new chat, /exit or {END_OF_INPUT_KEY} leaves, and Ctrl-C stops a reply."
FULL_CONTEXT = (
    "The context is full. /clear starts a new chat. For longer chats, start the server with a larger "
    "--max-model-len or --cache-memory."
)
PROGRESS_MS = 500  # A shorter prefill shows no progress.
CLEAR_LINE = "\r\x1b[K"


def configure(parser: argparse.ArgumentParser) -> None:
    add = Group(parser, "options")
    add_server_flags(add)
    add("-m --model NAME", "one of the server's models (default: the first that generates text)")
    add_chat_flags(add)


def add_chat_flags(add: Group) -> None:
    add("--system TEXT", "a system message to begin the chat with")
    add("--max-tokens N", "the most tokens in a reply", default=1024)


def run(arguments: argparse.Namespace) -> None:
    server = Remote.of(arguments)
    converse(server, arguments.model or server.default_model(), arguments)


def converse(
    server: Remote, model: str | None, arguments: argparse.Namespace, only: str | None = None
) -> bool:
    """Reads the user's turns, or takes `only` as the one turn. Returns False if that turn failed."""
    body = {"model": model, "max_tokens": arguments.max_tokens, "stream": True, "return_progress": True}
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    history = list(opening)
    if only is not None:
        return bool(_turn(server, body, history, {"role": "user", "content": only}))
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
            history += _turn(server, body, history, {"role": "user", "content": text})
    return True


def _read_line() -> str:
    try:
        return input("> ")
    except EOFError:
        print()
        return "/exit"


def _turn(
    server: Remote, body: dict[str, Any], history: list[dict[str, str]], question: dict[str, str]
) -> list[dict[str, str]]:
    """Returns the messages for the history, which are none if the turn failed or stopped before any text."""
    reply = {"role": "assistant", "content": "", "reasoning_content": ""}
    try:
        for chunk in _ask(server, body | {"messages": [*history, question]}):
            _show(chunk, reply)
            written = chunk.get("timings", {}).get("predicted_n", body["max_tokens"])
            if chunk["choices"][0].get("finish_reason") == "length" and written < body["max_tokens"]:
                print(f"[The reply was cut. {FULL_CONTEXT}]")
    except RequestError as error:
        advice = f"\n{FULL_CONTEXT}" if error.code == ContextLengthError.code else ""
        print(escape_controls(f"error: {error}{advice}"), file=sys.stderr)
        return []
    except KeyboardInterrupt:
        print("\n[stopped]")
        return [question, reply] if reply["content"] else []
    return [question, reply]


def _ask(server: Remote, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    with server.open("/v1/chat/completions", body) as stream:
        for line in stream:
            if line.startswith(b"data: {"):
                yield json.loads(line[6:])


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
