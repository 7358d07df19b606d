"""These functions read and write JSON values, and accept the Python literals that models write for them."""

import ast
import json
import re
import sys
from collections.abc import Callable
from typing import Any

from warmstate.frontend.json_size import load_json

MAX_DEPTH = 64
JSON_NAMES = {"true": True, "false": False, "null": None}
# Python's parser takes hundreds of bytes for each character outside a string, and cannot be interrupted.
MAX_PYTHON_CHARS = 1 << 16
# This matches a comment or a string, which may be left open.
PYTHON_TEXT = re.compile(r"""#[^\n\r]*+|('''|\"\"\"|'|")(?:[^\\'"]++|\\.|(?!\1)['"])*+\1?""", re.DOTALL)
F_STRING = re.compile(r"[fFtT][rR]?'")


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(JSON_NAMES[node.id]) if node.id in JSON_NAMES else node


def load_literal(text: str) -> Any:
    """Parses JSON or a Python literal into a JSON value. Raises ValueError for any other text."""
    try:
        try:
            value = load_json(text, strict=False)
        except json.JSONDecodeError:
            value = _load_python(text.strip())
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError("not a literal") from error
    return as_json(value)


def _load_python(text: str) -> Any:
    code = PYTHON_TEXT.sub("'", text, count=MAX_PYTHON_CHARS)
    if len(code) > MAX_PYTHON_CHARS or F_STRING.search(code):
        raise ValueError("too long for a literal, or code in a string")
    source = re.sub(r"\\(.)", _python_escape, text)
    return ast.literal_eval(_JsonNames().visit(ast.parse(source, mode="eval")))


def _python_escape(escape: re.Match[str]) -> str:
    """Keeps the backslash of an unknown escape, such as one in a regular expression or a Windows path."""
    if escape[1] == "/":
        return "/"
    return escape[0] if escape[1] in "\\'\"bfnrtux" else "\\" + escape[0]


def as_json(value: Any, depth: int = MAX_DEPTH) -> Any:
    """Returns a copy that can be serialised as JSON in UTF-8. Raises ValueError if there is none."""
    if depth == 0:
        raise ValueError("nested too deeply")
    if isinstance(value, dict):
        return {whole_characters(str(key)): as_json(member, depth - 1) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(member, depth - 1) for member in value]
    if isinstance(value, set):
        return as_json(sorted(value, key=repr), depth)
    if isinstance(value, str):
        return whole_characters(value)
    if value is None or (isinstance(value, int | float) and abs(value) <= sys.float_info.max):
        return value
    raise ValueError("JSON has no such value")


def dump(value: Any) -> str:
    """Writes JSON exactly as a chat template's `tojson` filter does."""
    return json.dumps(value, ensure_ascii=False)


def dump_canonical(value: Any) -> str:
    """Writes JSON with sorted keys and no spaces."""
    return json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))


def whole_characters(text: str) -> str:
    """Replaces half a surrogate pair, which is left when a client cuts an emoji in two, with U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Returns a copy in which `change` has been applied to every string, including the keys."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(member, change) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(member, change) for member in value]
    return value
