"""Reads a Responses request into a conversation."""

from collections.abc import Mapping
from typing import Any

from warmstate.chat.content import ContentReader
from warmstate.chat.deferred_tools import describe_tools, unlist_deferred
from warmstate.chat.messages import (
    Conversation,
    Json,
    Message,
    check_role,
    full_name,
    objects,
    optional,
    required,
)
from warmstate.chat.openai_format import read_continuation, read_system, read_verbosity, set_tool_choice
from warmstate.chat.sealed import unseal
from warmstate.chat.thinking import read_thinking
from warmstate.errors import RequestError

CALL_TYPES = {"function": "function_call", "custom": "custom_tool_call", "tool_search": "tool_search_call"}
ARGUMENT_FIELDS = ("action", "actions", "operation", "queries", "code")  # of the vendor's own tools
RESULT_FIELDS = ("output", "outputs", "results", "error")  # of a call that another server ran
REASONING_PREFIX = "rs_"  # of an item's id


def item_type(item: Mapping[str, Any]) -> str:
    """A message and a reference may both leave their type out."""
    return str(item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message"))


class InputReader:
    def __init__(self, body: Json, placeholders: bool) -> None:
        self._content = ContentReader(placeholders, "\n")
        self.conversation = conversation = Conversation([])
        # By the name that the model sees: a call's type, name and namespace.
        self.tool_fields: dict[str, Json] = {}
        self.missing_reasoning: list[str] = []  # the ids in references that could not be resolved
        self.unenforced_grammars: list[str] = []  # the names of custom tools that have one
        self._deferred: set[str] = set()
        self._hosted: Any = None  # the type of a tool that we cannot run
        self._settings = dict(body)
        self._system_messages = 0  # that the conversation is known to begin with
        conversation.tools = self._read_tools(body.get("tools"), "tools")
        if instructions := optional(body, "instructions", str, "request"):
            conversation.messages.append(Message("system", instructions))
        given = body.get("input")
        items = list(
            objects([{"role": "user", "content": given}] if isinstance(given, str) else given, "input")
        )
        if not items and not instructions:
            raise RequestError("input must not be empty", "input")
        for number, (item, where) in enumerate(items):
            self._read_item(item, where, number, number == len(items) - 1)
        if self._hosted and not self.tool_fields:  # beside the client's own tools it is merely never called
            raise RequestError(f"tools of type {self._hosted!r} are not supported", "tools")
        read_continuation(conversation, body)
        read_system(conversation, body, self._content)
        read_verbosity(conversation, body)
        conversation.parallel_calls = body.get("parallel_tool_calls") is not False
        set_tool_choice(conversation, body.get("tool_choice"))
        can_search = any(each["type"] == CALL_TYPES["tool_search"] for each in self.tool_fields.values())
        unlist_deferred(conversation, self._deferred, can_search)
        read_thinking(conversation, self._settings)

    def _read_item(self, item: Mapping[str, Any], where: str, number: int, is_last: bool) -> None:
        kind, messages = item_type(item), self.conversation.messages
        if kind == "message":
            role = check_role(item.get("role"), ("system", "developer", "user", "assistant"), where)
            if role != "assistant":
                messages.append(Message(role, number=number))
            message = self._reply(number) if role == "assistant" else messages[-1]
            self._content.add(message, item.get("content"), f"{where}.content", is_last and role == "user")
        elif kind == "reasoning":
            written = self._content.text_of(item.get("content") or item.get("summary"), where)
            self._reply(number).reasoning = unseal(item.get("encrypted_content")) or written
        elif kind.endswith("_call"):
            self._read_call(item, kind, where, number)
        elif kind == "tool_search_output":
            self._add_result(item, self._add_tools(item, where), where, number)
        elif kind.endswith("_output"):
            self._add_result(item, item.get("output", item.get("result")), where, number)
        elif kind == "additional_tools" and not self._has_begun():
            self.conversation.tools += self._read_tools(item.get("tools"), f"{where}.tools")
        elif kind == "additional_tools":
            messages.append(Message("system", self._add_tools(item, where), number=number))
        elif kind == "configuration_update":
            if item.get("tools") or item.get("text"):
                raise RequestError(f"{where}: a configuration_update can change only reasoning", where)
            self._settings["reasoning"] = item.get("reasoning") or self._settings.get("reasoning")
        elif kind == "item_reference" and str(item.get("id")).startswith(REASONING_PREFIX):
            self.missing_reasoning.append(item["id"])  # a conversation can go on without an old thought
        elif kind == "item_reference":
            raise RequestError(
                f"{where}: the item {item.get('id')!r} is not stored here, or no longer, "
                "so send the item itself (store: false)",
                where,
            )
        elif text := self._content.text_of(item, where):
            messages.append(Message("system", text, number=number))

    def _has_begun(self) -> bool:
        """Whether there is any message but the system's."""
        messages = self.conversation.messages
        while self._system_messages < len(messages) and messages[self._system_messages].role == "system":
            self._system_messages += 1
        return self._system_messages < len(messages)

    def _reply(self, number: int) -> Message:
        """One reply comes back as several items in a row."""
        messages = self.conversation.messages
        if not messages or messages[-1].role != "assistant":
            messages.append(Message("assistant", number=number))
        return messages[-1]

    def _read_call(self, item: Mapping[str, Any], kind: str, where: str, number: int) -> None:
        arguments = item.get("arguments") or {name: item[name] for name in ARGUMENT_FIELDS if item.get(name)}
        if kind == "custom_tool_call":
            arguments = {"input": item.get("input") or ""}
        name = full_name(item.get("namespace"), str(item.get("name") or kind.removesuffix("_call")))
        call = self._content.call(item.get("call_id") or item.get("id"), name, arguments)
        self._reply(number).calls.append(call)
        if "call_id" not in item and kind not in CALL_TYPES.values():  # no output item will follow
            found = self._content.text_of([item.get(name) for name in RESULT_FIELDS], where)
            self._add_result(item, found or item.get("status"), where, number)

    def _add_result(self, item: Mapping[str, Any], output: Any, where: str, number: int) -> None:
        result = Message(
            "tool", extra={"tool_call_id": str(item.get("call_id") or item.get("id"))}, number=number
        )
        self.conversation.messages.append(self._content.add(result, output, f"{where}.output"))

    def _add_tools(self, item: Mapping[str, Any], where: str) -> str:
        """Later tools are described in place: in the prompt's own list they would change the prefix."""
        tools = self._read_tools(item.get("tools"), f"{where}.tools")
        self.conversation.later_tools += tools
        return describe_tools(tools)

    def _read_tools(self, given: Any, path: str, namespace: str | None = None) -> list[Json]:
        tools = []
        for tool, where in objects(given, path):
            kind = str(tool.get("type"))
            if kind == "namespace":
                tools += self._read_tools(
                    tool.get("tools"), f"{where}.tools", required(tool, "name", str, where)
                )
            elif kind in ("function", "custom") or (
                kind == "tool_search" and tool.get("execution") == "client"
            ):
                own_name = kind if kind == "tool_search" else required(tool, "name", str, where)
                name = full_name(namespace, own_name)
                function = self._as_function(tool, name, where) if kind == "custom" else tool
                tools.append(self.conversation.define_tool({**function, "name": name}, where))
                if tool.get("defer_loading") is True and not self._has_begun():
                    self._deferred.add(name)
                self.tool_fields[name] = {"name": own_name, "type": CALL_TYPES[kind]}
                self.tool_fields[name] |= {"namespace": namespace} if namespace else {}
            else:
                self._hosted = kind
        return tools

    def _as_function(self, tool: Mapping[str, Any], name: str, where: str) -> Json:
        """A custom tool takes free text, so the model sees a function with one string."""
        text: Json = {"type": "string"}
        if definition := (optional(tool, "format", dict, where) or {}).get("definition"):
            if tool.get("strict") is True:
                raise RequestError(f"the grammar of the strict tool {name!r} cannot be enforced", "tools")
            text["description"] = f"Must follow this grammar:\n{definition}"
            self.unenforced_grammars.append(name)
        return {
            **tool,
            "parameters": {"type": "object", "properties": {"input": text}, "required": ["input"]},
        }
