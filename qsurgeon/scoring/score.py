"""A score, and the paired bootstrap interval of the difference between two."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qsurgeon.graph.ir import Array

RESAMPLES = 300


@dataclass(frozen=True)
class Score:
    value: float
    """On a scale of 0 to 100."""
    parts: dict[str, float] = field(default_factory=dict)
    """For fidelity, the score of each output and channel group."""
    resampled: tuple[float, ...] = field(default=(), repr=False)
    """The value on each bootstrap resample. All scores on one set use the same resamples."""


@dataclass(frozen=True)
class Difference:
    gain: float
    interval: tuple[float, float]
    """Holds the gain on unlimited samples of this kind with 95% confidence."""

    @property
    def clear(self) -> bool:
        return self.interval[0] > 0 or self.interval[1] < 0

    def to_json(self) -> dict[str, Any]:
        return {"gain": self.gain, "interval": list(self.interval), "clear": self.clear}


def resamples(groups: list[int]) -> Array:
    """Each sample's weight in the set itself (row 0) and in each resample. Copies are drawn together."""
    count, random = max(groups) + 1, np.random.default_rng(0)
    weights = np.ones((1 + RESAMPLES, len(groups)), np.float32)
    for row in weights[1:]:
        row[:] = np.bincount(random.integers(count, size=count), minlength=count)[groups]
    return weights


def difference(after: Score, before: Score, count: int) -> Difference:
    """Student's interval on the bootstrap standard error, for scores on `count` distinct samples.

    Percentiles of the resamples would need far more of them, and are too narrow on small sets.
    """
    from scipy.special import stdtrit

    gain = after.value - before.value
    if count < 2:
        return Difference(gain, (min(gain, -100.0), max(gain, 100.0)))
    error = np.subtract(after.resampled, before.resampled).std(ddof=1) * np.sqrt(count / (count - 1))
    # The floor keeps rounding in the last bit from counting as a clear difference.
    margin = float(stdtrit(count - 1, 0.975) * error) + (1e-9 if gain else 0)
    return Difference(gain, (gain - margin, gain + margin))
