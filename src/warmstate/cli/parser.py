"""A flag comes from the command line, a WARMSTATE_* variable or a TOML file, in that order of priority."""

import argparse
import json
import os
import re
import sys
import tomllib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import partial
from typing import Any, NoReturn, TextIO

import configargparse

from warmstate.cli.flags import SWITCH_WORDS, comma_list

PREFIX = "WARMSTATE_"
OTHER_VARIABLES = ("WARMSTATE_HOME", "WARMSTATE_HOME_SIZE")
JSON_KEYS = ("chat-template-kwargs",)
TEXT_KEYS = ("system", *JSON_KEYS)  # Only these may hold a tab or a line break.
BACKSLASH_ADVICE = "in double quotes a backslash begins an escape, so put a path in single quotes: 'D:\\temp'"
# These flags concern a whole server or another command, so a model's table cannot have them.
SERVER_KEYS = (
    *("host", "port", "api-key", "cors-origins", "allowed-hosts", "record", "max-loaded", "log-level"),
    *("replicas", "ray-address", "url", "explain-text"),
)
MAX_FILE_CHARS = 1 << 20
VARIABLE_LIKENESS = 0.8
# These are Unicode's control characters but tab and line feed, and the surrogates, which cannot be printed.
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def escape_controls(text: object) -> str:
    """Spells out the characters that a terminal would obey. The text may be cut anywhere, even in a code.

    Carriage returns are left out, since they mostly come before a line feed.
    """
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], str(text).replace("\r", ""))


class TomlReader(configargparse.ConfigFileParser):  # type: ignore[misc]
    """A key is a flag's long name. One file may serve several commands, and each takes its own keys."""

    def __init__(self, own: Mapping[str, argparse.Action], known: Iterable[str]) -> None:
        """`own` has this command's flags, under each of their names."""
        self._own = own
        self._known = known
        self.tables: dict[str, dict[str, Any]] = {}  # Each of the file's [models.NAME] has its flags here.

    def parse(self, stream: TextIO) -> dict[str, Any]:
        try:
            text = stream.read(MAX_FILE_CHARS + 1)
            if len(text) > MAX_FILE_CHARS:
                raise ValueError(f"it has more than {MAX_FILE_CHARS:,} characters")
            top_level = _read_toml(text)
            self.tables = self._model_tables(top_level.pop("models", {}))
            return self._flags(top_level)
        except (ValueError, TypeError, RecursionError) as error:
            cause = "it is not UTF-8" if isinstance(error, UnicodeError) else error
            raise configargparse.ConfigFileParserException(f"{stream.name}: {cause}") from error

    def _model_tables(self, tables: Any) -> dict[str, dict[str, Any]]:
        if not isinstance(tables, dict) or not all(isinstance(each, dict) for each in tables.values()):
            raise ValueError("models must hold a table for each model, as in [models.coder]")
        flags = {}
        for name, table in tables.items():
            try:
                flags[name] = self._table_flags(table)
            except ValueError as error:
                raise ValueError(f"in [models.{name}], {error}") from error
        return flags

    def _table_flags(self, table: dict[str, Any]) -> dict[str, Any]:
        keys = {given.replace("_", "-"): value for given, value in table.items()}
        if any(isinstance(value, dict) and key not in JSON_KEYS for key, value in keys.items()):
            raise ValueError(
                'there is another table: a name with a dot needs quotes, as in [models."qwen3.5"]'
            )
        if misplaced := next((key for key in keys if key in SERVER_KEYS), None):
            raise ValueError(f"{misplaced} is not one model's flag: move it above the first table")
        flags = self._flags(table)
        if keys.keys().isdisjoint(("model", "hf-repo")):
            raise ValueError("model is missing")
        return flags

    def _flags(self, table: dict[str, Any]) -> dict[str, Any]:
        flags: dict[str, Any] = {}
        for given, value in table.items():
            key = given.replace("_", "-")
            if isinstance(value, dict) and key not in JSON_KEYS:
                suggestion = _suggestion(key, JSON_KEYS)
                raise ValueError(
                    f"[{given}] is a table, but flags go at the top level or in [models.NAME]{suggestion}"
                )
            if key not in self._known or key == "config":
                raise ValueError(f"unknown key {given!r}{_suggestion(key, set(self._known) - {'config'})}")
            if action := self._own.get(key):
                name = _long_names(action)[0]
                _check_value(given, value, action, is_text=key in TEXT_KEYS)
                if name in flags:
                    raise ValueError(f"{name} is set twice")
                flags[name] = value if isinstance(value, list) else _as_text(value)
        return flags


class CommandParser(configargparse.ArgumentParser):  # type: ignore[misc]
    def __init__(self, known_flags: set[str], **options: Any) -> None:
        """`known_flags` is shared by all commands, and each adds its own with `share_flags`."""
        self._flags: dict[str, argparse.Action] = {}
        self._known_flags = known_flags
        self._reader = TomlReader(self._flags, known_flags)
        super().__init__(
            config_file_parser_class=self._reader,
            config_file_open_func=partial(open, encoding="utf-8-sig"),
            add_config_file_help=False,
            add_env_var_help=False,
            add_help=False,
            formatter_class=partial(argparse.RawDescriptionHelpFormatter, max_help_position=30),
            **options,
        )

    def share_flags(self) -> None:
        """Gives each flag its variable and its config key. This must follow the last `add_argument`."""
        for action in self._actions:
            if names := _long_names(action):
                action.env_var = _variable(names[0])
                self._flags |= dict.fromkeys(names, action)
        self._known_flags.update(self._flags)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        """A command that has a default for `rest` gets there the words left over, and all after `--`."""
        self._warn_of_misspelt_variables()
        takes_rest, after_dashes = self.get_default("rest") is not None, []
        if takes_rest and "--" in args:
            args, after_dashes = args[: args.index("--")], args[args.index("--") + 1 :]
        arguments, unknown = super().parse_known_args(args, namespace, env_vars=self._variables())
        if flag := next((each.partition("=")[0] for each in unknown if each.startswith("--")), None):
            self.error(f"unknown flag {flag}{_suggestion(flag, [f'--{name}' for name in self._flags])}")
        if takes_rest:
            arguments.rest = [each for each in unknown if not each.startswith("-")] + after_dashes
            unknown = [each for each in unknown if each.startswith("-")]
        arguments.tables = {name: self._for_table(arguments, name) for name in self._reader.tables}
        return arguments, unknown

    def _for_table(self, shared: argparse.Namespace, name: str) -> argparse.Namespace:
        """Returns the arguments with a model's own flags in place. `own_flags` lists their destinations."""
        own = argparse.Namespace(**vars(shared) | {"model": None, "model_flag": None, "hf_repo": None})
        own.own_flags = {self._flags[key].dest for key in self._reader.tables[name]}
        for key, value in self._reader.tables[name].items():
            action = self._flags[key]
            try:
                setattr(own, action.dest, self._converted(action, value))
            except argparse.ArgumentError as error:
                self.error(f"in [models.{name}], {key}: {error.message}")
        return own

    def _converted(self, action: argparse.Action, value: Any) -> Any:
        if action.nargs == 0:
            if (state := SWITCH_WORDS.get(str(value).lower(), str(value).lower())) not in ("on", "off"):
                raise argparse.ArgumentError(action, f"{value!r} is neither true nor false")
            return action.const if state == "on" else action.default
        if isinstance(action, argparse._AppendAction):
            return [str(each) for each in (value if isinstance(value, list) else [value])]
        if isinstance(value, list):
            raise argparse.ArgumentError(action, "it takes one value, not a list")
        return self._get_values(action, [value])

    def error(self, message: str) -> NoReturn:
        """Exits with one line, which names the file or variable that a bad value came from."""
        named = re.findall(r"--[a-z-]+", message.partition(":")[0])
        for source, settings in getattr(self, "_source_to_settings", {}).items():
            for key, (action, _) in settings.items():
                if action and set(named) & set(action.option_strings):
                    message += f" (from {source.partition('|')[2] or key})"
        print(escape_controls(f"{self.prog}: error: {message}"), file=sys.stderr)
        sys.exit(2)

    def _variables(self) -> dict[str, str]:
        """Returns the variables that are set and not empty, each under its flag's first name."""
        found = {
            _variable(_long_names(action)[0]): value
            for name, action in reversed(self._flags.items())
            if (value := os.environ.get(_variable(name), "").strip())
        }
        if "://" in found.get(f"{PREFIX}PORT", ""):  # Kubernetes sets it for a service named warmstate.
            del found[f"{PREFIX}PORT"]
        if keys := found.get(f"{PREFIX}API_KEY"):
            found[f"{PREFIX}API_KEY"] = json.dumps(comma_list([keys]))
        return found

    def _warn_of_misspelt_variables(self) -> None:
        """Only warns, since other programs may set variables with this prefix."""
        known = [name.removeprefix(PREFIX) for name in (*map(_variable, self._known_flags), *OTHER_VARIABLES)]
        for name in os.environ:
            short = name.removeprefix(PREFIX)
            if short != name and short not in known:
                for meant in get_close_matches(short, known, 1, VARIABLE_LIKENESS):
                    print(f"warmstate: {name} is not read; did you mean {PREFIX}{meant}?", file=sys.stderr)


def _read_toml(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        lines = text.split("\n")
        place = re.search(r"at line (\d+)", str(error))
        line = lines[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        advice = f"; {BACKSLASH_ADVICE}" if "\\" in line else ""
        raise ValueError(f"it is not valid TOML: {error}{advice}") from error


def _check_value(key: str, value: Any, action: argparse.Action, is_text: bool) -> None:
    """Refuses what is valid TOML, but would become a name or a path that nobody meant."""
    for each in value if isinstance(value, list) else [value]:
        if isinstance(each, str) and not is_text and (control := re.search(r"[\x00-\x1f]", each)):
            raise ValueError(f"{key} holds the control character {control[0]!r}; {BACKSLASH_ADVICE}")
        if isinstance(each, bool) and action.nargs != 0 and not action.choices:
            raise ValueError(f"{key} takes a value, not true or false; leave it out for its default")


def _long_names(action: argparse.Action) -> list[str]:
    return [flag[2:] for flag in action.option_strings if flag.startswith("--") and flag != "--help"]


def _variable(flag_name: str) -> str:
    return PREFIX + flag_name.upper().replace("-", "_")


def _as_text(value: Any) -> str:
    return json.dumps(value) if isinstance(value, dict | bool) else str(value)


def _suggestion(given: str, known: Iterable[str]) -> str:
    return "".join(f"; did you mean {each}?" for each in get_close_matches(given.lower(), list(known), 1))
