"""Checks that the documentation's links resolve, and that its reference has every flag."""

import argparse
import re
from pathlib import Path

import pytest

from warmstate.cli import make_parser

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page: Path) -> str:
    """Returns the page without its fenced code, in which brackets and `#` are not Markdown."""
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def relative_links(page: Path) -> list[str]:
    without_code = re.sub(r"`[^`]*`", "", prose(page))
    return [link for link in re.findall(r"\]\(([^)]+)\)", without_code) if "://" not in link]


def anchors(page: Path) -> set[str]:
    """Returns the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page: Path, link: str) -> bool:
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def flags(parser: argparse.ArgumentParser) -> set[str]:
    """Returns every spelling of the flags of this parser and of its commands."""
    found = set()
    for action in parser._actions:
        found.update(action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            found.update(*map(flags, action.choices.values()))
    return found


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_relative_links_and_their_anchors_resolve(page):
    assert [link for link in relative_links(page) if not resolves(page, link)] == []


def test_the_index_links_to_every_page():
    index = ROOT / "docs" / "README.md"
    linked = {index.parent / link for link in relative_links(index)}
    assert linked == set(index.parent.glob("*/*.md"))


def test_the_reference_has_every_flag_of_every_command():
    documented = re.findall(r"(?<![\w-])--?[a-z][\w-]*", prose(ROOT / "docs" / "reference" / "cli.md"))
    known = flags(make_parser())
    assert {"--version", "--cache-memory", "--router"} <= known
    assert known - set(documented) == set()
