"""Finds where a rendered conversation's messages begin."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Seams:
    """What a template writes between messages, whatever the role of the next."""

    usual: str
    before_result: bool = True  # the usual one stands between a call and its result
    after_result: str | None = None  # where that is not the usual one
    inside_reply: bool = False  # the usual one also stands between a reply's thought and its call


def message_starts(roles: list[str], contents: dict[int, int], text: str, seams: Seams) -> list[int]:
    """For each message, and for the reply: the last point that any other message there would share.

    `contents` says where the content of some of them begins.
    """
    limits = [len(text)] * (len(roles) + 1)  # no message begins after its own content, or a later one's
    for number in reversed(range(len(roles))):
        limits[number] = contents.get(number, limits[number + 1])
    starts, cursor = [], 0
    for number, role in enumerate([*roles, None]):
        follows_result = number > 0 and roles[number - 1] == "tool"
        seam = seams.after_result if follows_result and seams.after_result else seams.usual
        # With no seam before it, as between two tool results, it starts just before its content.
        fallback = max(cursor, contents[number] - 2) if number in contents else cursor
        if role is None:
            found, fallback = text.rfind(seam, cursor), len(text)
        elif role == "tool" and not seams.before_result and not follows_result:
            found = -1
        elif number in contents and not (role == "assistant" and seams.inside_reply and number):
            found = text.rfind(seam, cursor, limits[number])
        else:
            found = text.find(seam, cursor, limits[number]) if number else -1
        starts.append(found + len(seam) if found >= 0 and seam else fallback)
        cursor = max(starts[-1], contents.get(number, 0))
    return starts
