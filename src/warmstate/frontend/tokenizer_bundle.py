"""A tokenizer bundle is a model's tokenizer with its stop tokens and sampling defaults."""

from functools import cached_property

from warmstate.frontend.grammar.constraint import Vocabulary
from warmstate.frontend.tags import REPLY_ENDS
from warmstate.frontend.tokenizer import Tokenizer
from warmstate.models.model import ModelMetadata


class TokenizerBundle:
    def __init__(self, model: ModelMetadata) -> None:
        tokenizer = self.tokenizer = Tokenizer(model.path, model.gguf_tokenizer)
        self.sampling_defaults = {**model.sampling, "suppress_tokens": model.suppressed_tokens}
        # A chat turn ends with the tokenizer's EOS, which the config often does not list.
        ends = [tokenizer.single_token(tokenizer.hf.eos_token or ""), *model.end_tokens]
        if model.gguf_tokenizer:
            ends += model.gguf_tokenizer.end_tokens(tokenizer.backend)
        ends += [token for token, text in tokenizer.tags.items() if text in REPLY_ENDS]
        self.stop_tokens = list(dict.fromkeys(t for t in ends if t is not None and 0 <= t < tokenizer.size))
        self.generates = model.generates
        self._vocab_size = model.vocab_size

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """Returns the tokens as grammars see them. Only the core needs that."""
        return Vocabulary(self.tokenizer, self._vocab_size, self.stop_tokens)
