"""Names the activation functions, in a form that every backend can read."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Activation:
    """`swish` and `clamped` are x * sigmoid(sharpness * x).

    `clamped` is gpt-oss's: x is at most `limit`, and what it gates is held within that and raised by 1.
    `soft_capped` is Inkling's: sigmoid(x) times x soft-capped at `limit`. What it gates is soft-capped too.
    """

    kind: Literal["identity", "sigmoid", "silu", "gelu", "relu2", "swish", "clamped", "soft_capped"]
    sharpness: float = 1.0
    limit: float = math.inf
    gated_limit: float = math.inf


IDENTITY = Activation("identity")
SIGMOID = Activation("sigmoid")
SILU = Activation("silu")
GELU = Activation("gelu")  # This is the approximation with tanh.
RELU2 = Activation("relu2")
