"""These regular expressions enforce a schema's `format` and `pattern`."""

import re

from llguidance import regex_to_lark

ANY_TEXT = "(?s:.*)"

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_MINUTE})"
_DAYS = "(?:[0-9]+Y(?:[0-9]+M)?(?:[0-9]+D)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
_HOURS = "T(?:[0-9]+H(?:[0-9]+M)?(?:[0-9]+S)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_WORD = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    return f"(?:{_GROUP}(?::{_GROUP}){{0,{most - 1}}})?" if most else ""


_SHORT_IPV6 = "|".join(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8))

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_WORD}(?:\.{_WORD})*@{_LABEL}(?:\.{_LABEL})+",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": f"{_GROUP}(?::{_GROUP}){{7}}|{_SHORT_IPV6}",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:(?:[A-Za-z0-9._~:/?#\[\]@!$&'()*+,;=-]|%{_HEX}{{2}})+",
}


def text_without(*tags: str) -> str:
    """Returns a Lark terminal for the texts that hold none of the tags.

    It uses no negation, which llguidance's lexer cannot combine with a limit on the length.
    """
    return f"({' & '.join(f'/{_without(tag)}/' for tag in tags)})"


def _without(tag: str) -> str:
    """Returns a pattern in which every partial tag breaks off, at another character or at a new start."""
    assert tag[0] not in tag[1:]
    first, *rest = (f"\\x{{{ord(character):x}}}" for character in tag)
    starts = [first + "".join(rest[:length]) for length in range(len(rest))]
    unfinished = f"(?:{'|'.join(starts)})*"
    broken = "|".join(f"{start}[^{first}{following}]" for start, following in zip(starts, rest, strict=True))
    return f"(?:[^{first}]|{unfinished}(?:{broken}))*{unfinished}"


def whole_match(pattern: str) -> str:
    """Returns a Lark terminal for the texts that contain a match, since a schema's pattern is unanchored."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in re.findall(r"\\.|\[(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(piece)
    for pieces in branches:
        pieces[:] = pieces[1:] if pieces[:1] == ["^"] else [ANY_TEXT, *pieces]
        pieces[:] = pieces[:-1] if pieces[-1:] == ["$"] else [*pieces, ANY_TEXT]
    return f"/(?:{regex_to_lark('|'.join(map(''.join, branches)), 'dw')})/"
