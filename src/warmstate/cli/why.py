"""Say why a request missed the cache of a running server, and which misses cost most."""

import argparse
import sys
from typing import Any
from urllib.parse import urlencode

from warmstate.cli.flags import Group
from warmstate.cli.parser import escape_controls
from warmstate.cli.remote import Remote, add_server_flags
from warmstate.errors import WarmstateError

SHOWN_CAUSES = 3
INVERTED, PLAIN = "\x1b[7m", "\x1b[0m"
SAME_TEXT = "The text is the same, but it was cut into other tokens."


def configure(parser: argparse.ArgumentParser) -> None:
    add = Group(parser, "options")
    help_text = "a response's id (default: the last request that missed for a known reason)"
    parser.add_argument("id", nargs="?", metavar="ID", help=help_text)
    add("--cache-salt SALT", "the request's cache_salt, without which its words are not shown", default="")
    add_server_flags(add)


def run(arguments: argparse.Namespace) -> None:
    server = Remote.of(arguments)
    request_id = arguments.id or _last_miss(server)
    if not request_id:
        print("No recent request is known to have missed the cache.")
        return
    status = server.ask(f"/v1/cache?{urlencode({'request': request_id, 'cache_salt': arguments.cache_salt})}")
    if not (request := status["request"]):
        raise WarmstateError(f"{request_id} is not among the recent requests of this API key")
    print(escape_controls(f"{request['id']}: {_outcome(request)}"))
    if difference := request.get("difference"):
        _print_difference(difference)
    elif reason := request.get("no_difference"):
        print(escape_controls(reason))
    if status["causes"]:
        print("\nThe misses that cost most:")
    for each in status["causes"][:SHOWN_CAUSES]:
        requests = f"{each['requests']:,} request" + "s" * (each["requests"] != 1)
        print(
            escape_controls(f"  {each['cause']}: {each['tokens']:,} tokens in {requests}. {each['advice']}")
        )


def _last_miss(server: Remote) -> str | None:
    misses = []
    for model in server.ask("/v1/cache")["models"]:
        status = server.ask(f"/v1/cache?{urlencode({'model': model['name']})}")
        requests = [*status["active"], *status["recent"], *status["unfinished"]]
        misses += [each for each in requests if each.get("reason") not in (None, "never_seen", "unknown")]
    return str(max(misses, key=lambda each: each["time"])["id"]) if misses else None


def _outcome(request: dict[str, Any]) -> str:
    parts = []
    if "explanation" in request:
        reused = f"reused {request['restored_tokens']:,} of {request['prompt_tokens']:,} prompt tokens"
        parts.append(f"{reused} ({request['explanation']})")
    if request.get("error"):
        parts.append(f"{request['outcome']}: {request['error']}")
    return "; ".join(parts) or "it is waiting"


def _print_difference(difference: dict[str, str]) -> None:
    """Prints the earlier and the new text. Outside a terminal, brackets mark the change, as in git."""
    text = {name: escape_controls(part.translate({10: "↵", 13: "\\r"})) for name, part in difference.items()}
    if not (text["earlier"] or text["new"]):
        print(SAME_TEXT)
        return
    for name, brackets in (("earlier", ("[-", "-]")), ("new", ("{+", "+}"))):
        opening, closing = (INVERTED, PLAIN) if sys.stdout.isatty() else brackets
        print(f"  {name + ':':<9}{text['before']}{opening}{text[name]}{closing}{text['after']}")
