"""Computes the frequencies of rotary position embeddings (RoPE), with each way of stretching them."""

import math

import numpy as np
from pydantic import Field

from warmstate.backends.matrix import Floats
from warmstate.backends.rotation import Rotation
from warmstate.errors import ModelError
from warmstate.models.config import Count, Natural, Positive, Settings


class Rope(Settings):
    rope_type: str | None = None
    type: str | None = None  # This is the older name of `rope_type`.
    rope_theta: Positive = 10000.0
    partial_rotary_factor: float = 1.0
    factor: Positive | None = None
    max_position_embeddings: Count = 2048
    original_max_position_embeddings: Count | None = None
    divisors: list[Positive] | None = None  # GGUF files carry Llama 3's scaling in this form.
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    attention_factor: Positive | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    mrope_section: list[Natural] = Field([11, 11, 10], min_length=3)  # The axes are time, height, width.

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"

    @property
    def context_length(self) -> int:
        """People turn YaRN on by adding it to a config, and leave its context as it was."""
        stretched = int(self._trained_length * self._stretch) if self.kind == "yarn" else 0
        return max(self.max_position_embeddings, stretched)

    @property
    def scale(self) -> float:
        """Returns the factor that multiplies the rotated values."""
        if self.kind != "yarn":
            return 1.0
        if self.attention_factor:
            return self.attention_factor
        growth = 0.1 * math.log(max(1.0, self._stretch))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def rotation(self, head_dim: int) -> Rotation:
        frequencies = self.frequencies(head_dim)
        # Height and width take every third pair, as far as their sections reach. Time takes the rest.
        axes = [
            pair % 3 if pair < 3 * self.mrope_section[pair % 3] else 0 for pair in range(len(frequencies))
        ]
        return Rotation(frequencies, self.scale, tuple(axes))

    def frequencies(self, head_dim: int) -> tuple[float, ...]:
        rotated = int(head_dim * self.partial_rotary_factor)
        if not 0 <= rotated <= head_dim:
            raise ModelError("in the model's config, 'partial_rotary_factor' must be from 0 to 1")
        width = head_dim if self.kind == "proportional" else rotated
        exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
        wavelengths = (self.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
        frequencies: Floats = np.float32(1) / wavelengths
        if self.kind == "linear":
            frequencies /= self._stretch
        elif self.kind == "proportional":  # The pairs span the whole head, and the slowest stand still.
            frequencies[rotated // 2 :] = 0
            frequencies /= self.factor or 1.0
        elif self.kind == "divisors":
            if len(self.divisors or ()) != len(frequencies):
                raise ModelError(f"the tensor rope_freqs.weight must have {len(frequencies)} values")
            frequencies /= np.array(self.divisors, np.float32)
        elif self.kind in ("llama3", "yarn"):
            kept = self._kept_by_yarn(width) if self.kind == "yarn" else self._kept_by_llama3(frequencies)
            frequencies *= kept + (1 - kept) / self._stretch
        elif self.kind not in ("default", "mrope"):  # Text rotates alike on one axis or three.
            raise ModelError(f"RoPE scaling of type {self.kind!r} is not supported")
        return tuple(frequencies.tolist())

    @property
    def _trained_length(self) -> int:
        return self.original_max_position_embeddings or self.max_position_embeddings

    @property
    def _stretch(self) -> float:
        if self.factor is None and self.kind != "yarn":
            raise ModelError("the model's config has no 'factor' for its RoPE scaling")
        return self.factor or self.max_position_embeddings / self._trained_length

    def _kept_by_llama3(self, frequencies: Floats) -> Floats:
        rotations = self.need("original_max_position_embeddings") * frequencies / (2 * math.pi)
        share = (rotations - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        return np.clip(share, 0, 1)

    def _kept_by_yarn(self, width: int) -> Floats:
        """Pairs that rotate often within the trained length keep their frequency (Peng et al., 2023)."""

        def pair_with(rotations: float) -> float:
            return width * math.log(self._trained_length / (2 * math.pi * rotations), self.rope_theta) / 2

        first, last = pair_with(self.beta_fast), pair_with(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, width - 1)
        ramp = (np.arange(width // 2, dtype=np.float32) - first) / (last - first or 0.001)
        return np.asarray(1 - np.clip(ramp, 0, 1), np.float32)
