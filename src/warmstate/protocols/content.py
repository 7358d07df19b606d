"""Reads a message's content in any of the protocols' forms.

A client sends its history again with every turn, so one refused item would end the conversation. Whatever has
text is rendered, and the same way each time.
"""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from warmstate.errors import RequestError
from warmstate.frontend.images.parts import IMAGE_PLACEHOLDER, UNREAD_IMAGE, ImagePart, InlineImage
from warmstate.frontend.json_size import JsonBudget
from warmstate.frontend.literals import dump, load_literal
from warmstate.frontend.messages import Json, Message, ToolCall, add_keep, checked_name
from warmstate.protocols.deferred_tools import describe_tools
from warmstate.protocols.sealed import unseal

IMAGE_CHARACTER = "\ufffc"  # only `Message.images` makes it one
FILE_PLACEHOLDER = "[A file was here. This model reads only text.]"
TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text")
IMAGE_PARTS = ("image_url", "input_image", "image", "computer_screenshot")
FILE_PARTS = ("file", "input_file", "input_audio", "audio", "audio_url", "input_video", "video", "video_url")
OPAQUE_FIELDS = ("encrypted_", "cache_control")
# Where the vendors' other blocks keep their text, in the order in which it is shown.
TEXT_FIELDS = (
    *("title", "url", "filename", "tool_name", "context", "source", "text", "content", "lines", "stdout"),
    *("stderr", "logs", "output", "outputs", "results", "tool_references", "tool", "definition", "name"),
    *("resource", "current_time", "error_code", "error_message", "error"),
)


@dataclass(frozen=True)
class ContentReader:
    placeholders: bool  # for images, which are otherwise kept with their message
    separator: str  # between parts
    deferred_tools: dict[str, Json] = field(default_factory=dict)  # by name, until a reference loads them
    loaded_tools: list[Json] = field(default_factory=list)
    _budget: JsonBudget = field(default_factory=lambda: JsonBudget("the calls' arguments"))
    # Images may lie deep in a part. While its text is gathered, this mark, which nobody can guess, stands in.
    _mark: str = field(default_factory=lambda: secrets.token_hex(16))
    _marked: list[ImagePart] = field(default_factory=list)

    def add(self, message: Message, content: Any, where: str, is_new: bool = False) -> Message:
        """`is_new` marks the user's last message. What cannot be read there is refused, not passed over."""
        if content is None:
            return message
        is_list = isinstance(content, list | tuple)
        parts = content if is_list else [content]
        parts = [
            {"type": "image", "image": each} if isinstance(each, InlineImage) else each for each in parts
        ]
        if message.role == "tool" and not all(map(_is_part, parts)):
            parts = [dump(content)]  # the result itself, where its JSON text was due
        for number, part in enumerate(parts):
            here = f"{where}[{number}]" if is_list else where
            if is_new and not isinstance(part, str | Mapping):
                raise RequestError(f"{here} must be a string or an object", here)
            self._add_part(message, part if isinstance(part, Mapping) else {"text": part}, here, is_new)
        return message

    def _add_part(self, message: Message, part: Mapping[str, Any], where: str, is_new: bool) -> None:
        kind = part.get("type") or "text"
        if kind in ("thinking", "reasoning"):
            written = self.text_of(part.get("thinking") or part.get("text"), where)
            message.extend("reasoning", written or unseal(part.get("signature")) or "")
        elif kind in ("tool_use", "server_tool_use", "mcp_tool_use"):
            message.calls.append(self.call(part.get("id"), part.get("name"), part.get("input")))
        elif kind == "tool_removal":  # it holds a reference, which must not load the tool
            tool = part.get("tool")
            name = tool.get("name") if isinstance(tool, Mapping) else tool
            self._extend(message, f"The function {name} must no longer be called.")
        elif kind != "redacted_thinking":
            text = self._part_text(part, where, is_new)
            if not text and message.role == "tool" and kind not in TEXT_PARTS:  # data that has a key `type`
                text = dump(
                    {key: value for key, value in part.items() if not str(key).startswith(OPAQUE_FIELDS)}
                )
            self._extend(message, text)
        add_keep(message, part, where)

    def _extend(self, message: Message, text: str) -> None:
        """No separator goes beside an image, as in the models' own templates."""
        if self._marked and message.role == "system" and not message.number:  # it is no part of the history
            raise self._marked[0].refusal(" outside user messages and tool results")
        if message.role not in ("user", "tool"):
            text = self._without_images(text)
        first, *others = text.split(self._mark)
        follows_image = message.images and message.images[-1][0] == len(message.content) - 1
        is_joined = message.content and first and not follows_image
        message.extend("content", self.separator + first if is_joined else first)
        for image, after in zip(self._marked, others, strict=True):
            message.images.append((len(message.content), image))
            message.extend("content", IMAGE_CHARACTER + after)
        self._marked.clear()

    def _without_images(self, text: str) -> str:
        self._marked.clear()
        return text.replace(self._mark, UNREAD_IMAGE)

    def _part_text(self, part: Mapping[str, Any], where: str, is_new: bool = False) -> str:
        kind, source = part.get("type") or "text", part.get("source")
        if kind in IMAGE_PARTS:
            if self.placeholders:
                return IMAGE_PLACEHOLDER
            self._marked.append(ImagePart(part, where))
            return self._mark
        if kind == "tool_reference" and (
            tool := self.deferred_tools.pop(str(part.get("tool_name") or part.get("name")), None)
        ):
            self.loaded_tools.append(tool)
            return describe_tools([tool])
        if part.get("type") in TEXT_PARTS or set(part) <= {"text", "cache_control"}:
            text = part.get("refusal" if kind == "refusal" else "text", part.get("data"))
            if is_new and not isinstance(text, str):
                raise RequestError(f"{where}.text must be a string", f"{where}.text")
            return text if isinstance(text, str) else "" if text is None else dump(text)
        is_binary = isinstance(source, Mapping) and source.get("type") not in ("text", "content")
        if kind in FILE_PARTS or (kind == "document" and is_binary):
            text = "" if is_new and not self.placeholders else FILE_PLACEHOLDER
        else:
            text = self._gather([part.get(name) for name in TEXT_FIELDS], where)
        if is_new and not text:
            raise RequestError(f"{where}: {kind!r} content is not supported, only text", where)
        return text

    def text_of(self, value: Any, where: str) -> str:
        return self._without_images(self._gather(value, where))

    def _gather(self, value: Any, where: str) -> str:
        if isinstance(value, Mapping):
            return self._part_text(value, where)
        if isinstance(value, list):
            return "\n".join(filter(None, (self._gather(member, where) for member in value)))
        return value if isinstance(value, str) else ""

    def call(self, call_id: Any, name: Any, arguments: Any) -> ToolCall:
        return ToolCall(str(call_id or ""), checked_name(str(name or "")), self._arguments(arguments))

    def _arguments(self, given: Any) -> Json:
        """Templates need an object. Anything else is shown as it came, so that the model sees its mistake."""
        value = given
        for _ in range(2):  # some clients encode twice
            if not isinstance(value, str):
                break
            self._budget.spend(value)
            try:
                value = load_literal(value.strip() or "{}")
            except ValueError:
                break
        if isinstance(value, Mapping):
            return dict(value)
        return {} if value is None else {"arguments": given}


def _is_part(item: Any) -> bool:
    return isinstance(item, str) or (isinstance(item, Mapping) and ("type" in item or "text" in item))
