"""What a server assumes where a request is silent."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Defaults:
    sampling: Mapping[str, Any] = field(default_factory=dict)  # fields of Sampling, over the model's own
    max_tokens: int | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    thinking_budget: int | None = None


NO_DEFAULTS = Defaults()
