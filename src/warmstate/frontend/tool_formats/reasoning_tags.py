"""How a reply marks its thought."""

from dataclasses import dataclass

from warmstate.frontend.grammar.patterns import ANY_TEXT, text_without
from warmstate.frontend.literals import dump
from warmstate.frontend.tags import THINK_CLOSE, THINK_OPEN


@dataclass(frozen=True)
class Thoughts:
    opener: str = THINK_OPEN
    label: str = ""  # a word after the opener
    closer: str = THINK_CLOSE
    padding: str = "\n"  # inside both tags
    after: str = "\n\n"  # between the closer and the answer
    opened_by_model: bool = False  # and not by the prompt
    recurs: bool = False  # one may come after some of the answer
    never_holds: tuple[str, ...] = ()  # under a grammar: with these a model leaves a thought unclosed
    efforts: tuple[str, ...] = ()  # that the model knows, where its template takes any

    @property
    def start(self) -> str:
        return self.opener + self.label + self.padding

    @property
    def end(self) -> str:
        return self.padding + self.closer + self.after

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opener + self.label)

    @property
    def rule(self) -> str:
        """Lark for a thought's text and its closer, to be matched lazily."""
        text = text_without(*self.never_holds) if self.never_holds else f"/{ANY_TEXT}/"
        return f"{text} {dump(self.closer)}"
