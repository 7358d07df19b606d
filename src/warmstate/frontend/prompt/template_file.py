"""This module reads a chat template's source from the file that `--chat-template` names."""

import json
import re
from pathlib import Path
from typing import Any

from warmstate.errors import ModelError

JINJA_TAG = re.compile(r"\{[{%#]")
FENCE = re.compile(r"^[ \t]*(?:```|~~~)", re.MULTILINE)
FENCED = re.compile(r"\s*(`{3,}+|~{3,}+)[^\n{]*\n(.*\n)[ \t]*\1[`~]*\s*", re.DOTALL)


def read_template_file(path: Path) -> str:
    """Reads a Jinja file, or the template inside a chat_template.json or a tokenizer_config.json."""
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "it is not UTF-8"
        raise ModelError(f"cannot read the chat template {path}: {cause}") from error
    text = _without_fence(text, path)
    try:
        source = _unwrap(json.loads(text), path)
    except (ValueError, RecursionError) as error:
        if path.suffix.lower() == ".json" and not text.lstrip().startswith(("{%", "{{", "{#")):
            raise ModelError(f"the chat template {path} is not valid JSON: {error}") from error
        source = re.sub(r"(?<=%})\s+\Z", "\n", text)  # Blank lines after the last tag would end every prompt.
    if "messages" not in source:
        raise ModelError(
            f"the chat template {path} drops the messages: it must be a Jinja template that reads `messages`"
        )
    return source


def _without_fence(text: str, path: Path) -> str:
    """Removes the Markdown fence around a copied template. Fences after its first tag are its own text."""
    before_tags = JINJA_TAG.split(text, maxsplit=1)[0]
    if len(FENCE.findall(before_tags)) % 2 == 0 and not text.lstrip().startswith("`"):
        return text
    whole = FENCED.fullmatch(text)
    # A closing fence followed by an opening one, with no tag between them, separates two blocks of a page.
    if whole and not re.search(rf"^{whole[1]}[ \t]*\n[^{{]*?^{whole[1]}", whole[2], re.MULTILINE):
        return whole[2]
    raise ModelError(
        f"the chat template {path} is inside Markdown, which would go into every prompt: "
        "remove the fence and the text around it"
    )


def one_source(templates: str | dict[str, str]) -> str:
    """Combines a model's named templates into one. The template `tool_use` is for requests with tools."""
    if isinstance(templates, str):
        return templates
    plain, with_tools = templates.get("default"), templates.get("tool_use")
    if plain and with_tools:
        # Jinja drops the last line break of a template, and the first after a block.
        plain, with_tools = plain.removesuffix("\n"), with_tools.removesuffix("\n")
        return f"{{% if tools %}}\n{with_tools}{{% else %}}\n{plain}{{% endif %}}"
    return plain or with_tools or ""


def _unwrap(content: Any, path: Path) -> str:
    found = content.get("chat_template") if isinstance(content, dict) else content
    if isinstance(found, list):
        named = [each for each in found if isinstance(each, dict) and isinstance(each.get("template"), str)]
        found = one_source({str(each.get("name")): each["template"] for each in named}) or None
    if not isinstance(found, str):
        raise ModelError(f"{path} is JSON with no default chat_template in it")
    return found
