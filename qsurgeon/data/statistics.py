"""The range of each tensor over the calibration samples, reduced as they arrive."""

from collections.abc import Iterable, Sequence

import numpy as np

from qsurgeon.errors import Refused
from qsurgeon.graph.ir import Graph
from qsurgeon.graph.model import Model, Range
from qsurgeon.graph.runtime import Session, Tensors
from qsurgeon.parallel import imap
from qsurgeon.progress import track


def calibrate(model: Model, samples: Sequence[Tensors]) -> None:
    """Give every body tensor that has no range yet the observed one."""
    missing = [name for name in model.body.activations() if name not in model.ranges]
    if missing:
        model.ranges.update(observe(model.body, missing, samples))


def observe(graph: Graph, names: Iterable[str], samples: Sequence[Tensors]) -> dict[str, Range]:
    names = list(names)
    probe = graph.copy()
    ends = []
    for name in names:
        value = name if graph.types[name].dtype == np.float32 else probe.add("Cast", [name], "float", to=1)
        ends += [probe.add(op, [value], f"{name}/{op}", keepdims=0) for op in ("ReduceMin", "ReduceMax")]
    session = Session(probe, ends)
    low, high = np.full(len(names), np.inf), np.full(len(names), -np.inf)
    found = imap(lambda index: np.array(list(session(samples[index]).values())), range(len(samples)))
    for index, pairs in enumerate(track(found, "Calibrating", len(samples))):
        if not np.isfinite(pairs).all():
            name = names[np.flatnonzero(~np.isfinite(pairs))[0] // 2]
            raise Refused(
                f"Tensor '{name}' is not finite on calibration sample {index}, so it has no int8 scale. "
                "Check that the samples are preprocessed as the model expects."
            )
        low, high = np.minimum(low, pairs[0::2]), np.maximum(high, pairs[1::2])
    return {name: Range(float(a), float(b)) for name, a, b in zip(names, low, high, strict=True)}
