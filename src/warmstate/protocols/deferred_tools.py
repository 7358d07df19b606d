"""Keeps tools with `defer_loading` out of the prompt's list, where each new one would change the prefix.

A search loads such a tool, and the message that holds the search's result describes it.
"""

from collections.abc import Collection, Sequence

from warmstate.frontend.literals import dump
from warmstate.frontend.messages import Conversation, Json


def describe_tools(tools: Sequence[Json]) -> str:
    return "\n".join(["These functions can now be called:", *map(dump, tools)]) if tools else "None."


def unlist_deferred(chat: Conversation, deferred: Collection[str], can_search: bool) -> None:
    """Call it once the messages and the tool choice have been read.

    A tool that has not been loaded stays in the list if the model has no way to find it, or must call it now.
    """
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
        elif name in called:  # the client has since cut the search from its history
            chat.later_tools.append(tool)
    chat.tools = listed
    if not chat.tools:  # or the prompt would not say how to call one
        chat.tools, chat.later_tools = chat.later_tools, []
