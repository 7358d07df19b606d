"""A model's pooling says how its hidden states become one embedding, and how a reranker scores that."""

import json
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from warmstate.backends.matrix import Floats
from warmstate.errors import ModelError
from warmstate.models.formats.gguf import Metadata
from warmstate.models.formats.json_file import read_json
from warmstate.models.formats.place import Place
from warmstate.models.formats.tensors import Tensors

# sentence-transformers names each kind in an older and a newer way.
KINDS = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last", "mean": "mean", "cls": "cls"}
GGUF_LAST, GGUF_RANK = 3, 4
GGUF_KINDS = {1: "mean", 2: "cls", GGUF_LAST: "last"}
# Every embedding is normalised, and `LogitScore` is how a reranker that answers yes or no is scored.
HARMLESS_MODULES = ("Transformer", "Normalize", "LogitScore")
# Qwen3-Reranker was trained on this prompt.
DEFAULT_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
RERANK_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    f"<|im_start|>user\n<Instruct>: {DEFAULT_INSTRUCTION}\n<Query>: {{query}}\n<Document>: {{document}}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


@dataclass(frozen=True)
class Pooling:
    kind: str  # This is mean, cls or last.
    # A reranker has the weights and biases of `score`, and perhaps of `dense`. Or it has only `lm_head`.
    classifier: Mapping[str, Place] = field(default_factory=dict)
    prompt: str | None = None  # A decoder reads a query and a document in this text.

    @property
    def ranks(self) -> bool:
        return bool(self.classifier)


def folder_pooling(folder: Path) -> str | None:
    """Returns the kind of pooling that sentence-transformers' files declare, if the folder has them."""
    path = folder / "modules.json"
    if not path.exists():
        return None
    try:
        modules = {
            each["type"].rpartition(".")[2]: str(each["path"]) for each in json.loads(path.read_bytes())
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ModelError(f"{path} is not a JSON list of modules, each with a type and a path") from error
    if others := modules.keys() - {"Pooling", *HARMLESS_MODULES}:
        raise ModelError(f"{path} lists a {min(others)} module, which is not supported")
    if "Pooling" not in modules:
        return None
    path = folder / modules["Pooling"] / "config.json"
    settings = read_json(path)
    switched_on = [key for key, value in settings.items() if key.startswith("pooling_mode_") and value]
    mode = str(settings.get("pooling_mode") or " and ".join(switched_on)).replace("pooling_mode_", "")
    if mode not in KINDS:
        raise ModelError(f"{path} asks for the pooling {mode!r}; mean, cls and lasttoken are supported")
    return KINDS[mode]


def check_one_label(score: Place) -> None:
    if len(score.shape) > 1 and score.shape[0] > 1:
        raise ModelError(f"this model is a classifier with {score.shape[0]} labels, and a reranker has one")


def yes_or_no_pooling(places: Mapping[str, Place]) -> Pooling:
    """Returns the pooling of a decoder that reranks by answering yes or no."""
    tables = [places[name] for name in ("lm_head.weight", "embed_tokens.weight") if name in places]
    if not tables:
        raise ModelError("the weights have no tensor lm_head.weight")
    return Pooling("last", {"lm_head.weight": tables[0]}, RERANK_PROMPT)


def check_decoder_pooling(kind: str | None) -> None:
    if kind not in (None, "last"):
        raise ModelError(
            f"a decoder's embedding is its last token's state, and {kind} pooling is not supported"
        )


def decoder_pooling(folder: Path, places: dict[str, Place], is_qwen3: bool) -> Pooling | None:
    """Returns the pooling that a decoder's folder declares, and takes any classifier out of `places`."""
    if is_qwen3 and (score := places.pop("score.weight", None)):
        check_one_label(score)
        return Pooling("last", {"score.weight": score}, RERANK_PROMPT)
    check_decoder_pooling(kind := folder_pooling(folder))
    return Pooling(kind) if kind else None


def gguf_decoder_pooling(metadata: Metadata, places: dict[str, Place]) -> Pooling | None:
    """Returns the pooling that a decoder's GGUF file declares, and takes what says so out of both."""
    own = f"{metadata['general.architecture']}."
    number = metadata.get(f"{own}pooling_type")
    if number == GGUF_RANK and "cls.output.weight" in places:  # Its two rows are for yes and no.
        del metadata[f"{own}pooling_type"]
        metadata.pop(f"{own}classifier.output_labels", None)
        prompt = metadata.typed("tokenizer.chat_template.rerank", str, RERANK_PROMPT)
        return Pooling("last", {"score.weight": places.pop("cls.output.weight")}, prompt)
    if number == GGUF_LAST:
        del metadata[f"{own}pooling_type"]
        return Pooling("last")
    return None


class Classifier:
    """A reranker's last layers are so small that they run outside the core, on one pooled state at a time."""

    def __init__(self, pooling: Pooling, yes_and_no: list[int | None]) -> None:
        """`yes_and_no` are the tokens of those words, whose logits a decoder with no `score` compares."""
        with closing(Tensors(pooling.classifier)) as tensors:

            def read(name: str, rows: list[int | None] | None = None) -> tuple[Floats, Floats | float]:
                outputs, inputs = (1, *tensors.shape(f"{name}.weight"))[-2:]
                weight = tensors.matrix(f"{name}.weight", outputs, inputs)
                bias = tensors.vector(f"{name}.bias", outputs) if f"{name}.bias" in tensors else 0.0
                return weight.floats(None if rows is None else np.array(rows)), bias

            if "lm_head.weight" in tensors and None in yes_and_no:
                raise ModelError("this model cannot rerank, since it has no tokens for yes and no")
            self._dense = read("dense") if "dense.weight" in tensors else None
            self._score = read("lm_head", yes_and_no) if "lm_head.weight" in tensors else read("score")

    def logit(self, state: Floats) -> float:
        """Returns the log-odds that the document answers the query."""
        values = state.astype(np.float64)
        if self._dense:
            values = np.tanh((self._dense[0] * values).sum(axis=1) + self._dense[1])
        yes, *no = (self._score[0] * values).sum(axis=1) + self._score[1]
        return float(yes - sum(no))
