"""Parses a model's settings, typed, under the names that config.json gives them."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from warmstate.errors import ModelError


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _limit(value: Any) -> Any:
    """JSON has no infinity, so transformers writes it as {"__float__": "Infinity"}."""
    return math.inf if value == {"__float__": "Infinity"} else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


TokenIds = Annotated[list[int], BeforeValidator(_listed)]
Limits = Annotated[list[Annotated[float, BeforeValidator(_limit)]], Field(min_length=2, max_length=2)]
Natural = Annotated[int, Field(ge=0, lt=1 << 31), BeforeValidator(_whole)]
Count = Annotated[int, Field(ge=1, lt=1 << 31), BeforeValidator(_whole)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Settings(BaseModel):
    """A null counts as absent, and unknown keys are ignored."""

    model_config = ConfigDict(strict=True, frozen=True, extra="ignore", defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str = "the model's config") -> Self:
        try:
            return cls.model_validate({key: value for key, value in values.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            key = " in ".join(repr(part) for part in reversed(problem["loc"]) if isinstance(part, str))
            if problem["type"] == "missing":
                raise ModelError(f"{where} has no {key}") from None
            expected = problem["msg"].removeprefix("Input ")
            raise ModelError(f"in {where}, {key} {expected}, not {problem['input']!r:.80}") from None

    def need(self, key: str) -> int:
        """Returns a size that only some models have, or that only running needs, and refuses its absence."""
        if not (value := getattr(self, key)):
            raise ModelError(f"the model's config has no {key!r}")
        return int(value)

    def check_multiple(self, key: str, of: str) -> None:
        if getattr(self, key) % (getattr(self, of) or 1):
            raise ModelError(f"in the model's config, {key!r} must be a multiple of {of!r}")
