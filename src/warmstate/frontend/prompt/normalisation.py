"""Puts a conversation into a shape that a template can render, without changing its earlier turns."""

from dataclasses import dataclass, replace
from itertools import zip_longest

from warmstate.frontend.literals import dump
from warmstate.frontend.messages import Json, Message, ToolCall
from warmstate.frontend.tags import CALL_CLOSE, CALL_OPEN
from warmstate.frontend.tool_formats.json_tags import JsonTags

JOINT = "\n\n"
TOOLS_NOTE = (
    "You can call these functions:\n{tools}\n\nTo call one, write:\n"
    f'{CALL_OPEN}\n{{{{"name": "its name", "arguments": {{{{"parameter": "value"}}}}}}}}\n{CALL_CLOSE}'
)


@dataclass(frozen=True)
class Habits:
    """What a template can render."""

    system: bool
    late_system: bool
    tools: bool
    several_calls: bool  # in one message
    repeated_roles: bool
    reply_first: bool  # beside tools: some put them into the first message, taking it for the user's
    lone_results: bool  # that follow no call
    names_results: bool  # by their own call, and not by the latest


def arrange(messages: list[Message], tools: list[Json], habits: Habits) -> tuple[list[Message], list[Json]]:
    if habits.tools and not habits.lone_results:
        messages = _without_lone_results(messages)
    messages = _place_system_messages(messages, habits)
    if not habits.tools:
        messages, tools = _spell_out_tools(messages, tools), []
    elif not habits.names_results:
        messages = _each_call_by_its_result(messages)
    elif not habits.several_calls:
        messages = [part for message in messages for part in _one_call_each(message)]
    if not habits.system and messages[0].role == "system":
        messages = _alternate([replace(messages[0], role="user"), *messages[1:2]]) + messages[2:]
    first = int(messages[0].role == "system")
    needs_question = not habits.repeated_roles or (tools and not habits.reply_first)
    if needs_question and any(message.role != "user" for message in messages[first : first + 1]):
        messages = [*messages[:first], Message("user"), *messages[first:]]
    return messages if habits.repeated_roles else _alternate(messages), tools


def with_thought_apart(message: Message, tags: list[tuple[str, str]]) -> Message:
    """Moves a thought that a client sent back at the start of a reply's text into its reasoning."""
    text = message.content.lstrip()
    for opener, closer in tags:
        if message.role == "assistant" and text.startswith(opener) and closer in text and not message.images:
            thought, _, answer = text.removeprefix(opener).partition(closer)
            answer = answer.lstrip("\n")
            removed = len(message.content) - len(answer)
            keeps = [(max(0, offset - removed), seconds) for offset, seconds in message.keeps]
            return replace(
                message, content=answer, reasoning=message.reasoning or thought.strip(), keeps=keeps
            )
    return message


@dataclass
class _Turn:
    """Messages that become one. They are joined once, at the end: each join copies all their text."""

    like: Message  # gives all but the text
    parts: list[Message]

    def joined(self) -> Message:
        if len(self.parts) == 1:
            return self.like
        keeps = []
        start = 0
        for part in self.parts:
            keeps += [(start + offset, seconds) for offset, seconds in part.keeps]
            start += len(part.content) + len(JOINT)
        return replace(self.like, content=JOINT.join(part.content for part in self.parts), keeps=keeps)


def _place_system_messages(messages: list[Message], habits: Habits) -> list[Message]:
    turns: list[_Turn] = []
    notes: list[Message] = []
    for message in messages:
        if message.role == "system" and len(turns) == 1 and turns[0].like.role == "system":
            turns[0].parts.append(message)
        elif message.role == "system" and turns and not habits.late_system:
            notes.append(_wrap(message, "<system-note>\n", "\n</system-note>"))
            if turns[-1].like.role != "assistant":  # there it stays, whatever comes later
                _attach_to_last(turns, notes, habits)
        else:
            if message.role == "assistant":
                _attach_to_last(turns, notes, habits)
            turns.append(_Turn(message, [*notes, message]))
            notes.clear()
    _attach_to_last(turns, notes, habits)
    return [turn.joined() for turn in turns]


def _one_call_each(message: Message) -> list[Message]:
    others = [Message("assistant", calls=[call], number=message.number) for call in message.calls[1:]]
    return [replace(message, calls=message.calls[:1]), *others]


def _each_call_by_its_result(messages: list[Message]) -> list[Message]:
    turns: list[tuple[Message, list[Message]]] = []  # each message with the results that follow it
    for message in messages:
        if message.role == "tool" and turns:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    arranged = []
    for message, results in turns:
        calls = _in_order_of(results, message.calls)
        pairs = zip_longest(_one_call_each(replace(message, calls=calls)), results)
        arranged += [each for pair in pairs for each in pair if each is not None]
    return arranged


def _in_order_of(results: list[Message], calls: list[ToolCall]) -> list[ToolCall]:
    """Results may come in any order. Where their ids do not tell, they are taken to have the calls'."""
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


def _attach_to_last(turns: list[_Turn], notes: list[Message], habits: Habits) -> None:
    if notes and turns[-1].like.role == "assistant":
        # Not a user turn: templates render earlier replies differently once a new question follows them.
        # But a template that has no place for a lone result leaves no choice.
        role = "user" if habits.tools and not habits.lone_results else "tool"
        turns.append(_Turn(replace(notes[0], role=role), list(notes)))
    elif notes:
        turns[-1].parts += notes
    notes.clear()


def _spell_out_tools(messages: list[Message], tools: list[Json]) -> list[Message]:
    """For a template with no tool format of its own: JSON calls, written into the messages' text."""
    spelled = []
    for message in messages:
        parts = [message.content, *(JsonTags().write(call.name, call.arguments) for call in message.calls)]
        message = replace(message, content="\n".join(filter(None, parts)), calls=[])
        spelled.append(_result_as_question(message) if message.role == "tool" else message)
    if not tools:
        return spelled
    listing = "\n".join(dump(tool["function"]) for tool in tools)
    note = Message("system", TOOLS_NOTE.format(tools=listing))
    if spelled[0].role != "system":
        return [note, *spelled]
    return [_Turn(spelled[0], [note, spelled[0]]).joined(), *spelled[1:]]
