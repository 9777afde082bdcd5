"""How far a channel may reach on samples that calibration did not have.

A channel's peak exceeds its observed maximum on about one new sample in `n + 1`, and a network has
thousands of channels, so some clip on every sample. The largest peaks seen are therefore taken as the
start of an exponential tail, which prices any limit, inside or beyond what was observed.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from qsurgeon.graph.ir import Array

ROUNDING = 1 / (12 * 255**2)
"""The variance of rounding on a grid that spans 1."""


@dataclass(frozen=True)
class Tail:
    """One end of each channel of a tensor, measured outwards: the low end is negated."""

    peak: Array
    """The furthest value seen."""
    start: Array
    length: Array
    """The mean excess over `start` of the samples that pass it."""
    cap: Array
    """Values beyond this do not occur, or are all alike to their readers."""

    @classmethod
    def fit(cls, peaks: Array, span: Array, cap: Array) -> Tail:
        """From the largest per-sample peaks, largest first, and the channels' whole spans."""
        start = peaks[-1]
        length = (peaks[:-1] - start).sum(0) / max(len(peaks) - 1, 1)
        # A few peaks give a noisy length, so each channel leans on what is typical of its tensor.
        typical = np.mean(length / (span + 1e-30)) * span
        return cls(np.minimum(peaks[0], cap), start, (length + typical) / 2, np.broadcast_to(cap, start.shape))

    @classmethod
    def ending(cls, end: Array) -> Tail:
        """An end that is known, and is never cut."""
        return cls(end, end, np.zeros_like(end), end)

    def mapped(self, shift: Array | float, scale: Array | float) -> Tail:
        """The tail of `(value - shift) / scale`."""
        peak, start, cap = ((end - shift) / scale for end in (self.peak, self.start, self.cap))
        return replace(self, peak=peak, start=start, length=self.length / scale, cap=cap)

    def excess(self, limits: Array, weight: Array) -> Array:
        """For each limit, its squared overshoot by a sample that passes `start`, weighted and summed."""
        start, length, cap, weight = (part.reshape(-1, 1) for part in (self.start, self.length, self.cap, weight))
        beyond = limits - start
        chance = np.exp(np.minimum(-beyond / (length + 1e-30), 20))
        # Inside `start` nothing is known of how many values there are, so cutting there is made dear.
        overshoot = 2 * length**2 * chance + 1e3 * np.minimum(beyond, 0) ** 2
        return (weight * (limits < cap) * overshoot).sum(0)

    def best_limit(self, span: Array, exposure: float) -> Array:
        """Where a wider grid would start to cost more in rounding than it saves in clipping.

        `exposure` is the harm of a unit of `excess`, relative to a unit of error in every element.
        """
        ratio = exposure * self.length / (ROUNDING * (span + 3 * self.length) + 1e-30)
        return np.minimum(self.start + self.length * np.log(np.maximum(ratio, 1)), self.cap)
