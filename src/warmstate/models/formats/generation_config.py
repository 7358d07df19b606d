"""This module reads sampling defaults from generation_config.json, a GGUF file or Ollama's parameters."""

from collections.abc import Mapping
from typing import Any

from pydantic import AliasChoices, Field

from warmstate.core.sampling import Sampling
from warmstate.errors import ModelError, RequestError
from warmstate.models.config import Natural, Settings, TokenIds
from warmstate.models.formats.gguf import Metadata
from warmstate.models.unapplied import Neutral, refuse_unapplied

GGUF_PREFIX = "general.sampling."
# Each of these samplers would change the choice of tokens. Limits on a reply's length are the caller's.
NEUTRAL: Neutral = {
    **dict.fromkeys(
        ("typical_p", "tfs_z", "guidance_scale", "encoder_repetition_penalty", "num_beams"), (1,)
    ),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "mirostat", "xtc_probability"), (0,)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "token_healing"), (0,)),
    "min_new_tokens": (0,),
    "min_length": (0, 1),  # This length includes the prompt.
    **dict.fromkeys(("begin_suppress_tokens", "sequence_bias", "stop_strings"), ([],)),
    **dict.fromkeys(("force_words_ids", "constraints"), ([],)),
    **dict.fromkeys(("top_h", "forced_bos_token_id", "forced_eos_token_id", "dola_layers"), ()),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config"), ()),
    "sequence": ("", "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature"),
}


class _Defaults(Settings):
    do_sample: bool = True
    temperature: float | None = Field(None, validation_alias=AliasChoices("temperature", "temp"))
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty", "penalty_repeat")
    )
    repeat_last_n: int | None = Field(None, validation_alias=AliasChoices("repeat_last_n", "penalty_last_n"))


class _Tokens(Settings):
    eos_token_id: TokenIds = Field(default_factory=list)
    suppress_tokens: list[Natural] = Field(default_factory=list)
    bad_words_ids: list[list[Natural]] = Field(default_factory=list)


def sampling_defaults(values: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Returns the fields of `Sampling` that the model sets, other than its suppressed tokens."""
    refuse_unapplied(values, NEUTRAL, where)
    given = _Defaults.parse(values, where)
    defaults = given.model_dump(exclude={"do_sample"}, exclude_none=True)
    if not given.do_sample:
        defaults["temperature"] = 0.0
    try:
        Sampling(**defaults)
    except RequestError as error:
        raise ModelError(f"in {where}, {error}") from None
    return defaults


def gguf_sampling_defaults(metadata: Metadata) -> dict[str, Any]:
    where = f"the GGUF file's {GGUF_PREFIX.rstrip('.')}"
    return sampling_defaults(metadata.under(GGUF_PREFIX), where)


def end_tokens(values: Mapping[str, Any], where: str) -> list[int]:
    return _Tokens.parse(values, where).eos_token_id


def suppressed_tokens(values: Mapping[str, Any], where: str) -> list[int]:
    """Returns the tokens that are never drawn. As in transformers, an end token is not a bad word."""
    given = _Tokens.parse(values, where)
    if any(len(word) > 1 for word in given.bad_words_ids):
        raise ModelError(f"{where} has 'bad_words_ids' of several tokens, which are not supported")
    bad_tokens = {token for word in given.bad_words_ids for token in word}.difference(given.eos_token_id)
    return sorted(bad_tokens.union(given.suppress_tokens))
