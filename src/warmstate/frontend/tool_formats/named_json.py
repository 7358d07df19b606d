"""gpt-oss and Mistral write a call as the tool's name, a header of special tokens, and a JSON object."""

from dataclasses import dataclass

from warmstate.frontend.grammar.schema_rules import FREE_SPACING, SchemaRules
from warmstate.frontend.literals import dump
from warmstate.frontend.tool_formats.base import Tool, ToolFormat
from warmstate.frontend.tool_formats.json_tags import argument_shapes

ANY_ARGUMENTS_RULE = f"any_arguments: %json {dump({'type': 'object', 'x-guidance': FREE_SPACING})}"


@dataclass(frozen=True)
class NamedJson(ToolFormat):
    """A subclass's common rules must define HEADER_END, and include ANY_ARGUMENTS_RULE."""

    closer = ""  # A stop token ends the call, or the next one's opener.
    gap = ""
    bare_starts = ()
    leftovers = ("}",)

    def exact_rules(self, rule: str, tool: Tool, schemas: SchemaRules) -> list[str]:
        arguments = schemas.json(argument_shapes(tool, schemas), tool.name)
        return [self._rule(rule, tool, f"{rule}_json"), f"{rule}_json: {arguments}"]

    def loose_rules(self, rule: str, tool: Tool) -> list[str]:
        return [self._rule(rule, tool, '"{}"' if tool.takes_nothing else "any_arguments")]

    def _rule(self, rule: str, tool: Tool, arguments: str) -> str:
        return f"{rule}: {dump(self.body_start + tool.name)} HEADER_END {arguments}"
