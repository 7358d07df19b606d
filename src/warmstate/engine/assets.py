"""The parts of a model that are not weights."""

from pathlib import Path
from typing import Any

from warmstate.chat.grammar import Grammars
from warmstate.chat.tokenizer import Tokenizer
from warmstate.models.config import read_config, read_json
from warmstate.models.families import family_of
from warmstate.models.gguf import model_folder
from warmstate.models.locate import locate
from warmstate.models.source import GGUF_INDEX

SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "repetition_penalty")


def find_model(model: str | Path) -> Path:
    """The folder of a model that we can run. Its weights are downloaded only once that is known."""
    folder = model_folder(locate(str(model), weights=False))
    family_of(read_config(folder / "config.json"))
    return folder if (folder / GGUF_INDEX).exists() else locate(str(model))


class Assets:
    def __init__(self, folder: Path) -> None:
        self.tokenizer = Tokenizer(folder)
        config, path = read_config(folder / "config.json"), folder / "generation_config.json"
        generation = read_json(path) if path.exists() else {}
        self.sampling_defaults: dict[str, Any] = {
            name: generation[name] for name in SAMPLING_DEFAULTS if generation.get(name) is not None
        }
        if generation.get("do_sample") is False:
            self.sampling_defaults["temperature"] = 0.0
        # A chat turn ends with the tokenizer's EOS, which the config often does not list.
        stops = [self.tokenizer.hf.eos_token_id, config.get("eos_token_id"), generation.get("eos_token_id")]
        listed = (token for stop in stops for token in (stop if isinstance(stop, list) else [stop]))
        self.stop_tokens = list(
            dict.fromkeys(t for t in listed if t is not None and 0 <= t < self.tokenizer.size)
        )
        self.grammars = Grammars(self.tokenizer, config["vocab_size"], self.stop_tokens)
