"""What matters at the end of a network, judged without knowing its task.

A detector is right or wrong at the few cells where it is confident, and a classifier at its top
logits. Both show in the structure and the values of the last learned layers' outputs.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax

from qsurgeon.graph.decode import head_tensors
from qsurgeon.graph.elements import REARRANGING, compress, rearrange
from qsurgeon.graph.ir import Array, Graph, Node
from qsurgeon.graph.model import Model
from qsurgeon.graph.ops import along_channels
from qsurgeon.graph.runtime import Tensors

LOGIT_REACH = 9.0  # sigmoid(-9) is 0.0001, below any score that is kept
SURE_LOGIT = 5.0  # what a score may reach on an image of a class that calibration lacked
SCORE_SPREAD = 0.7  # a logit error of this size counts like one standard deviation of a regression
HEADROOM = 0.1


@dataclass(frozen=True)
class Head:
    """An output of the learned part. The decode sees `gain * value + shift`, by Sigmoid if `squashed`."""

    name: str
    squashed: Array
    gain: Array
    shift: Array

    def logits(self, values: Array) -> Array:
        """[channels, positions], in the units that the decode sees."""
        rows = np.moveaxis(values, 1, 0).reshape(len(self.gain), -1)
        return rows * self.gain[:, None] + self.shift[:, None]

    def bounds(self, low: Array, high: Array) -> tuple[Array, Array]:
        """The span that each channel needs, given the observed one: room at the top, no useless tail."""
        low, high = low * self.gain + self.shift, high * self.gain + self.shift
        room = HEADROOM * (high - low)
        # A channel that mostly says no is a score, whether or not the graph applies its Sigmoid.
        score = (low < -SURE_LOGIT) & (low + high < 0)
        top = np.where(score, np.where(self.squashed, SURE_LOGIT, high.max()), -np.inf)
        low, high = low - room / 2, np.maximum(high + room, top)
        reach = np.where(self.squashed, LOGIT_REACH, np.inf)
        low, high = (np.clip(end, -reach, reach) for end in (low, high))
        return (low - self.shift) / self.gain, (high - self.shift) / self.gain


def find_heads(model: Model) -> list[Head]:
    body, whole = model.body, model.whole()
    names = list(dict.fromkeys(filter(None, (_with_channels(body, name) for name in head_tensors(body)))))
    sizes = [body.shape(name)[1] for name in names]
    starts = np.cumsum([0, *sizes])
    # Each element of the decode as (channel, gain, shift); channel -1 comes from no head.
    found = np.array([np.zeros(starts[-1]), np.ones(starts[-1]), np.zeros(starts[-1])], np.float32)
    originals = np.arange(starts[-1])
    unscaled = np.ones((), np.float32), np.zeros((), np.float32)
    traces: dict[str, list[Array]] = {}
    for name, start, size in zip(names, starts, sizes, strict=False):
        ids = along_channels(np.arange(start, start + size, dtype=np.int32), len(body.shape(name)))
        traces[name] = [ids, *unscaled]
    for node in whole.ancestors(whole.outputs, names):
        if traces.keys().isdisjoint(node.inputs) or not all(whole.types[n].static for n in node.outputs):
            continue
        traces.update(_follow(whole, node, traces))
        if averages := _averages(whole, node, traces):
            copies = traces[node.inputs[0]][0]
            originals[copies] = copies[..., :1]
            traces[node.output] = [copies[..., 0], *unscaled]
        squashes = node.op == "Sigmoid"
        if trace := traces.get(node.inputs[0] if squashes else node.output):
            ids, gain, shift = np.broadcast_arrays(*trace)
            # Besides a Sigmoid's input, per-channel arithmetic counts: it gives a head its old units back.
            if squashes or ((averages or node.op in ("Mul", "Add")) and ids.size <= max(sizes)):
                used = (ids >= 0) & (gain > 0)
                found[0, ids[used]], found[1, ids[used]], found[2, ids[used]] = (
                    squashes,
                    gain[used],
                    shift[used],
                )
    parts = np.split(found[:, originals], starts[1:-1], axis=1)
    return [Head(name, part[0] > 0, part[1], part[2]) for name, part in zip(names, parts, strict=False)]


def _with_channels(body: Graph, name: str) -> str | None:
    """The float tensor itself or, if it has been reduced to less than a matrix, the one it came from."""
    while len(body.shape(name)) < 2 and (node := body.producer(name)):
        name = body.variables(node)[0]
    return name if len(body.shape(name)) > 1 and body.types[name].dtype == np.float32 else None


def _averages(graph: Graph, node: Node, traces: dict[str, list[Array]]) -> bool:
    """Whether the node takes the mean of a channel's copies, as the tail does after `widen_channels`."""
    if node.op != "ReduceSum" or graph.shape(node.output) != graph.shape(node.inputs[0])[:-1]:
        return False
    ids, gain, shift = traces[node.inputs[0]]
    return bool(ids.min() >= 0 and gain.ndim and np.allclose(gain.sum(-1), 1) and not shift.any())


def _follow(graph: Graph, node: Node, traces: dict[str, list[Array]]) -> dict[str, list[Array]]:
    if node.op in ("Mul", "Add") and (pair := graph.with_constant(node)):
        (ids, gain, shift), value = traces[pair[0]], pair[1]
        return {
            node.output: [ids, gain * value, shift * value]
            if node.op == "Mul"
            else [ids, gain, shift + value]
        }
    if node.op not in REARRANGING:
        return {}
    blank = np.full(3, -1, np.int8)
    moved = [
        rearrange(graph, node, {n: traces.get(n, blank)[part] for n in node.inputs}) for part in range(3)
    ]
    parts = [arrays for arrays in moved if arrays]
    return {
        name: [compress(part) for part in trace]
        for name, *trace in zip(node.outputs, *parts, strict=False)
        if trace
    }


def importance(heads: list[Head], values: Tensors) -> Tensors:
    """For one sample, the cost of a unit of squared error in each element of each head.

    Scores and everything else get equal totals, such that an error as large as the signal costs 1.
    """
    return appraise(heads, values)[0]


def appraise(heads: list[Head], values: Tensors) -> tuple[Tensors, float]:
    """The `importance`, and how much is at stake in the sample: the sum of its undecided scores."""
    logits = {head.name: head.logits(values[head.name]) for head in heads}
    is_score = {head.name: _is_score(head, logits[head.name]) for head in heads}
    chances = {name: expit(rows[is_score[name]]) for name, rows in logits.items()}
    confidence = _confidence(chances)
    score_shares, other_shares = {}, {}
    for name, rows in logits.items():
        focus = confidence.get(rows.shape[1], np.ones(1, np.float32)) ** 2
        score_shares[name] = (chances[name] * (1 - chances[name])) ** 2 * np.sqrt(focus)
        others = rows[~is_score[name]]
        if rows.shape[1] == 1 and len(others):
            focus = softmax(others) + 1 / len(others)
        other_shares[name] = np.broadcast_to(focus / max(len(others), 1), others.shape)
    totals = [sum(float(s.sum()) for s in shares.values()) + 1e-30 for shares in (score_shares, other_shares)]
    costs = {}
    for head in heads:
        rows, score = logits[head.name], is_score[head.name]
        spread = rows.var(1, keepdims=True) if rows.shape[1] >= 16 else np.full((len(rows), 1), rows.var())
        spread = spread + 0.01 * spread.mean() + 1e-4 * np.square(rows).mean() + 1e-20
        cost = np.empty_like(rows)
        cost[score] = score_shares[head.name] / (totals[0] * SCORE_SPREAD**2)
        cost[~score] = other_shares[head.name] / (totals[1] * spread[~score])
        first, _, *rest = values[head.name].shape
        costs[head.name] = np.moveaxis((cost * head.gain[:, None] ** 2).reshape(-1, first, *rest), 0, 1)
    return costs, totals[0]


def _is_score(head: Head, logits: Array) -> Array:
    """Channels that are logits of something rare; a lone squashed channel, such as a mask, counts too."""
    if logits.shape[1] == 1:
        return np.zeros(len(logits), bool)
    level = logits.mean(1)
    return np.where(head.squashed, (level < -2) | (len(logits) == 1), level.max() < -3)


def _confidence(chances: dict[str, Array]) -> dict[int, Array]:
    """How sure the model is of each cell, by the number of cells. Objectness and class multiply."""
    maps: dict[int, Array] = {}
    for rows in chances.values():
        if len(rows):
            maps[rows.shape[1]] = maps.get(rows.shape[1], 1) * rows.max(0)
    return maps
