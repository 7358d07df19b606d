"""Chat with a running server, and see what each turn reused."""

import argparse
import json
import os
import sys
import urllib.error
import urllib.request
from http.client import HTTPException
from typing import Any

from warmstate.cli.flags import positive
from warmstate.errors import RequestError, WarmstateError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="default: %(default)s")
    parser.add_argument("--api-key", help="default: the first in WARMSTATE_API_KEY")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--max-tokens", type=positive, default=1024, metavar="N", help="default: %(default)s")


def run(arguments: argparse.Namespace) -> None:
    history = [{"role": "system", "content": arguments.system}] if arguments.system else []
    while True:
        try:
            question = {"role": "user", "content": input("> ")}
        except EOFError:
            print()
            return
        if question["content"].strip():
            try:
                history += [question, _ask(arguments, [*history, question])]
            except RequestError as error:
                print(f"error: {error}", file=sys.stderr)


def _ask(arguments: argparse.Namespace, messages: list[dict[str, str]]) -> dict[str, str]:
    url = arguments.url.rstrip("/").removesuffix("/v1") + "/v1/chat/completions"
    key = arguments.api_key or os.environ.get("WARMSTATE_API_KEY", "").split(",")[0]
    body = json.dumps({"messages": messages, "max_tokens": arguments.max_tokens, "stream": True}).encode()
    reply = {"role": "assistant", "content": "", "reasoning_content": ""}
    try:
        request = urllib.request.Request(
            url, body, {"content-type": "application/json", "authorization": f"Bearer {key}"}
        )
        with urllib.request.urlopen(request) as stream:
            for line in stream:
                if line.startswith(b"data: {"):
                    _show(json.loads(line[6:]), reply)
    except urllib.error.HTTPError as error:
        answer = error.read().decode(errors="replace")
        message = (
            json.loads(answer)["error"]["message"]
            if answer.startswith('{"error"')
            else f"status {error.code}"
        )
        raise (RequestError if error.code in (400, 413, 429) else WarmstateError)(message) from error
    except (OSError, ValueError, HTTPException) as error:
        raise WarmstateError(
            f"no server answers at {arguments.url}: {getattr(error, 'reason', error)}"
        ) from error
    return reply


def _show(chunk: dict[str, Any], reply: dict[str, str]) -> None:
    if "error" in chunk:
        raise RequestError(chunk["error"]["message"])
    for field in ("reasoning_content", "content"):
        if text := chunk["choices"][0]["delta"].get(field):
            gap = "\n\n" * (field == "content" and not reply["content"] and bool(reply["reasoning_content"]))
            dim = field == "reasoning_content" and sys.stdout.isatty()
            print(gap + (f"\x1b[2m{text}\x1b[0m" if dim else text), end="", flush=True)
            reply[field] += text
    if report := chunk.get("warmstate"):
        print(
            f"\n[reused {report['restored_tokens']} of {report['prompt_tokens']} prompt tokens: "
            f"{report['explanation']}]"
        )
