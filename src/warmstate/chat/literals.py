"""JSON values as models and clients really write them."""

import ast
import json
import re
import sys
from collections.abc import Callable
from typing import Any

MAX_DEPTH = 64
JSON_NAMES = {"true": True, "false": False, "null": None}


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(JSON_NAMES[node.id]) if node.id in JSON_NAMES else node


def load_literal(text: str) -> Any:
    """JSON, or a Python literal, as a value that can be sent on. Raises ValueError for anything else."""
    try:
        try:
            value = json.loads(text, strict=False)
        except json.JSONDecodeError:
            source = re.sub(r"\\(.)", _python_escape, text.strip())
            value = ast.literal_eval(_JsonNames().visit(ast.parse(source, mode="eval")))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError("not a literal") from error
    return _as_json(value, MAX_DEPTH)


def _python_escape(escape: re.Match[str]) -> str:
    """One that means nothing, as in a regular expression or a Windows path, keeps its backslash."""
    if escape[1] == "/":
        return "/"
    return escape[0] if escape[1] in "\\'\"bfnrtux" else "\\" + escape[0]


def _as_json(value: Any, depth: int) -> Any:
    if depth == 0:
        raise ValueError("nested too deeply")
    if isinstance(value, dict):
        return {whole_characters(str(key)): _as_json(member, depth - 1) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(member, depth - 1) for member in value]
    if isinstance(value, set):
        return _as_json(sorted(value, key=repr), depth)
    if isinstance(value, str):
        return whole_characters(value)
    if value is None or (isinstance(value, int | float) and abs(value) <= sys.float_info.max):
        return value
    raise ValueError("JSON has no such value")


def dump(value: Any) -> str:
    """As the templates' `tojson` writes it."""
    return json.dumps(value, ensure_ascii=False)


def whole_characters(text: str) -> str:
    """Half a surrogate pair, left by a client that cut an emoji in two, becomes U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy with every string changed, keys too."""
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(member, change) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(member, change) for member in value]
    return change(value) if isinstance(value, str) else value
