"""Reasoning in a field that clients send back unread, such as `encrypted_content`. It is no secret."""

import base64

PREFIX = "warmstate:"


def seal(reasoning: str) -> str:
    return PREFIX + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: object) -> str | None:
    """None if it is another server's, or damaged."""
    if not (isinstance(sealed, str) and sealed.startswith(PREFIX)):
        return None
    try:
        return base64.b64decode(sealed.removeprefix(PREFIX)).decode()
    except ValueError:
        return None
