"""This module prints rows of text in columns."""

from collections.abc import Sequence

from warmstate.cli.parser import escape_controls


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(escape_controls("  ".join(map(str.ljust, row, widths)).rstrip()))
