"""The scales that make rounding do the least harm.

With scales `s`, tensors on one grid have the step `(max(high / s) + max(-low / s)) / 255`, and their
rounding does the harm `step^2 / 12 * sum(sensitivity * s^2)`. A layer's row has the step
`max(|w| * s) / 127`, and does the harm `step^2 / 12 * sensitivity * sum(variance / s^2)`. The total is
convex in `log s`. At its minimum, for each variable, what grows with it balances what shrinks with
it, and a damped fixed-point iteration on that ratio gets there whatever the size of the terms.
"""

from dataclasses import dataclass

import numpy as np

from qsurgeon.graph.ir import Array

# A maximum is smoothed to a p-norm, with p rising through these.
SHARPNESS = (4,) * 8 + (8,) * 8 + (16,) * 12 + (32,) * 16
WEIGHT_SHARPNESS = 8
LARGEST_SCALE = 1e4
TINY = 1e-300


@dataclass(frozen=True)
class Activations:
    """One entry for each channel of each rounded tensor."""

    variable: Array
    grid: Array
    below: Array
    above: Array
    sensitivity: Array


@dataclass(frozen=True)
class Weights:
    """One layer. Arrays are [group, input], [group, output] or [group, output, input]."""

    inputs: Array
    outputs: Array
    powers: Array
    """Each connection's largest tap, to the power `WEIGHT_SHARPNESS`."""
    variance: Array
    """Of each input channel, times the number of taps."""
    sensitivity: Array


@dataclass(frozen=True)
class Balance:
    count: int
    activations: Activations
    weights: list[Weights]
    per_channel: bool

    def solve(self, free: Array, start: Array | None = None) -> Array:
        """The best scales, with 1 for every variable that is not `free`."""
        scales = np.ones(self.count) if start is None else np.where(free, start, 1)
        for sharpness in SHARPNESS:
            _, grows, shrinks = self._terms(scales, sharpness)
            step = ((shrinks + TINY) / (grows + TINY)) ** (1 / (max(sharpness, WEIGHT_SHARPNESS) + 2))
            scales = np.where(free, scales * np.clip(step, 0.25, 4), 1).clip(1 / LARGEST_SCALE, LARGEST_SCALE)
        return scales

    def harm(self, scales: Array) -> Array:
        """The expected harm, by the variable of the channel that suffers it."""
        return self._terms(scales, 256)[0]

    def _terms(self, scales: Array, sharpness: int) -> Array:
        """For each variable: its harm, and the rising and falling parts of half the total's slope."""
        a, terms = self.activations, np.zeros((3, self.count))
        s = scales[a.variable]
        (top, top_share), (bottom, bottom_share) = (
            _peak(end / s, a.grid, sharpness) for end in (a.above, a.below)
        )
        span = top + bottom + 1e-30
        harm = a.sensitivity * (s * span / 255) ** 2 / 12
        pull = np.bincount(a.grid, harm)[a.grid] * (top * top_share + bottom * bottom_share) / span
        for row, values in enumerate((harm, harm, pull)):
            terms[row] = np.bincount(a.variable, values, self.count)
        for layer in self.weights:
            self._add_weights(terms, layer, scales)
        return terms

    def _add_weights(self, terms: Array, w: Weights, scales: Array) -> None:
        inner, outer = scales[w.inputs], scales[w.outputs]
        lifted, lowered = inner**WEIGHT_SHARPNESS, outer**-WEIGHT_SHARPNESS
        rows = (w.powers @ lifted[..., None])[..., 0] * lowered + TINY
        peaks = rows if self.per_channel else np.full_like(rows, rows.sum())
        unit = w.sensitivity * (outer * peaks ** (1 / WEIGHT_SHARPNESS) / 127) ** 2 / 12
        signal = w.variance / inner**2
        by_row, by_input = unit * signal.sum(1, keepdims=True), signal * unit.sum(1, keepdims=True)
        pressure = (by_row if self.per_channel else by_row.sum()) / peaks
        grows = ((pressure * lowered)[:, None] @ w.powers)[:, 0] * lifted
        for row, values in enumerate((by_input, grows, by_input)):
            np.add.at(terms[row], w.inputs, values)
        if not self.per_channel:
            np.add.at(terms[1], w.outputs, by_row)
            np.add.at(terms[2], w.outputs, pressure * rows)


def _peak(values: Array, grid: Array, sharpness: int) -> tuple[Array, Array]:
    """For each entry, the smooth maximum over its grid and its own share in that."""
    largest = np.full(grid.max() + 1, 1e-30)
    np.maximum.at(largest, grid, values)
    powers = (values / largest[grid]) ** sharpness
    total = np.bincount(grid, powers)[grid] + TINY
    return largest[grid] * total ** (1 / sharpness), powers / total
