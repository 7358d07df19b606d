"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported.


@pytest.fixture(scope="session", autouse=True)
def like_a_gpu():
    from tests.backends.triton import interpreter

    with pytest.MonkeyPatch.context() as patch:
        if interpreter.DEVICE == "cpu":
            interpreter.mend_interpreter(patch)
            interpreter.use_gpu_paths(patch)
        yield
