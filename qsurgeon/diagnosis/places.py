"""The places where a model rounds, each with the evidence on why it loses what it does.

A place is one int8 grid: the tensor that decides it, and all that are made on it or copied from it.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from qsurgeon.diagnosis.channels import channel_axis, channel_ranges
from qsurgeon.diagnosis.errors import ErrorMeter, TensorError, mean_square
from qsurgeon.fitting.sensitivity import Probe
from qsurgeon.graph.decode import decode_nodes
from qsurgeon.graph.grids import grid_owners
from qsurgeon.graph.ir import Array, Graph, Node
from qsurgeon.graph.kinds import Kinds, find_kinds
from qsurgeon.graph.model import Model, Range
from qsurgeon.graph.origins import origins, other_axes
from qsurgeon.graph.runtime import Tensors
from qsurgeon.parallel import imap
from qsurgeon.progress import track

UNLIKE = 4
"""How many times coarser a shared scale must make a part's step to be worth naming."""


@dataclass(frozen=True)
class Place:
    tensor: str
    members: list[str]
    """The tensors of the int8 run that are on this grid."""
    in_decode: bool
    span: Range
    step: float
    low: Array
    high: Array
    """Of each channel, in float."""
    influence: Array
    """How much an error in each channel matters to the outputs; all zero in the decode."""
    estimate: float
    """The harm to first order, which only picks the places worth measuring."""
    local: TensorError
    """Of the member that makes the largest error."""
    clipped: float
    """The share of that squared error which comes from values beyond the grid."""
    kinds: Kinds | None


def examine(
    model: Model, meter: ErrorMeter, samples: Sequence[Tensors], calibration: Sequence[Tensors]
) -> tuple[list[TensorError], list[Place]]:
    """The error of each tensor on `samples`, and the places."""
    body, names = model.body, meter.names
    owners = grid_owners(body)
    probe = Probe(model, dict.fromkeys([*names, *(owners[name] for name in names if name in owners)]))
    turns = track(range(len(samples)), "Tracing errors", len(samples))
    found = [_measure(body, meter, probe, samples[turn], turn) for turn in turns]
    del probe  # its sessions keep their memory
    table = np.mean([figures for figures, _ in found], axis=0)
    energies, harms = table[:, :-1], table[:, -1]
    rows = meter.rows(energies)
    members: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        members.setdefault(owners.get(name, name), []).append(index)
    joins = [name for name in members if body.producer(name, "Concat")]
    parts = [part for name in joins for part in origins(body, name) if part not in body.constants]
    channels = channel_ranges(body, [*members, *parts], calibration)
    ranges = {name: Range(float(low.min()), float(high.max())) for name, (low, high) in channels.items()}
    decode = {name for node in decode_nodes(body) for name in node.outputs}
    places = []
    for owner, indices in members.items():
        worst = max(indices, key=lambda index: energies[index, 1])
        low, high = channels[owner]
        places.append(
            Place(
                tensor=owner,
                members=[names[index] for index in indices],
                in_decode=owner in decode,
                span=meter.spans[names[worst]],
                step=rows[worst].step,
                low=low,
                high=high,
                influence=sum((np.ravel(weights.get(owner, 0)) for _, weights in found), np.zeros(len(low))),
                estimate=float(harms[indices].sum()),
                local=rows[worst],
                clipped=float(energies[worst, 3] / max(energies[worst, 1], 1e-30)),
                kinds=find_kinds(body, owner, ranges, UNLIKE) if owner in joins else None,
            )
        )
    return rows, places


def _measure(
    body: Graph, meter: ErrorMeter, probe: Probe, sample: Tensors, seed: int
) -> tuple[Array, Tensors]:
    """Each tensor's energies and first-order harm, and each channel's squared gradient.

    Threads share the work on one sample, so that memory does not grow with the cores.
    """
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(meter.run, sample)
        expected, gradients = probe(sample, seed)

    def figures(name: str) -> list[float]:
        local, energies = meter.compare(name, run.result(), expected)
        return [*energies, _first_order(gradients[name], local) if name in gradients else 0]

    weights = {n: np.square(g).sum(other_axes(g, channel_axis(body, n))) for n, g in gradients.items()}
    return np.array(list(imap(figures, meter.names))), weights


def _first_order(gradient: Array, error: Array) -> float:
    """The plain sum sees errors that add up, such as a bias; the sum of squares is far less noisy."""
    terms = gradient * error
    return (float(terms.sum(dtype=np.float64)) ** 2 + mean_square(terms) * terms.size) / 2


def maker_of(original: Graph, body: Graph, tensor: str) -> str:
    """How a user knows the place: by the node that computes it in the file they gave."""
    node: Node | None = original.producer(tensor) or body.producer(tensor)
    return str(node) if node else f"Input '{tensor}'"
