"""Image folders and bare inputs, for tests of data and scoring."""

import cv2
import numpy as np

from qsurgeon.data.images import InputSpec
from qsurgeon.data.sources import open_samples
from qsurgeon.graph.ir import Graph, TensorType


def takes(dtype=np.float32, **shapes):
    """A graph that has only inputs, which is all that samples depend on."""
    graph = Graph()
    for name, shape in (shapes or {"x": (1, 3, 16, 16)}).items():
        graph.add_input(name, TensorType(shape, np.dtype(dtype)))
    return graph


def photo(seed, height=24, width=32):
    """A smooth BGR image."""
    return cv2.resize(np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8), (width, height))


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix.lower(), image)[1].tobytes())
    return path


def folder_of(folder, names, graph=None, **spec):
    for seed, name in enumerate(names):
        save(folder / name, photo(seed))
    return open_samples(folder, graph or takes(), InputSpec(**spec))


def replay(outputs):
    """Samples, and a runner that gives `outputs[i]` for sample i."""
    samples = [{"x": np.full((1, 3, 64, 64), index, np.float32)} for index in range(len(outputs))]
    return samples, lambda feed: outputs[int(feed["x"].flat[0])]
