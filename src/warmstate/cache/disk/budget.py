"""The write budget spares the drive. It is a leaky bucket: each write fills it, and time drains it."""

from dataclasses import dataclass

DAY_SECONDS = 86_400
DAILY_BYTES = 100 << 30
DAILY_BURST_BYTES = 50 << 30  # This part may be written at once, since a day's work comes in a few hours.
BURST_BYTES = 1 << 30  # A rate that the user has chosen allows this burst.


@dataclass
class WriteBudget:
    bytes_per_second: float
    burst_bytes: float
    level_bytes: float = 0.0
    measured_at: float = 0.0

    @classmethod
    def of(cls, bytes_per_second: float | None, replicas: int = 1) -> "WriteBudget":
        """Returns one replica's share of this rate, or without a rate, of the daily default."""
        if bytes_per_second is not None:
            return cls(bytes_per_second / replicas, BURST_BYTES)
        return cls((DAILY_BYTES - DAILY_BURST_BYTES) / DAY_SECONDS / replicas, DAILY_BURST_BYTES / replicas)

    def ready_at(self, size_bytes: int) -> float:
        """Returns when a write of this size may begin. One that exceeds the burst needs an empty bucket."""
        excess = self.level_bytes - max(0.0, self.burst_bytes - size_bytes)
        return self.measured_at + excess / self.bytes_per_second if excess > 0 else 0.0

    def charge(self, size_bytes: int, now: float) -> None:
        if now > self.measured_at:
            self.level_bytes = max(0.0, self.level_bytes - (now - self.measured_at) * self.bytes_per_second)
        self.level_bytes += size_bytes
        self.measured_at = now
