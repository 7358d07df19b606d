"""The command line. Each command imports what it needs only when it runs."""

import argparse
import logging
import os
import sys
from importlib.metadata import version

from warmstate.cli import cache, chat, models, replay, serve, verify, warm
from warmstate.cli.parser import CommandParser
from warmstate.errors import WarmstateError
from warmstate.system.logs import log_to_stderr
from warmstate.system.process import prepare_for_command


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="warmstate", description="Serve hybrid language models with an exact prefix cache."
    )
    parser.add_argument("--version", action="version", version=f"warmstate {version('warmstate')}")
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="COMMAND", parser_class=CommandParser
    )
    known_flags: set[str] = set()
    for module in (serve, chat, warm, cache, models, verify, replay):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, known_flags=known_flags
        )
        command.add_argument("--config", is_config_file=True, metavar="FILE", help="flags in TOML")
        command.add_argument(
            "--log-level",
            type=str.lower,
            choices=("debug", "info", "warning", "error"),
            default="info" if module is serve else "warning",
            help="default: %(default)s",
        )
        module.configure(command)
        command.share_flags()
        command.set_defaults(run=module.run)
    return parser


def main() -> int:
    prepare_for_command()
    arguments = make_parser().parse_args()
    log_to_stderr(logging.getLevelNamesMapping()[arguments.log_level.upper()])
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if arguments.command != "verify" and getattr(arguments, "backend", None) in (None, "cpu"):
        # transformers imports torch if it finds it, which costs seconds and 200 MB for nothing.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        return int(arguments.run(arguments) or 0)
    except WarmstateError as error:
        print(f"warmstate: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
