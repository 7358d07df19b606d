"""Llama 3 writes a call as a JSON object that is the whole reply, sometimes after a special token.

{"name": "save", "parameters": {"path": "notes.txt"}}
"""

from dataclasses import dataclass

from warmstate.frontend.tool_formats.json_tags import JsonTags


@dataclass(frozen=True)
class Llama3(JsonTags):
    opener = "<|python_tag|>"
    closer = ""
    gap = ""
    needs_opener = False
    bare_starts = ('{"name"', '{"type": "function"')
    leftovers = (";", "}")
    arguments_key = "parameters"
