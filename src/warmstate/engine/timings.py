"""How long a request took, under llama-server's names."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Timings:
    cache_n: int = 0  # prompt tokens that were restored
    prompt_n: int = 0  # and those computed
    prompt_ms: float = 0.0  # from leaving the queue to the first token
    predicted_n: int = 0
    predicted_ms: float = 0.0  # from the first token to the last
    draft_n: int = 0
    draft_n_accepted: int = 0

    @property
    def prompt_per_second(self) -> float:
        return _ratio(1000 * self.prompt_n, self.prompt_ms)

    @property
    def predicted_per_second(self) -> float:
        """The first token comes with the prompt, and does not count."""
        return _ratio(1000 * max(0, self.predicted_n - 1), self.predicted_ms)

    def as_json(self) -> dict[str, float]:
        figures = {
            **vars(self),
            "prompt_per_token_ms": _ratio(1000, self.prompt_per_second),
            "prompt_per_second": self.prompt_per_second,
            "predicted_per_token_ms": _ratio(1000, self.predicted_per_second),
            "predicted_per_second": self.predicted_per_second,
        }
        return {name: round(value, 3) for name, value in figures.items()}


def _ratio(above: float, below: float) -> float:
    return above / below if below else 0.0
