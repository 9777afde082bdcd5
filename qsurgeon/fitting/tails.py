"""How far a channel may reach on samples that calibration did not have.

A channel's peak exceeds its observed maximum on about one new sample in `n + 1`, and a network has
thousands of channels, so some clip on every sample. The largest peaks seen are therefore taken as the
start of a tail, which prices any limit, inside or beyond what was observed. It falls as a power, not
exponentially: its length is known from a few peaks only, and a late channel may answer to a class that
calibration lacked.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from qsurgeon.graph.ir import Array
from qsurgeon.graph.model import Range

ROUNDING = 1 / (12 * 255**2)
"""The variance of rounding on a grid that spans 1."""
POWER = 7
"""The chance of passing `start` by `d` is `(1 + d / (POWER * length)) ** -POWER`."""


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
    def fit(cls, peaks: Array, span: Array, cap: float) -> Tail:
        """From the largest per-sample peaks, largest first, and the channels' whole spans."""
        start = peaks[-1]
        length = (peaks[:-1] - start).sum(0) / max(len(peaks) - 1, 1)
        # A few peaks give a noisy length, so each channel leans on what is typical of its tensor.
        typical = np.mean(length / (span + 1e-30)) * span
        return cls(np.minimum(peaks[0], cap), start, (length + typical) / 2, np.full_like(start, cap))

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
        start, length, cap, weight = (
            part.reshape(-1, 1) for part in (self.start, self.length, self.cap, weight)
        )
        beyond = limits - start
        chance = np.maximum(1 + beyond / (POWER * length + 1e-30), 0.1) ** (2 - POWER)
        # Inside `start` nothing is known of how many values there are, so cutting there is made dear.
        overshoot = 2 * length**2 * chance + 1e3 * np.minimum(beyond, 0) ** 2
        # Saturated values have no gradient to warn of what a tighter limit would do to them.
        barred = np.isfinite(cap) & (
            limits < np.minimum(start, cap) - 1e-4 * np.abs(start).clip(0, np.abs(cap))
        )
        return np.where(barred.any(0), np.inf, (weight * (limits < cap) * overshoot).sum(0))

    def best_limit(self, span: Array, exposure: float) -> Array:
        """Where a wider grid would start to cost more in rounding than it saves in clipping.

        `exposure` is the harm of a unit of `excess`, relative to a unit of error in every element.
        """
        ratio = exposure * self.length / (ROUNDING * (span + 3 * self.length) + 1e-30)
        lengths = POWER * (np.maximum(ratio, 1) ** (1 / (POWER - 1)) - 1)
        return np.minimum(self.start + self.length * lengths, self.cap)


@dataclass(frozen=True)
class Spread:
    """The channels of a rounded tensor. Arrays broadcast to it."""

    low: Tail
    high: Tail
    sensitivity: Array | None = None
    """The harm of an independent error of variance 1 in a channel; None in a gate or the decode."""
    exposure: float = 0
    """The harm of a unit of `Tail.excess`, relative to `sensitivity`."""

    def mapped(self, offset: Array | float, scale: Array | float) -> Spread:
        """The spread of `(value - offset) / scale`."""
        sensitivity = None if self.sensitivity is None else self.sensitivity * scale**2
        low, high = self.low.mapped(-offset, scale), self.high.mapped(offset, scale)
        return replace(self, low=low, high=high, sensitivity=sensitivity)

    def limits(self) -> tuple[Array, Array]:
        """The low and high that each channel would choose if it had a grid to itself."""
        if self.sensitivity is None:
            return -self.low.peak, self.high.peak
        span = self.high.start.clip(0) + self.low.start.clip(0)
        return -self.low.best_limit(span, self.exposure), self.high.best_limit(span, self.exposure)

    def seen(self) -> Range:
        return Range(float(-self.low.peak.max()), float(self.high.peak.max()))

    def whole(self) -> Range:
        """A range that holds what was seen and what is to be expected."""
        (low, high), seen = self.limits(), self.seen()
        return Range(min(float(low.min()), seen.low), max(float(high.max()), seen.high))
