"""The cost of work outside the tower, for time estimates."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cost:
    """Work in units that do not depend on the hardware.

    Attributes:
        flop_count: The operations of a float32 matrix product that would take as long.
        step_count: Optimizer steps of a small layer, whose time is mostly overhead.
    """

    flop_count: float = 0
    step_count: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.flop_count + other.flop_count, self.step_count + other.step_count)
