"""Normalisation reshapes a conversation so that a template can render it, and keeps earlier turns stable."""

from dataclasses import dataclass, replace
from itertools import zip_longest

from warmstate.frontend.literals import dump
from warmstate.frontend.messages import Json, Message, ToolCall
from warmstate.frontend.tool_formats.json_tags import JsonTags

SEPARATOR = "\n\n"
HOW_TO_CALL = "To call one, write:\n" + JsonTags().write("its name", {"parameter": "value"})


@dataclass(frozen=True)
class TemplateCapabilities:
    """These flags say what a chat template can render. They are found by probing it."""

    system: bool
    late_system: bool  # A system message may follow other messages.
    tools: bool
    several_calls: bool  # One message may hold several calls.
    repeated_roles: bool
    reply_first: bool  # A reply may come first. Some templates put the tools into the first message.
    lone_results: bool  # A tool result may follow no call.
    names_results: bool  # A result is named after its own call, and not after the latest one.


def normalise(
    messages: list[Message], tools: list[Json], capabilities: TemplateCapabilities
) -> tuple[list[Message], list[Json]]:
    if capabilities.tools and not capabilities.lone_results:
        messages = _without_lone_results(messages)
    messages = _place_system_messages(messages, capabilities)
    if not capabilities.tools:
        messages, tools = _spell_out_tools(messages, tools), []
    elif not capabilities.names_results:
        messages = _each_call_by_its_result(messages)
    elif not capabilities.several_calls:
        messages = [part for message in messages for part in _one_call_each(message)]
    if not capabilities.system and messages[0].role == "system":
        messages = _alternate([replace(messages[0], role="user"), *messages[1:2]]) + messages[2:]
    first = int(messages[0].role == "system")
    needs_question = not capabilities.repeated_roles or (tools and not capabilities.reply_first)
    if needs_question and any(message.role != "user" for message in messages[first : first + 1]):
        messages = [*messages[:first], Message("user"), *messages[first:]]
    return messages if capabilities.repeated_roles else _alternate(messages), tools


def with_reasoning_apart(message: Message, tags: list[tuple[str, str]]) -> Message:
    """Moves reasoning that a client sent back at the start of a reply's text into the reasoning field."""
    text = message.content.lstrip()
    for opener, closer in tags:
        if message.role == "assistant" and text.startswith(opener) and closer in text and not message.images:
            inside, _, answer = text.removeprefix(opener).partition(closer)
            answer = answer.lstrip("\n")
            removed = len(message.content) - len(answer)
            keeps = [(max(0, offset - removed), seconds) for offset, seconds in message.keeps]
            reasoning = message.reasoning or inside.strip()
            return replace(message, content=answer, reasoning=reasoning, keeps=keeps)
    return message


@dataclass
class _Turn:
    """A turn collects messages that become one. They are joined once, since a join copies all their text."""

    like: Message  # The joined message takes everything but its text from this one.
    parts: list[Message]

    def joined(self) -> Message:
        if len(self.parts) == 1:
            return self.like
        keeps = []
        start = 0
        for part in self.parts:
            keeps += [(start + offset, seconds) for offset, seconds in part.keeps]
            start += len(part.content) + len(SEPARATOR)
        return replace(self.like, content=SEPARATOR.join(part.content for part in self.parts), keeps=keeps)


def _place_system_messages(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    if "system" not in [message.role for message in messages[1:]]:
        return messages
    turns: list[_Turn] = []
    notes: list[Message] = []
    for message in messages:
        if message.role == "system" and len(turns) == 1 and turns[0].like.role == "system":
            turns[0].parts.append(message)
        elif message.role == "system" and turns and not capabilities.late_system:
            notes.append(_wrap(message, "<system-note>\n", "\n</system-note>"))
            if turns[-1].like.role != "assistant":  # The note stays in this turn, whatever comes later.
                _attach_to_last(turns, notes, capabilities)
        else:
            if message.role == "assistant":
                _attach_to_last(turns, notes, capabilities)
            turns.append(_Turn(message, [*notes, message]))
            notes.clear()
    _attach_to_last(turns, notes, capabilities)
    return [turn.joined() for turn in turns]


def _one_call_each(message: Message) -> list[Message]:
    others = [Message("assistant", calls=[call], number=message.number) for call in message.calls[1:]]
    return [replace(message, calls=message.calls[:1]), *others]


def _each_call_by_its_result(messages: list[Message]) -> list[Message]:
    turns: list[tuple[Message, list[Message]]] = []  # Each message is paired with the results that follow it.
    for message in messages:
        if message.role == "tool" and turns:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    paired = []
    for message, results in turns:
        calls = _in_order_of(results, message.calls)
        pairs = zip_longest(_one_call_each(replace(message, calls=calls)), results)
        paired += [each for pair in pairs for each in pair if each is not None]
    return paired


def _in_order_of(results: list[Message], calls: list[ToolCall]) -> list[ToolCall]:
    """Sorts the calls into the order of their results, unless the results' ids do not identify them."""
    places = {result.extra.get("tool_call_id"): place for place, result in enumerate(results)}
    if not set(places) <= {call.id for call in calls}:
        return calls
    return sorted(calls, key=lambda call: places.get(call.id, len(results)))


def _without_lone_results(messages: list[Message]) -> list[Message]:
    kept = []
    follows_call = False
    for message in messages:
        if message.role in ("user", "assistant"):
            follows_call = bool(message.calls)
        is_lone = message.role == "tool" and not follows_call
        kept.append(_result_as_question(message) if is_lone else message)
    return kept


def _result_as_question(message: Message) -> Message:
    return replace(_wrap(message, "<tool_response>\n", "\n</tool_response>"), role="user")


def _alternate(messages: list[Message]) -> list[Message]:
    turns: list[_Turn] = []
    for message in messages:
        previous = turns[-1].like if turns else Message("system")
        if message.role == previous.role and message.role in ("user", "assistant") and not previous.calls:
            turns[-1].like = message
            turns[-1].parts.append(message)
        else:
            turns.append(_Turn(message, [message]))
    return [turn.joined() for turn in turns]


def _wrap(message: Message, before: str, after: str) -> Message:
    keeps = [(offset + len(before), seconds) for offset, seconds in message.keeps]
    return replace(message, content=before + message.content + after, keeps=keeps)


def _attach_to_last(turns: list[_Turn], notes: list[Message], capabilities: TemplateCapabilities) -> None:
    if notes and turns[-1].like.role == "assistant":
        # A user turn is the last resort, for a template that has no place for a lone result, because
        # templates render earlier replies differently once a new question follows them.
        role = "user" if capabilities.tools and not capabilities.lone_results else "tool"
        turns.append(_Turn(replace(notes[0], role=role), list(notes)))
    elif notes:
        turns[-1].parts += notes
    notes.clear()


def _spell_out_tools(messages: list[Message], tools: list[Json]) -> list[Message]:
    """Writes the tools and their calls into the text as JSON, for a template with no tool format."""
    spelled = []
    for message in messages:
        parts = [message.content, *(JsonTags().write(call.name, call.arguments) for call in message.calls)]
        message = replace(message, content="\n".join(filter(None, parts)), calls=[])
        spelled.append(_result_as_question(message) if message.role == "tool" else message)
    if not tools:
        return spelled
    listing = "\n".join(dump(tool["function"]) for tool in tools)
    note = Message("system", f"You can call these functions:\n{listing}\n\n{HOW_TO_CALL}")
    if spelled[0].role != "system":
        return [note, *spelled]
    return [_Turn(spelled[0], [note, spelled[0]]).joined(), *spelled[1:]]
