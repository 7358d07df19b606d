"""Finds a model, and loads the parts of it that are not weights."""

from functools import partial
from pathlib import Path

from warmstate.chat.constraint import Vocabulary
from warmstate.chat.tags import REPLY_ENDS
from warmstate.chat.tokenizer import Tokenizer
from warmstate.engine.footprint import approve_download
from warmstate.engine.options import EngineOptions
from warmstate.models.files.locate import locate
from warmstate.models.model import Model, read_model


def find_model(name: str | Path, options: EngineOptions | None = None) -> Model:
    """Weights are downloaded only if the model seems to be one that runs and fits."""
    return read_model(locate(str(name), partial(approve_download, options or EngineOptions())))


class Assets:
    def __init__(self, model: Model) -> None:
        tokenizer = self.tokenizer = Tokenizer(model.path, model.gguf_tokenizer)
        self.sampling_defaults = {**model.sampling, "suppress_tokens": model.suppressed_tokens}
        # A chat turn ends with the tokenizer's EOS, which the config often does not list.
        ends = [tokenizer.single_token(tokenizer.hf.eos_token or ""), *model.end_tokens]
        if model.gguf_tokenizer:
            ends += model.gguf_tokenizer.end_tokens(tokenizer.backend)
        ends += [token for token, text in tokenizer.tags.items() if text in REPLY_ENDS]
        self.stop_tokens = list(dict.fromkeys(t for t in ends if t is not None and 0 <= t < tokenizer.size))
        self.vocabulary = Vocabulary(tokenizer, model.config.vocab_size, self.stop_tokens)
