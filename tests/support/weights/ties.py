"""In transformers, Qwen4's indexer breaks ties by position only when it is asked to."""

import sys
from functools import partial


def with_ties_by_position(model):
    code = sys.modules[type(model).__module__]
    if hasattr(code, "select_topk_indices"):
        code.select_topk_indices = partial(code.select_topk_indices, deterministic=True)
    return model
