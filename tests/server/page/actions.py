"""These helpers use the page as a person would, and read what it shows."""

import re

from playwright.sync_api import expect

ATTACK = "<img src=x onerror=alert(1)>"
QUESTIONS = [f"What is a {thing}? Answer in one sentence." for thing in ("cache", "compiler", "database")]


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def finished(page, turns):
    expect(page.locator(".turn[aria-busy=false]")).to_have_count(turns)
    expect(page.locator("#send")).to_be_enabled()
    return page.locator(".turn").last


def reuse(turn):
    pattern = r"(?:Reused (\d+) of )?(\d+) prompt tokens.*generated \d+ at [\d.]+ tokens/s"
    found = re.search(pattern, turn.inner_text())
    return int(found[1] or 0), int(found[2])


def ends(page, selector):
    """Returns where each of these lines of the tree begins and ends."""
    points = "lines => lines.map(line => [0, line.getTotalLength()].map(at => line.getPointAtLength(at)))"
    return page.locator(selector).evaluate_all(f"{points}.map(pair => pair.map(({{x, y}}) => [x, y]))")
