"""Adam on whitened inputs, for layers whose BatchNorm has been folded away.

Such layers have channels of very different size and strongly correlated inputs, so no one step size
suits their weights. Each layer's weight and bias are therefore one matrix, which moves by

    spread * step @ basis.T

`spread` is the size of each output channel, `basis` centres and whitens the input, and `step` is Adam's
step in those units. The step size is then the share by which each output may change.
"""

from collections.abc import Sequence

import numpy as np

from qsurgeon.graph.ir import Array
from qsurgeon.training.backend import Tensor, tf

MOMENTUM, MEMORY = 0.9, 0.99
DAMPING = 0.1  # a direction with less than this share of a channel's variance is not enlarged further


def whitening(moments: Array, rows: int) -> Array:
    """From the second moments of inputs that end in a constant 1, the basis that centres and whitens them."""
    mean = moments[:, -1:, :-1]
    covariance = moments[:, :-1, :-1] - mean.mT @ mean
    variance = np.maximum(np.diagonal(covariance, axis1=1, axis2=2), 0)
    # A channel that was nearly silent on these samples may not be on others.
    spread = np.sqrt(variance + 0.02 * variance.mean() + 1e-3 * mean[:, 0] ** 2 + 1e-12)[:, :, None]
    values, vectors = np.linalg.eigh(covariance / spread / spread.mT)
    damping = DAMPING + min(len(values[0]) / rows, 1)  # from few rows, small eigenvalues are chance
    inverse = vectors / np.sqrt(np.maximum(values, 0) + damping)[:, None] / spread
    basis = np.zeros_like(moments)
    basis[:, :-1, :-1], basis[:, -1:, :-1], basis[:, -1, -1] = inverse, -mean @ inverse, 1
    return basis


class Block:
    """Matrices to train, as [groups, outputs, inputs], with the optimizer's state."""

    def __init__(self, value: Array, spread: Array, basis: Array) -> None:
        self.value = tf.Variable(value.astype(np.float32))
        self._mean, self._square = (tf.Variable(tf.zeros(value.shape)) for _ in range(2))
        self._spread = tf.constant(spread[:, :, None] / np.sqrt(value.shape[2]), tf.float32)
        self._basis = tf.Variable(basis.astype(np.float32), trainable=False)

    def step(self, gradient: Tensor, rate: Tensor) -> None:
        gradient = gradient @ self._basis * self._spread
        mean = self._mean.assign(MOMENTUM * self._mean + (1 - MOMENTUM) * gradient)
        square = self._square.assign(MEMORY * self._square + (1 - MEMORY) * tf.square(gradient))
        step = mean * tf.math.rsqrt(square + 1e-24) * (rate * self._spread)
        self.value.assign_sub(tf.matmul(step, self._basis, transpose_b=True))


class Optimizer:
    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks, self.count = blocks, 0
        self._apply = tf.function(self._step, autograph=False)

    def step(self, gradients: Sequence[Tensor], rate: float) -> None:
        """Take one step along the sum of some gradients, each of all the blocks end to end."""
        self.count += 1
        self._apply(tf.add_n(gradients), tf.constant(rate * np.sqrt(1 - MEMORY**self.count), tf.float32))

    def _step(self, flat: Tensor, rate: Tensor) -> None:
        flat = tf.where(tf.math.is_finite(flat), flat, 0.0)  # an overflow on one sample must not end it all
        pieces = tf.split(flat, [block.value.shape.num_elements() for block in self._blocks])
        for block, piece in zip(self._blocks, pieces, strict=True):
            block.step(tf.reshape(piece, block.value.shape), rate)
