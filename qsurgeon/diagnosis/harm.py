"""What the error made at some tensors costs: the float model, with only their real int8 errors added."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from qsurgeon.data.samples import Samples
from qsurgeon.diagnosis.errors import ErrorMeter
from qsurgeon.graph.ir import Graph, Node, TensorType
from qsurgeon.graph.model import Model
from qsurgeon.graph.runtime import Session, Tensors
from qsurgeon.parallel import imap
from qsurgeon.progress import track
from qsurgeon.scoring.fidelity import Fidelity

Key = TypeVar("Key")


def measure_harm(
    model: Model, meter: ErrorMeter, samples: Sequence[Tensors], trials: Mapping[Key, Sequence[str]]
) -> dict[Key, float]:
    """The points of fidelity that each trial's tensors lose, with all else in float."""
    sets = list(dict.fromkeys(frozenset(names) for names in trials.values()))
    graph = model.whole()
    inlets = {name: _add_inlet(graph, name) for name in meter.names if any(name in names for names in sets)}
    session, silent = Session(graph), {inlet: np.zeros((), np.float32) for inlet in inlets.values()}
    clean = list(imap(lambda sample: session(sample | silent), samples))
    canvas = Samples.of(samples[:1]).canvas
    fidelity = Fidelity(clean, canvas.size if canvas else (1, 1))

    floats = Session(model.body, inlets)

    def measure(index: int) -> list[Tensors]:
        # Threads share the work on one sample, so that memory does not grow with the cores.
        sample, truth = samples[index], fidelity.expect(clean[index])
        run, expected = imap(lambda function: function(sample), (meter.run, floats))
        errors = imap(lambda name: meter.errors(name, run, expected.pop(name)).local, inlets)
        local = dict(zip(inlets, errors, strict=True))
        feeds = (sample | silent | {inlets[name]: local[name] for name in names} for names in sets)
        return list(imap(lambda feed: fidelity.measure(session(feed), truth, index), feeds))

    records = [measure(index) for index in track(range(len(samples)), "Measuring harm", len(samples))]
    harms = {
        names: 100 - fidelity.total(found, np.ones((1, len(samples)))).item()
        for names, found in zip(sets, zip(*records, strict=True), strict=True)
    }
    return {key: harms[frozenset(names)] for key, names in trials.items()}


def _add_inlet(graph: Graph, tensor: str) -> str:
    """A new input, of any shape, that is added to the tensor."""
    kind = graph.types[tensor]
    inlet = graph.add_input(graph.fresh(f"{tensor}/error"), TensorType(None, kind.dtype))
    if graph.producer(tensor):
        clean, noisy = graph.rename(tensor, f"{tensor}/clean"), tensor
    else:
        clean, noisy = tensor, graph.fresh(f"{tensor}/noisy")
        graph.types[noisy] = kind
    for reader in graph.consumers(clean):
        graph.put(
            replace(reader, inputs=tuple(noisy if n == clean else n for n in reader.inputs)), infer=False
        )
    graph.put(Node("Add", (clean, inlet), (noisy,)), infer=False)
    return inlet
