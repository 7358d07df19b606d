"""What the tool formats share that put all of a reply's calls into one list, between one pair of tags."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from warmstate.frontend.literals import dump
from warmstate.frontend.messages import Json
from warmstate.frontend.tool_formats.base import ToolFormat


@dataclass(frozen=True)
class ListToolFormat(ToolFormat):
    gap = ""
    body_start = ""  # the list's brackets are sometimes left out
    bare_starts: ClassVar[tuple[str, ...]] = ()
    list_start = "["

    @abstractmethod
    def item(self, name: str, arguments: Json) -> str:
        """Writes one call of the list, as the template does."""

    def body(self, name: str, arguments: Json) -> str:
        return self.listing([(name, arguments)])

    def listing(self, calls: list[tuple[str, Json]]) -> str:
        return f"[{', '.join(self.item(*call) for call in calls)}]"

    def alone(self, body: str) -> str:
        item = body.removeprefix("[").removesuffix(self.closer).rstrip().removesuffix("]").removesuffix(",")
        return f"[{item}]{self.closer}"

    @property
    def closing_rule(self) -> str:
        return "rest_of_list"

    def call_rules(self, any_tool: str, several: bool) -> list[str]:
        more = f' | ", " {any_tool}' if several else ""
        return [f'call: "[" {any_tool}', f"rest_of_list: {dump(']' + self.closer)}{more}"]

    def calls_rule(self, several: bool) -> str:
        return f"{dump(self.opener)} call"
