"""What is asked for, whichever protocol or method asked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from warmstate.core.sampling import Sampling
from warmstate.frontend.grammar.output_format import OutputFormat
from warmstate.frontend.messages import Conversation
from warmstate.frontend.prompt.infill import Infill


@dataclass(frozen=True, kw_only=True)
class Settings:
    sampling: Mapping[str, Any] = field(default_factory=dict)  # the fields of Sampling that were given
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool = True  # to a raw prompt; a template writes its own
    prompt_logprobs: int | None = None  # score the prompt, with so many alternatives for each token
    cache_salt: str | None = None
    prompt_cache_key: str | None = None  # a sign for eviction; it parts no entries
    keep_seconds: float | None = None  # keep the prompt cached for so long
    keep_tokens: int | None = None  # or only so much of it

    @classmethod
    def of(cls, **options: Any) -> Self:
        """Takes the fields of Sampling beside its own. None leaves one to the model's default."""
        given = {each.name: options.pop(each.name, None) for each in fields(Sampling)}
        return cls(sampling={name: value for name, value in given.items() if value is not None}, **options)


@dataclass(frozen=True)
class Generation:
    """The one internal request."""

    input: Conversation | Infill | str | Sequence[int]
    settings: Settings = field(default_factory=Settings)
    namespace: str = ""  # of the API key; a salt only subdivides it
    format: OutputFormat | None = None

    @property
    def salt(self) -> str:
        return f"{self.namespace}/{self.settings.cache_salt or ''}"

    @property
    def is_constrained(self) -> bool:
        """A grammar holds the whole answer."""
        is_forced = isinstance(self.input, Conversation) and self.input.tool_choice == "required"
        return is_forced or self.format is not None


@dataclass(frozen=True)
class Defaults:
    sampling: Mapping[str, Any] = field(default_factory=dict)  # fields of Sampling, over the model's own
    max_tokens: int | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    thinking_budget: int | None = None


NO_DEFAULTS = Defaults()
