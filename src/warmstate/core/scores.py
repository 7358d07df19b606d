"""A score says how likely the model found a token of a prompt. Scores are cached in this form."""

import numpy as np
from numpy.typing import NDArray

from warmstate.core.sampling import MAX_LOGPROBS

NO_TOKEN = -1  # This pads `top_tokens` where fewer tokens are possible.

# A log-probability is a logit less the normaliser, in float64. A prompt's first token has a blank entry.
SCORE = np.dtype(
    [
        ("normaliser", np.float64),
        ("logit", np.float32),
        ("rank", np.int32),  # The likeliest token has rank 1.
        ("top_tokens", np.int32, MAX_LOGPROBS),
        ("top_logits", np.float32, MAX_LOGPROBS),
    ]
)

Scores = NDArray[np.void]  # Each token has one SCORE.
