"""The fields that every protocol takes, whether or not it defines them, and those that none does.

A field that would change the answer works or gets a 400. It is never ignored.
"""

from typing import Annotated, Any, TypeVar, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from warmstate.core.sampling import Sampling
from warmstate.errors import RequestError
from warmstate.frontend.grammar.output_format import KINDS
from warmstate.frontend.messages import Json, keep_seconds
from warmstate.frontend.prompt.features import KEY_FIELDS, read_cache_key
from warmstate.frontend.reasoning import BUDGET_FIELDS
from warmstate.protocols.field_aliases import ALIASES

Model = TypeVar("Model", bound=BaseModel)
UNSET = -1  # for a token limit or a seed, as in llama-server
MAX_ENTRIES = 65_536
CHECKED_LISTS = ("logit_bias", "stop_token_ids", "stop", "stop_sequences", "include")
EMPTY: tuple[Any, ...] = ("", [], {})
TokenLimit = Annotated[int, Field(ge=UNSET)] | None

# Other servers' fields, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    # Samplers and searches
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z", "length_penalty", "num_beams", "guidance_scale"), (1,)),
    **dict.fromkeys(("mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability", "top_a"), (0,)),
    **dict.fromkeys(("dynatemp_range", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("top_n_sigma", "adaptive_target"), (0, -1)),
    **dict.fromkeys(("samplers", "bad_words", "logits_processors", "custom_logit_processor"), EMPTY),
    **dict.fromkeys(("use_beam_search", "watermark", "watermarking"), (False,)),
    **dict.fromkeys(("vllm_xargs", "custom_params"), EMPTY),
    "allowed_token_ids": (),
    "min_keep": (0, 1),
    "best_of": (1,),
    # Endings and grammars
    **dict.fromkeys(("stop_regex", "repetition_detection", "structural_tag"), EMPTY),
    **dict.fromkeys(("guided_whitespace_pattern", "grammar_triggers", "preserved_tokens"), EMPTY),
    "grammar_lazy": (False,),
    "n_indent": (0,),
    "t_max_predict_ms": (0, -1),
    # The prompt, and the model that reads it
    **dict.fromkeys(("system", "chat_template", "template", "tool_prompt", "documents", "task"), EMPTY),
    **dict.fromkeys(("context", "input_ids", "previous_input_messages", "session_params"), EMPTY),
    **dict.fromkeys(("images", "image_data", "images_config", "mm_processor_kwargs"), EMPTY),
    **dict.fromkeys(("lora", "lora_path", "adapter_id"), EMPTY),
    **dict.fromkeys(
        ("truncate_prompt_tokens", "prompt_embeds", "max_dynamic_patch", "min_dynamic_patch"), ()
    ),
    "raw": (False,),
    "truncate": (False, True),  # TGI's is a length. Under Ollama's switch, a long prompt gets an error
    # Reasoning
    **dict.fromkeys(("reasoning_budget_message", "reasoning_budget_start_tag"), EMPTY),
    **dict.fromkeys(("reasoning_budget_end_tag", "reasoning_budget_end_tags"), EMPTY),
    **dict.fromkeys(("include_reasoning", "separate_reasoning"), (True,)),
    "reasoning_format": ("auto", "deepseek"),
    "think": (False,),
    "thinking_token_budget": (UNSET,),
    # The response
    **dict.fromkeys(("echo", "post_sampling_probs", "return_tokens_as_token_ids"), (False,)),
    **dict.fromkeys(("n_probs", "top_n_tokens"), (0,)),
    **dict.fromkeys(("prompt_logprobs", "moderation"), ()),
    "logprob_token_ids": EMPTY,
    "decoder_input_details": (False,),
}
# The chat protocols obey these. UNSUPPORTED refuses some of them beside a raw prompt.
CHAT_FIELDS = (
    *("system", "tools", "tool_choice", "continue_final_message", "add_generation_prompt", "verbosity"),
    *("think", "thinking", "enable_thinking", "reasoning", "reasoning_effort", "chat_template_kwargs"),
    *BUDGET_FIELDS,
)
FORMAT_FIELDS = (
    *("response_format", "text", "output_config", "output_format", "json_schema", "grammar"),
    *("structured_outputs", *(f"guided_{kind}" for kind in KINDS)),
)

STRICT = ConfigDict(strict=True, extra="ignore")
SPELLED_BY_PROTOCOL = ("seed", "logit_bias", "logprobs")
SET_BY_MODEL = ("suppress_tokens",)
SAMPLING_TYPES: dict[str, Any] = get_type_hints(Sampling)
SAMPLING_FIELDS: dict[str, Any] = {
    name: (kind | None, None)
    for name, kind in SAMPLING_TYPES.items()
    if name not in SPELLED_BY_PROTOCOL + SET_BY_MODEL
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
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        settings["stop"] = list(dict.fromkeys(stops + (self.stop_sequences or [])))
        settings["logit_bias"] = {int(token): bias for token, bias in (self.logit_bias or {}).items()}
        if self.cache_control is not None:
            settings["keep_seconds"] = keep_seconds(self.cache_control, "cache_control")
            settings["keep_tokens"] = self.cache_control.get("tokens")
        return settings


KNOWN_EVERYWHERE = frozenset(
    (
        *SharedFields.model_fields,
        *SAMPLING_FIELDS,
        *FORMAT_FIELDS,
        *KEY_FIELDS,
        *UNSUPPORTED,
        *ALIASES,
        "metadata",
    )
)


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
