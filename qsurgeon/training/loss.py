"""How far a student is from its teacher, at the heads and inside."""

from collections.abc import Sequence
from math import prod

import numpy as np

from qsurgeon.fitting.heads import Head
from qsurgeon.graph.ir import Array, Graph
from qsurgeon.graph.runtime import Session, Tensors
from qsurgeon.parallel import imap
from qsurgeon.training.backend import Tensor, tf
from qsurgeon.training.lesson import Lesson
from qsurgeon.training.network import Values
from qsurgeon.training.optimizer import Block

RARE = -2.0  # a channel whose logit is usually below this is a score
BACKGROUND = 0.1  # what a cell without any object counts for; the mean cell counts 1
REGRESSION_WEIGHT, LOGIT_WEIGHT = 3.0, 1.0
KNEE = 0.2  # errors beyond this many standard deviations count linearly


def _rows(x: Tensor) -> Tensor:
    """A tensor as [cells, channels]."""
    if len(x.shape) not in (2, 4):
        x = tf.transpose(x, (0, *range(2, x.ndim), 1))
    return tf.reshape(x, (-1, x.shape[-1]))


class OutputLoss:
    """Scores are matched as probabilities, and everything else as numbers where the teacher is confident."""

    def __init__(self, heads: Sequence[Head], seen: Sequence[Values]) -> None:
        """`seen` holds the teacher's heads on a few samples."""
        self._heads = heads
        logits = [self._logits(values) for values in seen]
        joined = {head.name: tf.concat([found[head.name] for found in logits], 0).numpy() for head in heads}
        self._scores: dict[str, Array] = {}
        for head in heads:
            level, spatial = joined[head.name].mean(0), len(joined[head.name]) > len(seen)
            rare = np.where(head.squashed, (level < RARE) | (len(level) == 1), level.max() < RARE - 1)
            self._scores[head.name] = (rare & spatial).astype(np.float32)
        confidences = [self._confidence(found, values) for found, values in zip(logits, seen, strict=True)]
        sure = {h.name: tf.concat([c[h.name][0] for c in confidences], 0).numpy() for h in heads}
        self._usual = float(np.concatenate(list(sure.values())).mean()) + 1e-6
        self._spreads = {}
        for name, values in joined.items():
            weights = np.broadcast_to(sure[name] + 1e-3 * self._usual, values.shape)
            centred = values - np.average(values, 0, weights)
            variance = np.average(centred**2, 0, weights)
            self._spreads[name] = np.sqrt((variance + variance.mean()) / 2 + 1e-12).astype(np.float32)

    def __call__(self, student: Values, teacher: Values) -> Tensor:
        ours, theirs = self._logits(student), self._logits(teacher)
        confidence = self._confidence(theirs, teacher)
        total, cells = 0.0, 0
        for name, scores in self._scores.items():
            found, wanted = ours[name], theirs[name]
            overall, others = confidence[name]
            if scores.any():
                chance = tf.sigmoid(wanted)
                divergence = tf.nn.softplus(found) - tf.nn.softplus(wanted) - chance * (found - wanted)
                total += tf.reduce_sum(divergence * scores * (others + BACKGROUND * self._usual))
            # Scores count as numbers too: low logits are all there is to learn rare classes from.
            miss = tf.sqrt(tf.square((found - wanted) / self._spreads[name]) + KNEE**2) - KNEE
            share = np.where(
                scores, LOGIT_WEIGHT / max(scores.sum(), 1), REGRESSION_WEIGHT / max((1 - scores).sum(), 1)
            )
            total += tf.reduce_sum(miss * share.astype(np.float32) * (overall + BACKGROUND * self._usual))
            cells += found.shape[0]
        return total / (cells * self._usual)

    def _logits(self, values: Values) -> Values:
        return {head.name: _rows(values[head.name]) * head.gain + head.shift for head in self._heads}

    def _confidence(self, logits: Values, values: Values) -> dict[str, tuple[Tensor, Tensor]]:
        """For each head, the teacher's top score in each cell, with and without the head's own.

        Heads on the same cells multiply, as objectness and class do.
        """
        tops = {
            name: tf.reduce_max(tf.sigmoid(logits[name]) * scores, 1, keepdims=True)
            for name, scores in self._scores.items()
            if scores.any()
        }
        found = {}
        for name, own in logits.items():
            ones = tf.ones((own.shape[0], 1))
            others = prod((t for n, t in tops.items() if n != name and t.shape == ones.shape), start=ones)
            found[name] = others * tops.get(name, 1.0), others
        return found


class FeatureLoss:
    """The squared error of inner tensors, each channel in units of its own spread.

    A pass may have scaled or shifted a channel, so each gets a gain and an offset, which are trained.
    """

    def __init__(self, lesson: Lesson, samples: Sequence[Tensors]) -> None:
        self._names = lesson.features
        self._ours, self._theirs = (
            _spreads(g, self._names, samples) for g in (lesson.student, lesson.teacher)
        )
        self.blocks = []
        for mean, _ in self._ours:
            same = np.tile(np.eye(2), (len(mean), 1, 1))
            self.blocks.append(Block(same[:, :1], np.ones((len(mean), 1)), same))

    def __call__(self, student: Values, teacher: Values) -> Tensor:
        total = tf.zeros(())
        for name, block, ours, theirs in zip(self._names, self.blocks, self._ours, self._theirs, strict=True):
            (mean, spread), (wanted_mean, wanted_spread) = ours, theirs
            gain = block.value[:, 0, 0] / spread
            offset = block.value[:, 0, 1] - gain * mean + wanted_mean / wanted_spread
            miss = tf.nn.bias_add(_rows(student[name]) * gain, offset) - _rows(teacher[name]) / wanted_spread
            total += tf.nn.l2_loss(miss) * (2 / miss.shape.num_elements() / len(self._names))
        return total


def _spreads(graph: Graph, names: Sequence[str], samples: Sequence[Tensors]) -> list[tuple[Array, Array]]:
    """The mean and the spread of each channel of each tensor."""
    if not names:
        return []
    session = Session(graph, names)

    def measure(sample: Tensors) -> list[Array]:
        return [
            np.array([f(x, (0, *range(2, x.ndim))) for f in (np.mean, np.var)])
            for x in session(sample).values()
        ]

    found = []
    for measured in zip(*imap(measure, samples), strict=True):
        means, variances = np.stack(measured, 1)
        variance = variances.mean(0) + means.var(0)
        # The floor keeps a channel that is nearly silent from counting as much as the others.
        floor = 0.1 * np.median(variance) + 1e-4 * variance.mean() + 1e-12
        found.append((means.mean(0), np.sqrt(variance + floor)))
    return found
