"""Serve a model and chat with it, or answer one PROMPT."""

import argparse
import signal
import sys

from warmstate.cli import chat, flags, serve
from warmstate.cli.remote import Remote
from warmstate.errors import WarmstateError


def configure(parser: argparse.ArgumentParser) -> None:
    serve.configure(parser, port=0)  # Here `rest` is the prompt.
    chat.add_chat_flags(flags.Group(parser, "chat"))


def run(arguments: argparse.Namespace) -> int:
    models = serve.model_settings(arguments, [arguments.model] if arguments.model else [], progress=True)
    if len(models) > 1:
        raise WarmstateError(f"name one of these models: {', '.join(model.names[0] for model in models)}")
    prompt = " ".join(arguments.rest) or None
    with serve.serving(arguments, models) as (http, url):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # Ctrl-C stops a reply, and not the server.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # The cache is then still written to disk.
        if sys.stdin.isatty() and prompt is None:
            print(f"Serving {models[0].names[0]} at {url}")
        try:
            return int(not chat.converse(Remote.of(arguments, url), None, arguments, prompt))
        finally:
            http.stop()
