"""Compute a file of prompts or messages into a cache folder."""

import argparse
import contextlib
import queue
from pathlib import Path
from typing import TYPE_CHECKING, Any

from warmstate.cli.default_flags import add_template_flags, template_options
from warmstate.cli.flags import MODEL_HELP, add_engine_flags, engine_options
from warmstate.errors import RequestError, StorageError, WarmstateError
from warmstate.frontend.generation import Defaults
from warmstate.frontend.grammar.output_format import read_output_format
from warmstate.frontend.messages import Conversation, Message
from warmstate.protocols.saved_requests import read_request, read_saved
from warmstate.system.progress import ProgressBar

if TYPE_CHECKING:
    from warmstate.core.client import CoreClient
    from warmstate.frontend.generation import Generation
    from warmstate.frontend.reply import Reply


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_engine_flags(parser)
    add_template_flags(parser)
    parser.add_argument(
        "file",
        type=Path,
        metavar="FILE",
        help="JSON Lines of requests, or a .txt file with a prompt on each line",
    )
    parser.add_argument(
        "--api-key",
        action="append",
        metavar="KEY",
        help="the key under which the server will be asked; of several, the first",
    )
    parser.add_argument("--cache-salt", metavar="SALT", help="for requests that name none")


def run(arguments: argparse.Namespace) -> None:
    from warmstate.core.client import CoreClient
    from warmstate.core.memory_estimate import find_model
    from warmstate.frontend.frontend import Frontend, read_template

    if not arguments.cache_dir:
        raise WarmstateError("warm needs --cache-dir: that is where its work is kept")
    options, records = engine_options(arguments), list(read_saved(arguments.file))
    if not records:
        raise WarmstateError(f"{arguments.file} holds no prompts")
    read_template(options)
    with contextlib.closing(CoreClient(find_model(arguments.model, options), options)) as client:
        defaults = Defaults(template_options=template_options(arguments))
        frontend = Frontend(client, client.bundle, options, defaults)
        replies = []
        for where, record in records:  # all are checked before any is computed
            try:
                replies.append(frontend.prepare(_generation(record, arguments)))
            except RequestError as error:
                raise WarmstateError(f"{where}: {error}") from error
        total = sum(len(reply.request.prompt) for reply in replies)
        with ProgressBar(total=total, desc="warming", unit=" tokens") as bar:
            cached = sum(_compute(client, reply, bar) for reply in replies)
        status = client.status()
        if not status["disk_writable"]:
            raise StorageError(f"could not write to {arguments.cache_dir}")
        print(
            f"{len(replies)} prompts, {total} tokens, {cached} of them already cached; "
            f"{status['disk_entries']} prefixes on disk"
        )


def _generation(record: Any, arguments: argparse.Namespace) -> "Generation":
    from warmstate.frontend.generation import Generation, Settings
    from warmstate.server.http.guards import key_namespace

    request = read_request(record, arguments.images == "placeholder")
    given = request.input
    if isinstance(given, Conversation) and {message.role for message in given.messages} == {"system"}:
        given.messages.append(Message("user", "?"))  # most templates want a question
    settings = Settings(max_tokens=0, cache_salt=request.body.get("cache_salt") or arguments.cache_salt)
    namespace = key_namespace(arguments.api_key[0]) if any(arguments.api_key or ()) else ""
    return Generation(given, settings, namespace, read_output_format(request.body))


def _compute(client: "CoreClient", reply: "Reply", bar: ProgressBar) -> int:
    updates: queue.SimpleQueue[Any] = queue.SimpleQueue()
    start = bar.n
    client.submit([(reply.request, updates.put)])
    while (update := updates.get()).is_early:
        bar.update(start + update.timings.cache_n + update.timings.prompt_n - bar.n)
    cached = reply.read(update).cache.restored_tokens
    client.flush()
    bar.update(start + len(reply.request.prompt) - bar.n)
    return cached
