"""The chat protocols share these readers of a message's content and of a conversation's options.

A client sends its history again with every turn, so one refused item would end the conversation. Whatever has
text is rendered, and the same way each time.
"""

import base64
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from warmstate.errors import RequestError
from warmstate.frontend.images.parts import IMAGE_PLACEHOLDER, UNREAD_IMAGE, ImagePart, InlineImage
from warmstate.frontend.json_size import JsonBudget
from warmstate.frontend.literals import dump, load_literal
from warmstate.frontend.messages import (
    Conversation,
    Json,
    Message,
    ToolCall,
    add_keep,
    checked_name,
    full_name,
    objects,
    optional,
)
from warmstate.frontend.tags import THINK_CLOSE, THINK_OPEN

SEAL_PREFIX = "warmstate:"
VERBOSITY_NOTES = {"low": "Keep your answers short.", "medium": "", "high": "Give full, detailed answers."}
IMAGE_CHARACTER = "\ufffc"  # This marks an image only where `Message.images` lists its place.
FILE_PLACEHOLDER = "[A file was here. This model reads only text.]"
TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text")
IMAGE_PARTS = ("image_url", "input_image", "image", "computer_screenshot")
FILE_PARTS = ("file", "input_file", "input_audio", "audio", "audio_url", "input_video", "video", "video_url")
OPAQUE_FIELDS = ("encrypted_", "cache_control")
# The vendors' other blocks keep their text in these fields. It is shown in this order.
TEXT_FIELDS = (
    *("title", "url", "filename", "tool_name", "context", "source", "text", "content", "lines", "stdout"),
    *("stderr", "logs", "output", "outputs", "results", "tool_references", "tool", "definition", "name"),
    *("resource", "current_time", "error_code", "error_message", "error"),
)


@dataclass(frozen=True)
class ContentReader:
    placeholders: bool  # This replaces each image with a note. Otherwise its message keeps it.
    separator: str  # This goes between the parts of a message.
    deferred_tools: dict[str, Json] = field(default_factory=dict)  # They wait here for a tool reference.
    loaded_tools: list[Json] = field(default_factory=list)
    _budget: JsonBudget = field(default_factory=lambda: JsonBudget("the calls' arguments"))
    # Images may lie deep in a part. While its text is gathered, this unguessable mark holds their place.
    _mark: str = field(default_factory=lambda: secrets.token_hex(16))
    _marked: list[ImagePart] = field(default_factory=list)

    def add(self, message: Message, content: Any, where: str, is_new: bool = False) -> Message:
        """Appends content to the message. Unreadable parts are refused only in the user's new message."""
        if content is None:
            return message
        is_list = isinstance(content, list | tuple)
        parts = [_as_part(each) for each in (content if is_list else [content])]
        if message.role == "tool" and not all(map(_is_part, parts)):
            parts = [dump(content)]  # The client sent the result itself instead of its JSON text.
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
        elif kind == "tool_removal":  # This holds a reference, which must not load the tool.
            tool = part.get("tool")
            name = tool.get("name") if isinstance(tool, Mapping) else tool
            self._extend(message, f"The function {name} must no longer be called.")
        elif kind != "redacted_thinking":
            text = self._part_text(part, where, is_new)
            if not text and message.role == "tool" and kind not in TEXT_PARTS:  # This is data with a `type`.
                text = dump({key: part[key] for key in part if not str(key).startswith(OPAQUE_FIELDS)})
            self._extend(message, text)
        add_keep(message, part, where)

    def _extend(self, message: Message, text: str) -> None:
        """Appends text and its images. No separator goes beside an image, as in the models' templates."""
        if (
            self._marked and message.role == "system" and not message.number
        ):  # This is not history, so it may fail.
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
        tool_name = part.get("tool_name") or part.get("name")
        if kind == "tool_reference" and (tool := self.deferred_tools.pop(str(tool_name), None)):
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
        """Returns the object that templates need. Other values are wrapped, so the model sees its error."""
        value = given
        for _ in range(2):  # Some clients encode the JSON twice.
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


def _as_part(item: Any) -> Any:
    return {"type": "image", "image": item} if isinstance(item, InlineImage) else item


def _is_part(item: Any) -> bool:
    return isinstance(item, str) or (isinstance(item, Mapping) and ("type" in item or "text" in item))


def seal(reasoning: str) -> str:
    """Encodes reasoning for a field that clients send back unread. The encoding keeps no secret."""
    return SEAL_PREFIX + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: object) -> str | None:
    """Returns the reasoning, or None if the field is damaged or was written by another server."""
    if not (isinstance(sealed, str) and sealed.startswith(SEAL_PREFIX)):
        return None
    try:
        return base64.b64decode(sealed.removeprefix(SEAL_PREFIX)).decode()
    except ValueError:
        return None


def read_openai_options(conversation: Conversation, body: Mapping[str, Any], reader: ContentReader) -> None:
    """Reads what Chat Completions and Responses spell alike, once the messages and tools are known."""
    read_continuation(conversation, body)
    if body.get("system"):  # Anthropic and Ollama define this field.
        conversation.messages.insert(0, reader.add(Message("system"), body["system"], "system", is_new=True))
    read_verbosity(conversation, body)
    conversation.parallel_calls = body.get("parallel_tool_calls") is not False
    set_tool_choice(conversation, body.get("tool_choice"))


def read_verbosity(conversation: Conversation, body: Mapping[str, Any]) -> None:
    """Asks for OpenAI's `verbosity` in the system prompt, since no template has a variable for it."""
    asked = body.get("verbosity") or (optional(body, "text", dict, "request") or {}).get("verbosity")
    if asked not in (None, *VERBOSITY_NOTES):
        raise RequestError(f"verbosity must be one of {', '.join(VERBOSITY_NOTES)}", "verbosity")
    if asked and VERBOSITY_NOTES[asked]:
        messages = conversation.messages
        place = next((n for n, message in enumerate(messages) if message.role != "system"), len(messages))
        messages.insert(place, Message("system", VERBOSITY_NOTES[asked]))


def read_continuation(conversation: Conversation, body: Mapping[str, Any], by_default: bool = False) -> None:
    """Makes a last assistant message the start of the reply, if the request asks for that."""
    asked = optional(body, "continue_final_message", bool, "request")
    if optional(body, "add_generation_prompt", bool, "request") is False and not asked:
        raise RequestError("add_generation_prompt can be false only with continue_final_message")
    last = conversation.messages[-1] if conversation.messages else Message("")
    if last.role != "assistant" or last.calls:
        if asked:
            problem = "continue_final_message needs a last message from the assistant, without tool calls"
            raise RequestError(problem, "continue_final_message")
    elif asked or (by_default and asked is None):
        conversation.messages.pop()
        conversation.reply_start, conversation.reasoning_start = last.content, last.reasoning or ""
        if last.content.startswith(THINK_OPEN) and not last.reasoning:
            reasoning, closed, answer = last.content.removeprefix(THINK_OPEN).partition(THINK_CLOSE)
            conversation.reply_start = answer.lstrip("\n")
            conversation.reasoning_start = reasoning.strip() if closed else reasoning.lstrip("\n")
            conversation.reasoning_is_open = not closed
        else:
            conversation.reasoning_is_open = bool(last.reasoning and not last.content)


def set_tool_choice(conversation: Conversation, choice: Any) -> None:
    """Reads any protocol's form of it. The prompt keeps every tool, so that the cache still hits."""
    names = None
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = optional(choice, "allowed_tools", dict, "tool_choice") or choice
        names = [_tool_name(tool) for tool, _ in objects(allowed.get("tools"), "tool_choice.tools")]
        choice = allowed.get("mode") or "auto"
    elif isinstance(choice, dict) and _tool_name(choice):
        names, choice, conversation.parallel_calls = [_tool_name(choice)], "required", False
    if choice not in (None, "none", "auto", "required"):
        raise RequestError("tool_choice must be none, auto or required, or name a function", "tool_choice")
    known = [tool["function"]["name"] for tool in conversation.callable_tools()]
    conversation.tool_choice = choice or "auto"
    if names is not None:
        conversation.allowed_tools = frozenset(filter(None, names))  # Hosted tools have no name.
        if unknown := sorted(conversation.allowed_tools.difference(known)):
            raise RequestError(f"tool_choice names {unknown[0]!r}, which is not in tools", "tool_choice")


def _tool_name(tool: Mapping[str, Any]) -> str | None:
    named = tool["function"] if isinstance(tool.get("function"), Mapping) else tool
    return full_name(named.get("namespace"), named["name"]) if isinstance(named.get("name"), str) else None


def describe_tools(tools: Sequence[Json]) -> str:
    return "\n".join(["These functions can now be called:", *map(dump, tools)]) if tools else "None."


def unlist_deferred(chat: Conversation, deferred: Collection[str], can_search: bool) -> None:
    """Keeps tools with `defer_loading` out of the prompt's list, where each new one would change the prefix.

    A search loads such a tool, and its result describes it. A tool that is not loaded stays listed if the
    model cannot search, or must call it now. The messages and the tool choice must have been read first.
    """
    chat.lists_no_tools = not chat.tools
    loaded = {tool["function"]["name"] for tool in chat.later_tools}
    called = {call.name for message in chat.messages for call in message.calls}
    forced = (chat.allowed_tools or ()) if chat.tool_choice == "required" else ()
    listed = []
    for tool in chat.tools:
        name = tool["function"]["name"]
        if name in deferred and name in loaded:
            continue
        if name not in deferred or name in forced or not can_search:
            listed.append(tool)
        elif name in called:  # The client has since cut the search from its history.
            chat.later_tools.append(tool)
    chat.tools = listed
    if not chat.tools:  # A prompt that lists no tool would not say how to call one.
        chat.tools, chat.later_tools = chat.later_tools, []
