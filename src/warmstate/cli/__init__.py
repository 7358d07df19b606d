"""This is the command line. Each command imports its heavy dependencies only when it runs."""

import argparse
import logging
import os
import sys
from importlib.metadata import version

from warmstate.cli import cache, chat, launch, listing, models, ps, replay, run, serve, verify, warm, why
from warmstate.cli.flags import Group
from warmstate.cli.parser import CommandParser, escape_controls
from warmstate.errors import WarmstateError
from warmstate.system.logs import log_to_stderr
from warmstate.system.process import prepare_for_command

# Each command's help shows its arguments, and then these examples.
COMMANDS = {
    serve: (
        "MODEL...",
        "Qwen/Qwen3.5-0.8B",
        "model.gguf --port 8080 --cache-memory 8GiB --cache-dir cache",
        "chat.gguf coder.gguf embedder.gguf --max-loaded 2",
    ),
    run: ("MODEL [PROMPT]", "Qwen/Qwen3.5-0.8B", "model.gguf 'Why is the sky blue?'"),
    chat: ("", "--system 'Answer briefly.'", "--url http://attic.local:8000 --api-key KEY"),
    launch: ("AGENT [-- ARGUMENTS]", "claude", "codex --model coder -- exec 'Mend the failing test.'"),
    listing: ("", ""),
    ps: ("", "--port 8080"),
    why: ("[ID]", "", "chatcmpl-0123456789abcdef01234567"),
    warm: ("MODEL FILE", "Qwen/Qwen3.5-0.8B prompts.jsonl"),
    cache: ("{info,verify,prune} [DIR]", "info", "prune cache --cache-disk 5GiB"),
    models: ("{list,prune}", "list", "prune --keep 10GiB"),
    verify: ("MODEL", "Qwen/Qwen3.5-0.8B", "model.gguf --kv-dtype int8"),
    replay: (
        "TRACE --model MODEL --cache-memory SIZE",
        "trace.jsonl --model config.json --cache-memory 1GiB,8GiB",
    ),
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="warmstate",
        description="Serve hybrid language models with an exact prefix cache.",
        epilog="Start with `warmstate serve MODEL`. Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=f"warmstate {version('warmstate')}")
    commands = parser.add_subparsers(
        title="commands", dest="command", required=True, metavar="COMMAND", parser_class=CommandParser
    )
    known_flags: set[str] = set()
    for module, (arguments, *examples) in COMMANDS.items():
        name = "list" if module is listing else module.__name__.rpartition(".")[2]
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary, known_flags=known_flags)
        module.configure(command)
        command.usage = f"warmstate {name} {arguments}".strip() + " [options]"
        command.epilog = "examples:" + "".join(f"\n  warmstate {name} {each}".rstrip() for each in examples)
        _add_general_flags(command, "info" if module is serve else "warning")
        command.share_flags()
        command.set_defaults(run=module.run)
    return parser


def _add_general_flags(parser: argparse.ArgumentParser, log_level: str) -> None:
    add = Group(parser, "general", "Every flag is also a variable: --log-level is WARMSTATE_LOG_LEVEL.")
    add(
        "--config FILE",
        'read flags from a TOML file, with lines such as log-level = "debug"',
        is_config_file=True,
    )
    levels = ("debug", "info", "warning", "error")
    add("--log-level", "how much to log", type=str.lower, choices=levels, default=log_level)
    add.add_argument("-h", "--help", action="help", help="show this help")


def main() -> int:
    prepare_for_command()
    arguments = make_parser().parse_args()
    log_to_stderr(logging.getLevelNamesMapping()[arguments.log_level.upper()])
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    backends = {getattr(each, "backend", None) for each in (arguments, *arguments.tables.values())}
    if arguments.command != "verify" and backends <= {None, "cpu"}:
        # transformers imports torch if it finds it, which costs seconds and 200 MB for nothing.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        return int(arguments.run(arguments) or 0)
    except WarmstateError as error:
        print(escape_controls(f"warmstate: error: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
