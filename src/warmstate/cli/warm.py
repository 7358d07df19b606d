"""Fill a cache folder from a file of prompts, ahead of serving."""

import argparse
import contextlib
import queue
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from warmstate.cache.disk.folder import default_folder
from warmstate.cli import flags
from warmstate.errors import RequestError, StorageError, WarmstateError
from warmstate.frontend.generation import Defaults, Generation, Settings
from warmstate.frontend.grammar.output_format import read_output_format
from warmstate.frontend.messages import Conversation, Message
from warmstate.protocols.saved_requests import read_request, read_saved
from warmstate.system.progress import ProgressBar

if TYPE_CHECKING:
    from warmstate.core.client import CoreClient
    from warmstate.frontend.reply import Reply

UNLIMITED_RATE = 1 << 60


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    file_help = "JSON Lines of requests, or a .txt file with a prompt on each line"
    parser.add_argument("file", type=Path, metavar="FILE", help=file_help)
    add = flags.Group(parser, "common options", "Give the flags that `warmstate serve` will get.")
    add("--api-key KEY", "the key that clients will send; of several, the first is used", action="append")
    add("--cache-salt SALT", "the cache_salt for requests that have none")
    flags.add_engine_flags(parser, add)
    flags.add_template_flags(flags.Group(parser, "defaults for requests"))


def run(arguments: argparse.Namespace) -> None:
    from warmstate.core.backend_choice import find_model
    from warmstate.core.client import CoreClient
    from warmstate.frontend.frontend import Frontend, read_template

    options, records = flags.engine_options(arguments), list(read_saved(arguments.file))
    if not (options.disk_cache and options.prefix_cache):
        raise WarmstateError("warm needs the prefix cache and the disk cache: that is where its work is kept")
    # A folder that is named must be usable, and no budget holds back what the user has asked for.
    options = replace(
        options, cache_dir=options.cache_dir or default_folder(), cache_disk_rate=UNLIMITED_RATE
    )
    if not records:
        raise WarmstateError(f"{arguments.file} holds no prompts")
    read_template(options)
    with contextlib.closing(CoreClient(find_model(arguments.model, options), options)) as client:
        defaults = Defaults(template_options=flags.template_options(arguments))
        frontend = Frontend(client, client.bundle, options, defaults)
        replies = []
        for where, record in records:  # All are checked before any is computed.
            try:
                replies.append(frontend.prepare(_generation(record, arguments)))
            except RequestError as error:
                raise WarmstateError(f"{where}: {error}") from error
        total = sum(len(reply.request.prompt) for reply in replies)
        with ProgressBar(total=total, desc="warming", unit=" tokens") as bar:
            cached = sum(_compute(client, reply, bar) for reply in replies)
        status = client.status()
        if not status["disk_writable"]:
            raise StorageError(f"could not write to {options.cache_dir}")
        prompts = f"{len(replies)} prompts, {total} tokens, {cached} of them already cached"
        print(f"{prompts}; {status['disk_entries']} prefixes on disk")


def _generation(record: Any, arguments: argparse.Namespace) -> Generation:
    from warmstate.server.http.guards import key_namespace

    request = read_request(record, arguments.images == "placeholder")
    given = request.input
    if isinstance(given, Conversation) and {message.role for message in given.messages} == {"system"}:
        given.messages.append(Message("user", "?"))  # Most templates need a user message.
    settings = Settings(max_tokens=0, cache_salt=request.body.get("cache_salt") or arguments.cache_salt)
    namespace = key_namespace(arguments.api_key[0]) if any(arguments.api_key or ()) else ""
    return Generation(given, settings, namespace, read_output_format(request.body))


def _compute(client: "CoreClient", reply: "Reply", bar: ProgressBar) -> int:
    """Computes one prompt and writes it to disk. Returns how many of its tokens were already cached."""
    updates: queue.SimpleQueue[Any] = queue.SimpleQueue()
    start = bar.n
    client.submit([(reply.request, updates.put)])
    while (update := updates.get()).is_early:
        bar.update(start + update.timings.cache_n + update.timings.prompt_n - bar.n)
    cached = reply.read(update).cache.restored_tokens
    client.flush()
    bar.update(start + len(reply.request.prompt) - bar.n)
    return cached
