"""How likely the model found each token of a prompt, in the form that is cached."""

import numpy as np
from numpy.typing import NDArray

from warmstate.core.sampling import MAX_LOGPROBS

NO_TOKEN = -1  # pads `top_tokens`, where fewer are possible

# A log-probability is a logit less the normaliser, in float64. A prompt's first token has a blank entry.
SCORE = np.dtype(
    [
        ("normaliser", np.float64),
        ("logit", np.float32),
        ("rank", np.int32),  # 1 for the likeliest
        ("top_tokens", np.int32, MAX_LOGPROBS),
        ("top_logits", np.float32, MAX_LOGPROBS),
    ]
)

Scores = NDArray[np.void]  # one SCORE a token
