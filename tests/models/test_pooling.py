"""A model's files say how it embeds or reranks. What would not be applied is refused by name."""

import shutil

import pytest
import transformers

from tests.support import FIXTURES
from tests.support.weights import gguf_files
from tests.support.weights import pooling_models as made
from warmstate.api.options import EngineOptions
from warmstate.core.backend_choice import find_model
from warmstate.errors import ModelError
from warmstate.models.formats import encoder_tokenizers
from warmstate.models.formats.gguf import read_gguf

CLASSIFIER = transformers.AutoModelForSequenceClassification


@pytest.fixture
def decoder(tmp_path):
    return shutil.copytree(FIXTURES / "models/qwen3", tmp_path / "model")


@pytest.mark.parametrize(
    ("modules", "settings", "cause"),
    [
        (["Dense"], {"pooling_mode_lasttoken": True}, "Dense module"),
        ([], {"pooling_mode_max_tokens": True}, "'max_tokens'"),
        ([], {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}, "cls_token and mean_tokens"),
        ([], {"pooling_mode": "mean"}, "mean pooling is not supported"),
    ],
)
def test_a_pooling_that_would_not_be_applied_is_refused(decoder, modules, settings, cause):
    with pytest.raises(ModelError, match=cause):
        find_model(made.declare_pooling(decoder, *modules, **settings))


def test_the_flag_gives_a_chat_model_a_pooling_and_leaves_it_its_chat(decoder):
    assert find_model(decoder).pooling is None
    for flag, ranks in (("last", False), ("rank", True)):
        model = find_model(decoder, EngineOptions(pooling=flag))
        assert (model.pooling.kind, model.pooling.ranks, model.generates) == ("last", ranks, True)


def test_classifiers_that_are_no_rerankers_are_refused(tmp_path):
    with pytest.raises(ModelError, match="3 labels"):
        find_model(made.random_encoder(CLASSIFIER, "bert", tmp_path / "labels", num_labels=3))
    folder = made.random_encoder(CLASSIFIER, "bert", tmp_path / "reranker", num_labels=1)
    assert find_model(made.encoder_as_gguf(folder, tmp_path / "whole.gguf")).pooling.ranks
    with pytest.raises(ModelError, match="lacks the pooler"):
        find_model(
            made.encoder_as_gguf(folder, tmp_path / "m.gguf", **{"cls.weight": False, "cls.bias": False})
        )


def test_a_unigram_vocabulary_is_rebuilt_with_its_pair_form(tmp_path):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "▁a", "▁ab", "b", "c", "▁"]
    settings = {"model": "t5", "tokens": tokens, "token_type": [3, 3, 3, 2, 1, 1, 1, 1, 1]}
    settings |= {"scores": [0.0] * 4 + [-1.0, -5.0, -1.0, -1.0, -9.0]}
    settings |= {"add_space_prefix": True, "remove_extra_whitespaces": True}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    path = gguf_files.write(tmp_path / "m.gguf", {"general.architecture": "bert"} | metadata, {})
    tokenizer = encoder_tokenizers.build(read_gguf(path)[0].under("tokenizer.ggml."))
    assert tokenizer.encode("  ab   ac ", "az").ids == [0, 4, 6, 4, 7, 2, 2, 4, 3, 2]
