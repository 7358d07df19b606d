import pytest

from warmstate.frontend.tokenizer import Tokenizer


@pytest.fixture(scope="package")
def tokenizer(model):
    return Tokenizer(model("tiny"))
