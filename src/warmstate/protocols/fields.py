"""Every protocol takes these request fields, whether or not its vendor defines them.

A field that would change the answer works or gets a 400. Any other unknown field is ignored, and reported.
"""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeVar, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from warmstate.cache.layout import Storage
from warmstate.core.sampling import Sampling
from warmstate.errors import RequestError
from warmstate.frontend.grammar.output_format import KINDS
from warmstate.frontend.messages import Json, keep_seconds, optional
from warmstate.frontend.prompt.features import KEY_FIELDS, read_cache_key
from warmstate.frontend.reasoning import BUDGET_FIELDS

log = logging.getLogger("warmstate")

Model = TypeVar("Model", bound=BaseModel)
UNSET = -1  # This value means no token limit, or a random seed, as in llama-server.
TokenLimit = Annotated[int, Field(ge=UNSET)] | None
EMPTY: tuple[Any, ...] = ("", [], {})
MAX_ENTRIES = 65_536
CHECKED_LISTS = ("logit_bias", "stop_token_ids", "stop", "stop_sequences", "include")
MAX_LISTED = 256  # One response names at most this many ignored fields.
MAX_LOGGED = 1024
MAX_NAME_CHARS = 100

GROUPS = ("options", "parameters", "sampling_params")  # Ollama, TGI and SGLang nest their fields in these.
RENAMED = {
    **dict.fromkeys(("max_new_tokens", "num_predict", "max_tokens_to_sample"), "n_predict"),
    "min_new_tokens": "min_tokens",
    "n_cmpl": "n",
    "sampling_seed": "seed",
    "no_stop_trim": "include_stop_str_in_output",
    "return_full_text": "echo",
    "regex": "guided_regex",
    "ebnf": "guided_grammar",
}
ALIASES = (*GROUPS, *RENAMED, "format", "think", "do_sample")

# Other servers obey these fields. Here each is refused, unless it has one of the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    # These choose samplers and searches.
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
    # These end or constrain the reply.
    **dict.fromkeys(("stop_regex", "repetition_detection", "structural_tag"), EMPTY),
    **dict.fromkeys(("guided_whitespace_pattern", "grammar_triggers", "preserved_tokens"), EMPTY),
    "grammar_lazy": (False,),
    "n_indent": (0,),
    "t_max_predict_ms": (0, -1),
    # These change the prompt, or the model that reads it.
    **dict.fromkeys(("system", "chat_template", "template", "tool_prompt", "documents", "task"), EMPTY),
    **dict.fromkeys(("context", "input_ids", "previous_input_messages", "session_params"), EMPTY),
    **dict.fromkeys(("images", "image_data", "images_config", "mm_processor_kwargs"), EMPTY),
    **dict.fromkeys(("lora", "lora_path", "adapter_id"), EMPTY),
    **dict.fromkeys(("truncate_prompt_tokens", "prompt_embeds"), ()),
    **dict.fromkeys(("max_dynamic_patch", "min_dynamic_patch"), ()),
    "raw": (False,),
    "truncate": (False, True),  # TGI's is a length. With Ollama's switch, a long prompt still gets an error.
    # These control reasoning.
    **dict.fromkeys(("reasoning_budget_message", "reasoning_budget_start_tag"), EMPTY),
    **dict.fromkeys(("reasoning_budget_end_tag", "reasoning_budget_end_tags"), EMPTY),
    **dict.fromkeys(("include_reasoning", "separate_reasoning"), (True,)),
    "reasoning_format": ("auto", "deepseek"),
    "think": (False,),
    "thinking_token_budget": (UNSET,),
    # These add to the response.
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


class StrictFields(BaseModel):
    """Subclasses list request fields with their types. No value is converted to fit."""

    model_config = ConfigDict(strict=True, extra="ignore")


# The protocols spell the first three in their own ways, and only the model sets the last.
NOT_COPIED = ("seed", "logit_bias", "logprobs", "suppress_tokens")
SAMPLING_FIELDS: dict[str, Any] = {
    name: (kind | None, None) for name, kind in get_type_hints(Sampling).items() if name not in NOT_COPIED
}
SamplingFields = create_model("SamplingFields", __base__=StrictFields, **SAMPLING_FIELDS)


class SettingFields(StrictFields):
    """These fields become `Settings` of the same name."""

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
    prompt_cache_retention: Annotated[str, Field(pattern=r"^(in[_-]memory|[0-9]+[smhd])$")] | None = None
    cache_prompt: bool | None = None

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
        if self.cache_prompt is False:
            settings["storage"] = Storage.NONE
        elif self.prompt_cache_retention in ("in_memory", "in-memory"):  # OpenAI's clients send both.
            settings["storage"] = Storage.MEMORY
        if self.cache_control is not None:
            settings["keep_seconds"] = keep_seconds(self.cache_control, "cache_control")
            settings["keep_tokens"] = self.cache_control.get("tokens")
        return settings


KNOWN_EVERYWHERE = frozenset(SharedFields.model_fields).union(
    SAMPLING_FIELDS, FORMAT_FIELDS, KEY_FIELDS, UNSUPPORTED, ALIASES, ["metadata"]
)


def validate(model: type[Model], body: Json) -> Model:
    for name in CHECKED_LISTS:  # Without a limit, pydantic would build an error for every wrong entry.
        given = body.get(name)
        if name in model.model_fields and isinstance(given, list | dict) and len(given) > MAX_ENTRIES:
            raise RequestError(f"{name} must have at most {MAX_ENTRIES:,} entries", name)
    try:
        return model.model_validate(body)
    except ValidationError as error:
        problem = error.errors()[0]
        raise RequestError(f"{problem['loc'][0]}: {problem['msg']}", str(problem["loc"][0])) from None


def refuse(body: Json, **harmless: tuple[Any, ...]) -> None:
    """Raises an error for any of the named fields that is neither null nor one of its harmless values."""
    for name, values in harmless.items():
        if body.get(name) is not None and body[name] not in values:
            raise RequestError(f"{name} is not supported", name)


def resolve_aliases(given: Mapping[str, Any]) -> tuple[Json, dict[str, str]]:
    """Returns the body with other servers' fields under our names, and the client's own name for each."""
    body, origins = dict(given), dict[str, str]()

    def add(name: str, value: Any, origin: str) -> None:
        if body.get(name) is None:
            body[name], origins[name] = value, origin
        elif body[name] != value:
            raise RequestError(f"{origin} and {origins.get(name, name)} ask for different things", origin)

    for group in GROUPS:
        for name, value in (optional(given, group, dict, "request") or {}).items():
            if name in GROUPS:
                raise RequestError(f"{group}.{name} is not supported", group)
            if value is not None:
                add(name, value, f"{group}.{name}")
    for alias, name, value in list(_meanings(body)):
        add(name, value, origins.get(alias, alias))
    return body, origins


def _meanings(body: Json) -> Iterator[tuple[str, str, Any]]:
    """Yields each alias that asks for something, with the field and the value that it means."""
    for alias, name in RENAMED.items():
        if body.get(alias) not in (None, ""):
            yield alias, name, body[alias]
    if (think := body.get("think")) is not None:
        yield "think", "reasoning_effort" if isinstance(think, str) else "enable_thinking", think
    if optional(body, "do_sample", bool, "request") is False:
        yield "do_sample", "temperature", 0
    wanted = body.get("format")
    if wanted == "json":
        yield "format", "response_format", {"type": "json_object"}
    elif isinstance(wanted, dict):
        yield "format", "json_schema", wanted
    elif wanted not in (None, ""):
        raise RequestError('format must be "json" or a JSON Schema object', "format")


class IgnoredFields:
    """Tells the client and the operator about unknown fields. Any thread may call it."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._lock = threading.Lock()

    def report(self, names: Sequence[str]) -> Json:
        """Logs the names that are new, and returns what the response's `warmstate` field gains."""
        listed = [name[:MAX_NAME_CHARS] for name in names[:MAX_LISTED]]
        with self._lock:
            new = [name for name in listed if name not in self._logged][: MAX_LOGGED - len(self._logged)]
            self._logged.update(new)
            last = "; no more will be logged" if len(self._logged) == MAX_LOGGED else ""
        if new:
            log.warning("unknown fields are ignored: %s%s", ", ".join(map(ascii, new)), last)
        return {"ignored_fields": listed} if listed else {}
