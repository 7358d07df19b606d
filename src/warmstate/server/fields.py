"""The fields that every protocol takes, whether or not it defines them, and those that none does.

A field that would change the answer works or gets a 400. It is never ignored.
"""

from typing import Annotated, Any, TypeVar, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from warmstate.chat.messages import Json, keep_seconds
from warmstate.chat.signs import read_cache_key
from warmstate.errors import RequestError
from warmstate.sampling import Sampling

Model = TypeVar("Model", bound=BaseModel)
UNSET = -1  # for a token limit or a seed, as in llama-server
MAX_ENTRIES = 65_536
CHECKED_LISTS = ("logit_bias", "stop_token_ids", "stop", "stop_sequences", "include")
TokenLimit = Annotated[int, Field(ge=UNSET)] | None

# Other servers' fields, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z", "length_penalty"), (1,)),
    **dict.fromkeys(("mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability", "top_a"), (0,)),
    **dict.fromkeys(("dynatemp_range", "n_probs", "n_indent", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("top_n_sigma", "adaptive_target", "t_max_predict_ms"), (0, -1)),
    **dict.fromkeys(("lora", "bad_words", "logits_processors", "documents", "grammar_triggers"), ([],)),
    **dict.fromkeys(("echo", "use_beam_search", "grammar_lazy"), (False,)),
    **dict.fromkeys(("allowed_token_ids", "prompt_logprobs", "truncate_prompt_tokens", "prompt_embeds"), ()),
    **dict.fromkeys(("chat_template", "structural_tag", "guided_whitespace_pattern", "regex", "ebnf"), ("",)),
    "n_cmpl": (1,),
}


STRICT = ConfigDict(strict=True, extra="ignore")
SPELLED_BY_PROTOCOL = ("seed", "logit_bias", "logprobs")
SAMPLING_TYPES: dict[str, Any] = get_type_hints(Sampling)
SAMPLING_FIELDS: dict[str, Any] = {
    name: (kind | None, None) for name, kind in SAMPLING_TYPES.items() if name not in SPELLED_BY_PROTOCOL
}
SamplingFields = create_model("SamplingFields", __config__=STRICT, **SAMPLING_FIELDS)


class SettingFields(BaseModel):
    """Those that go to the engine under the same name."""

    model_config = STRICT

    min_tokens: int | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    cache_salt: str | None = None


class SharedFields(SettingFields):
    model: str | None = None
    stream: bool | None = None
    return_progress: bool | None = None
    timings_per_token: bool | None = None
    user: str | None = None
    seed: int | None = None
    repeat_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^-?[0-9]{1,9}$")], float] | None = None
    stop: str | list[str] | None = None
    stop_sequences: list[str] | None = None
    n_predict: TokenLimit = None
    max_completion_tokens: TokenLimit = None
    max_output_tokens: TokenLimit = None
    max_tokens: TokenLimit = None
    cache_control: Json | None = None
    prompt_cache_options: Json | None = None

    def token_limit(self, default: int | None = None) -> int | None:
        if (self.prompt_cache_options or {}).get("prewarm"):
            return 0
        limits = (self.n_predict, self.max_completion_tokens, self.max_output_tokens, self.max_tokens)
        limit = next((each for each in limits if each is not None), default)
        return None if limit == UNSET else limit

    def settings(self, body: Json) -> Json:
        settings: Json = validate(SamplingFields, body).model_dump(exclude_none=True)
        settings |= self.model_dump(include=set(SettingFields.model_fields), exclude_none=True)
        settings.setdefault("repetition_penalty", self.repeat_penalty)
        settings["prompt_cache_key"] = read_cache_key(body)
        settings["seed"] = None if self.seed == UNSET else self.seed
        settings["stop"] = self.stop_sequences or self.stop
        settings["logit_bias"] = {int(token): bias for token, bias in (self.logit_bias or {}).items()}
        if self.cache_control is not None:
            settings["keep_seconds"] = keep_seconds(self.cache_control, "cache_control")
            settings["keep_tokens"] = self.cache_control.get("tokens")
        return settings


def validate(model: type[Model], body: Json) -> Model:
    for name in CHECKED_LISTS:  # pydantic would build an error for every wrong entry
        given = body.get(name)
        if name in model.model_fields and isinstance(given, list | dict) and len(given) > MAX_ENTRIES:
            raise RequestError(f"{name} must have at most {MAX_ENTRIES:,} entries", name)
    try:
        return model.model_validate(body)
    except ValidationError as error:
        problem = error.errors()[0]
        raise RequestError(f"{problem['loc'][0]}: {problem['msg']}", str(problem["loc"][0])) from None


def refuse(body: Json, **harmless: tuple[Any, ...]) -> None:
    """For known fields that cannot be honoured, unless they are null or ask for nothing."""
    for name, values in harmless.items():
        if body.get(name) is not None and body[name] not in values:
            raise RequestError(f"{name} is not supported", name)
