"""What the error made at some tensors costs: the float model, with only their real int8 errors added."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from qsurgeon.data.samples import Samples
from qsurgeon.diagnosis.errors import ErrorMeter
from qsurgeon.graph.ir import Array, Graph, Node, TensorType
from qsurgeon.graph.model import Model
from qsurgeon.graph.runtime import Session, Tensors
from qsurgeon.parallel import imap
from qsurgeon.progress import track
from qsurgeon.scoring.fidelity import Fidelity

Key = TypeVar("Key")


def measure_harm(
    model: Model, meter: ErrorMeter, samples: Sequence[Tensors], trials: Mapping[Key, Sequence[str]]
) -> dict[Key, float]:
    """The points of fidelity that each trial's tensors lose, with all else in float.

    They are really clipped: as an added error, clipping would count again at each copy of a tensor.
    """
    sets = list(dict.fromkeys(frozenset(names) for names in trials.values()))
    graph, tried = model.whole(), frozenset().union(*sets)
    inlets = {name: _add_inlets(graph, name) for name in meter.names if name in tried}

    def fed(name: str, error: Array | float, span: tuple[float, float]) -> Tensors:
        values = (np.asarray(value, np.float32) for value in (error, *span))
        return dict(zip(inlets[name], values, strict=True))

    session = Session(graph)
    silent = {inlet: value for name in inlets for inlet, value in fed(name, 0, (-np.inf, np.inf)).items()}
    clean = list(imap(lambda sample: session(sample | silent), samples))
    canvas = Samples.of(samples[:1]).canvas
    fidelity = Fidelity(clean, canvas.size if canvas else (1, 1))

    def measure(index: int) -> list[Tensors]:
        # Threads share the work on one sample, so that memory does not grow with the cores.
        sample, truth = samples[index], fidelity.expect(clean[index])
        run = meter.run(sample)
        errors = imap(lambda name: fed(name, meter.rounding(name, run, sample), meter.spans[name]), inlets)
        faults = dict(zip(inlets, errors, strict=True))
        feeds = (
            sample | silent | {k: v for name in names for k, v in faults[name].items()} for names in sets
        )
        return list(imap(lambda feed: fidelity.measure(session(feed), truth, index), feeds))

    records = [measure(index) for index in track(range(len(samples)), "Measuring harm", len(samples))]
    harms = {
        names: 100 - fidelity.total(found, np.ones((1, len(samples)))).item()
        for names, found in zip(sets, zip(*records, strict=True), strict=True)
    }
    return {key: harms[frozenset(names)] for key, names in trials.items()}


def _add_inlets(graph: Graph, tensor: str) -> list[str]:
    """New inputs: an error of any shape that is added to the tensor, and the limits it is clipped to."""
    kind = graph.types[tensor]
    inlets = [
        graph.add_input(graph.fresh(f"{tensor}/{role}"), TensorType(shape, kind.dtype))
        for role, shape in (("error", None), ("low", ()), ("high", ()))
    ]
    if graph.producer(tensor):
        clean, noisy = graph.rename(tensor, f"{tensor}/clean"), tensor
    else:
        clean, noisy = tensor, graph.fresh(f"{tensor}/noisy")
        graph.types[noisy] = kind
    for reader in graph.consumers(clean):
        graph.put(
            replace(reader, inputs=tuple(noisy if n == clean else n for n in reader.inputs)), infer=False
        )
    clipped = graph.add("Clip", [clean, *inlets[1:]], f"{tensor}/clipped")
    graph.put(Node("Add", (clipped, inlets[0]), (noisy,)), infer=False)
    return inlets
