"""Small graphs for tests, and the way to the corpus."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from qsurgeon.graph.runtime import Session, check_equal, noise

CORPUS = Path(os.environ.get("QSURGEON_CORPUS", Path(__file__).parents[2] / "shared" / "corpus"))
needs_corpus = pytest.mark.skipif(not (CORPUS / "cases.yaml").exists(), reason="set QSURGEON_CORPUS")


def parse(text, opset=20, seed=0, **constants):
    """An ONNX model from its text form. A constant is an array, or a shape to fill with random weights."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]>\n{text}')
    random = np.random.default_rng(seed)
    for name, value in constants.items():
        if isinstance(value, tuple):
            value = random.normal(size=value) / np.sqrt(np.prod(value[1:]))
        value = np.asarray(value)
        value = value.astype(np.float32) if value.dtype == np.float64 else value
        model.graph.initializer.append(numpy_helper.from_array(value, name))
    return model


def load(text, opset=20, seed=0, **constants):
    """The same, through intake."""
    from qsurgeon.graph.intake import intake

    return intake(parse(text, opset, seed, **constants)).model


def samples_for(model, count=16, seed=0):
    random = np.random.default_rng(seed)
    body = model.body
    return [
        {n: random.normal(size=body.shape(n)).astype(np.float32) for n in body.inputs} for _ in range(count)
    ]


def ops(graph):
    return [node.op for node in graph.nodes()]


def assert_same_outputs(before, after):
    for feed in [noise(before.body), *samples_for(before, 1)]:
        expected, actual = (Session(m.whole(), optimize=False)(feed) for m in (before, after))
        check_equal(expected, actual, "The rewrite", tolerance=2e-4)
