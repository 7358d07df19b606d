"""Reads files of JSON records as people have them: lines or one array, gzipped or not, in any
Unicode encoding.
"""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from warmstate.errors import WarmstateError


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank, each with its number."""
    number = 0
    try:
        with path.open("rb") as raw:
            stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            for number, line in enumerate(
                io.TextIOWrapper(stream, "utf-16" if wide else "utf-8", "surrogateescape"), 1
            ):
                line.encode()  # a byte that was no UTF-8 fails here, on its own line
                if line := line.lstrip("\ufeff").rstrip("\n") if line.strip("\ufeff \t\n") else "":
                    yield number, line
    except UnicodeError as error:
        raise WarmstateError(f"{path}, line {max(1, number)}: not UTF-8 text") from error
    except (OSError, EOFError, zlib.error) as error:
        raise WarmstateError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record, with where it is. A file that is one JSON array has its items as records."""
    lines = read_lines(path)
    head = [line for _, line in zip(range(2), lines, strict=False)]
    if not head:
        return
    first = head[0][1].strip()
    if first == "{" or (first.startswith("[") and (len(head) == 1 or not _is_json(first))):
        yield from _document(path, chain(head, lines))
        return
    for number, line in chain(head, lines):
        try:
            yield f"{path}, line {number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            raise WarmstateError(
                f"{path}, line {number}: not valid JSON ({getattr(error, 'msg', 'too deep')})"
            ) from error


def _document(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[str, Any]]:
    numbers, texts = zip(*lines, strict=True)
    try:
        document = json.loads("\n".join(texts))
    except (ValueError, RecursionError) as error:
        number = numbers[min(getattr(error, "lineno", 1), len(numbers)) - 1]
        raise WarmstateError(
            f"{path}, line {number}: not valid JSON ({getattr(error, 'msg', 'too deep')})"
        ) from error
    for number, item in enumerate(document if isinstance(document, list) else [document], 1):
        yield f"{path}, item {number}", item


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
