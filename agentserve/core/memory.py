"""A worker's one budget for the bodies that it reads and the task inputs that it holds."""

from __future__ import annotations

# Anything up to this size passes a full budget, so that uploads cannot keep ordinary work out.
SMALL = 64 * 1024


class MemoryBudget:
    """Counts bytes. Tasks keep to half of it, so that the other half is always there for bodies."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0

    @property
    def free(self) -> int:
        return self.size - self.used

    def take(self, amount: int) -> None:
        """Count that much as held, whether or not it fits."""
        self.used += amount

    def release(self, amount: int) -> None:
        self.used -= amount
