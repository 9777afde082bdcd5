"""Fitting one layer to what it should output, and rounding its weights so that the errors cancel.

Arrays have a leading group axis: inputs are [group, tap, row], outputs [group, channel, row] and
weights [group, channel, tap].
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_solve, cholesky

from qsurgeon.graph.ir import Array

DAMPING = 0.002
OUTLIER = 6  # times the mean error
BLOCK = 32


@dataclass(frozen=True)
class Rows:
    inputs: Array
    targets: Array
    low: Array
    high: Array
    """Beyond these bounds, all outputs are as good as each other."""

    def residual(self, weight: Array, bias: Array) -> tuple[Array, Array]:
        """What is missing from each output, and whether that output matters."""
        found = weight @ self.inputs
        found += bias
        np.clip(found, self.low, self.high, out=found)
        missing = self.targets - found
        matters = missing != 0
        # An input that was clipped leaves a rare large error, which must not steer the fit.
        limit = OUTLIER * np.abs(missing).sum(2, keepdims=True) / _count(matters)
        return np.clip(missing, -limit, limit, out=missing), matters

    def error(self, weight: Array, bias: Array) -> float:
        missing = self.residual(weight, bias)[0]
        return float(np.vecdot(missing, missing).sum(dtype=np.float64))

    def corrected(self, weight: Array, bias: Array) -> Array:
        """The bias that leaves no mean error."""
        missing, matters = self.residual(weight, bias)
        return bias + missing.sum(2, keepdims=True) / _count(matters)


def _count(matters: Array) -> Array:
    """The rows that matter in each channel, with a few added so that a silent channel stays as it is."""
    counts = [np.count_nonzero(row) for row in matters.reshape(-1, matters.shape[2])]
    return np.array(counts, np.float32).reshape(*matters.shape[:2], 1) + 0.02 * matters.shape[2]


def fit(
    weight: Array, bias: Array, rows: Rows, held: Rows, steps_of: Callable[[Array], Array] | None
) -> tuple[Array, Array, str]:
    """The best weights and bias as judged on the `held` rows, and the name of the method that gave them.

    With `steps_of`, which gives each channel's step, the weights returned are multiples of it.
    """
    plain = weight if steps_of is None else _nearest(weight, steps_of(weight))
    options = {"unchanged": (plain, bias), "bias corrected": (plain, rows.corrected(plain, bias))}
    mean = rows.inputs.mean(2, keepdims=True)
    order, factor = _factor(rows.inputs - mean)
    missing = rows.residual(weight, bias)[0]
    shift = missing.mean(2, keepdims=True)
    change = _solve(order, factor, (missing - shift) @ rows.inputs.swapaxes(1, 2))
    fitted = weight + change * _trust(weight, bias + shift, change, mean, held)
    refitted = fitted if steps_of is None else _round_with_feedback(fitted, steps_of(fitted), order, factor)
    options["refitted"] = refitted, rows.corrected(refitted, bias + shift + (weight - refitted) @ mean)
    best = min(options, key=lambda name: np.nan_to_num(held.error(*options[name]), nan=np.inf))
    return *options[best], best


def _nearest(weight: Array, steps: Array) -> Array:
    return np.rint(weight / steps).clip(-127, 127) * steps


def _factor(centred: Array) -> tuple[Array, Array]:
    """The taps from weakest to strongest, and the Cholesky factor of their damped covariance."""
    gram = centred @ centred.swapaxes(1, 2)
    taps, count = centred.shape[1:]
    power = np.einsum("gkk->gk", gram)
    order = np.argsort(power, axis=1, kind="stable")
    # With few rows for each tap, the covariance is mostly chance.
    damping = DAMPING + 0.3 * taps / count
    power += damping * (power + 0.1 * power.mean(1, keepdims=True)) + 1e-12
    if len(gram) == 1:  # NumPy would factor it in double precision
        return order, cholesky(gram[0].take(order[0], 0).take(order[0], 1).T, check_finite=False).T[None]
    gram = gram[np.arange(len(gram))[:, None, None], order[:, :, None], order[:, None, :]]
    return order, np.linalg.cholesky(gram)


def _solve(order: Array, factor: Array, right: Array) -> Array:
    right = np.take_along_axis(right, order[:, None], 2).swapaxes(1, 2)
    if len(factor) == 1:
        solution = cho_solve((factor[0].T, False), right[0], check_finite=False)[None]
    else:
        solution = np.linalg.solve(factor @ factor.swapaxes(1, 2), right)
    return np.take_along_axis(solution.swapaxes(1, 2), np.argsort(order)[:, None], 2)


def _trust(weight: Array, bias: Array, change: Array, mean: Array, held: Rows) -> np.float32:
    """How much of a change holds up on rows that it was not fitted on."""
    missing, matters = held.residual(weight, bias)
    effect = (change @ held.inputs - change @ mean) * matters
    return np.float32(np.clip(np.vdot(missing, effect) / (np.vdot(effect, effect) + 1e-30), 0, 1.5))


def _round_with_feedback(weight: Array, steps: Array, order: Array, factor: Array) -> Array:
    """Round the strongest tap first, and let each later one make up for the errors so far.

    With the covariance `L L'`, the output error is `|e L|^2`, whose term `k` involves only the taps
    from `k` on. So going backwards, each tap can be set to make its own term as small as possible.
    """
    exact = np.take_along_axis(weight / steps, order[:, None], 2).swapaxes(1, 2).copy()
    feedback = (factor / np.einsum("gkk->gk", factor)[:, None]).swapaxes(1, 2)
    # The largest weight sets the step, so it must stay where it is.
    peak = np.abs(exact) == np.abs(exact).max(1, keepdims=True)
    least, most = (np.where(peak, np.rint(exact), np.float32(end)) for end in (-127, 127))
    errors = np.zeros_like(exact)
    for end in range(exact.shape[1], 0, -BLOCK):
        start = max(end - BLOCK, 0)
        wanted = exact[:, start:end] + feedback[:, start:end, end:] @ errors[:, end:]
        for k in range(end - 1, start - 1, -1):
            value = wanted[:, k - start] + (feedback[:, k, None, k + 1 : end] @ errors[:, k + 1 : end])[:, 0]
            errors[:, k] = exact[:, k] - np.minimum(np.maximum(np.rint(value), least[:, k]), most[:, k])
    integers = np.rint(exact - errors).swapaxes(1, 2)
    return np.take_along_axis(integers, np.argsort(order)[:, None], 2) * steps
