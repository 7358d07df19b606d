"""A generation is what a client asked for, in the same form whichever protocol or method it used."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from warmstate.cache.layout import Storage
from warmstate.core.sampling import Sampling
from warmstate.frontend.grammar.output_format import OutputFormat
from warmstate.frontend.messages import Conversation
from warmstate.frontend.prompt.infill import Infill


@dataclass(frozen=True, kw_only=True)
class Settings:
    sampling: Mapping[str, Any] = field(default_factory=dict)  # These fields of Sampling were given.
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool = True  # This applies to a raw prompt, since a template writes its own.
    prompt_logprobs: int | None = None  # This asks to score the prompt, with so many alternatives a token.
    cache_salt: str | None = None
    storage: Storage = Storage.DISK_IF_WORTHWHILE
    prompt_cache_key: str | None = None  # This informs eviction, and separates no entries.
    keep_seconds: float | None = None  # This asks to keep the prompt cached for so long.
    keep_tokens: int | None = None  # This limits how much of the prompt is kept.

    @classmethod
    def of(cls, **options: Any) -> Self:
        """Takes the fields of Sampling beside its own. None leaves one to the model's default."""
        given = {each.name: options.pop(each.name, None) for each in fields(Sampling)}
        return cls(sampling={name: value for name, value in given.items() if value is not None}, **options)


@dataclass(frozen=True)
class Generation:
    input: Conversation | Infill | str | Sequence[int]
    settings: Settings = field(default_factory=Settings)
    namespace: str = ""  # Each API key has its own, which a salt only subdivides.
    format: OutputFormat | None = None

    @property
    def salt(self) -> str:
        return f"{self.namespace}/{self.settings.cache_salt or ''}"

    @property
    def is_constrained(self) -> bool:
        """Tells whether a grammar constrains the whole answer."""
        is_forced = isinstance(self.input, Conversation) and self.input.tool_choice == "required"
        return is_forced or self.format is not None


@dataclass(frozen=True)
class Defaults:
    sampling: Mapping[str, Any] = field(default_factory=dict)  # These override the model's own.
    max_tokens: int | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    thinking_budget: int | None = None


NO_DEFAULTS = Defaults()
