"""Reads files of JSON records as people have them: in a row or in one array, indented or not, gzipped or not,
in UTF-8 or UTF-16.
"""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from warmstate.errors import WarmstateError

BETWEEN_RECORDS = re.compile(r"[\s,]*")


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
    values = _values(path)
    head = list(islice(values, 1))
    if head and isinstance(head[0][1], list):
        head += islice(values, 1)
        if len(head) == 1:
            yield from ((f"{path}, item {number}", item) for number, item in enumerate(head[0][1], 1))
            return
    yield from ((f"{path}, line {number}", value) for number, value in chain(head, values))


def _values(path: Path) -> Iterator[tuple[int, Any]]:
    """Yields each JSON value with its first line's number. While each fills one line, none is read ahead."""
    lines = read_lines(path)
    for number, line in lines:
        try:
            value = json.loads(line)
        except (ValueError, RecursionError):
            yield from _values_across_lines(path, [(number, line), *lines])
        else:
            yield number, value


def _values_across_lines(path: Path, lines: list[tuple[int, str]]) -> Iterator[tuple[int, Any]]:
    numbers, texts = zip(*lines, strict=True)
    text, decoder = "\n".join(texts), json.JSONDecoder()
    start = end = row = 0
    while (gap := BETWEEN_RECORDS.match(text, end)) and gap.end() < len(text):
        row += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            found = numbers[error.lineno - 1]
            place = "" if found == numbers[row] else f", on line {found}"
            raise WarmstateError(
                f"{path}, line {numbers[row]}: not valid JSON ({error.msg}{place})"
            ) from error
        except (ValueError, RecursionError) as error:
            raise WarmstateError(f"{path}, line {numbers[row]}: not valid JSON (too deep or long)") from error
        yield numbers[row], value
