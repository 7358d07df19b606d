"""This module reads UTF-8 files of JSON records: in a row or in an array, indented or not, gzipped or not."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from warmstate.errors import WarmstateError

GZIP_MAGIC = b"\x1f\x8b"
BETWEEN_RECORDS = re.compile(r"[\s,]*")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields the lines that are not blank, each with its number."""
    try:
        with path.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(GZIP_MAGIC) else raw
            # Each line is decoded by itself, so that an error can name it.
            for number, data in enumerate(chain.from_iterable(map(bytes.splitlines, stream)), 1):
                if (line := data.decode("utf-8-sig")).strip(" \t"):
                    yield number, line
    except UnicodeError as error:
        raise WarmstateError(f"{path}, line {number}: not UTF-8 text") from error
    except (OSError, EOFError, zlib.error) as error:
        raise WarmstateError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields each record with its place in the file. If the file is one array, its items are the records."""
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
        problem = f"{path}, line {numbers[row]}: not valid JSON"
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            found = numbers[error.lineno - 1]
            place = "" if found == numbers[row] else f", on line {found}"
            raise WarmstateError(f"{problem} ({error.msg}{place})") from error
        except (ValueError, RecursionError) as error:
            raise WarmstateError(f"{problem} (too deep or long)") from error
        yield numbers[row], value
