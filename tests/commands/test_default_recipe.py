"""The default recipe on graphs unlike the usual detector, and on a real one."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import CORPUS, needs_corpus, parse

import qsurgeon
from qsurgeon.graph.intake import intake
from qsurgeon.graph.runtime import Session

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

IMAGE = "float[1,3,16,16] x"
SILU = "z = Conv<pads=[1,1,1,1]>(x, w, b)  s = Sigmoid(z)  a = Mul(z, s)"
GRAPHS = {
    "no layer": (IMAGE, "a = Relu(x)  y = Add(a, x)"),
    "one layer": (IMAGE, "y = Conv(x, w, b)"),
    "batch of two": ("float[2,3,16,16] x", f"{SILU}  y = Conv(a, p)"),
    "two inputs": (f"{IMAGE}, float[1,8,16,16] e", f"{SILU}  t = Add(a, e)  y = Conv(t, p)"),
    "uint8 pixels": ("uint8[1,3,16,16] u", f"f = Cast<to=1>(u)  x = Div(f, full)  {SILU}  y = Conv(a, p)"),
    "channels last": ("float[1,16,16,3] n", f"x = Transpose<perm=[0,3,1,2]>(n)  {SILU}  y = Conv(a, p)"),
    "flatten": (IMAGE, f"{SILU}  f = Flatten(a)  y = MatMul(f, wide)"),
    "vector": ("float[1,8] x", "h = MatMul(x, m)  r = Relu(h)  y = MatMul(r, m)"),
    "one number": (IMAGE, f"{SILU}  c = Conv(a, p)  y = ReduceMean<keepdims=0>(c)"),
    "1-D": (
        "float[1,3,32] x",
        "z = Conv(x, line)  r = Relu(z)  t = Transpose<perm=[0,2,1]>(r)  y = MatMul(t, m)",
    ),
    "dead branch": (IMAGE, f"{SILU}  d = Conv(a, zero)  r = Relu(d)  t = Add(r, a)  y = Conv(t, p)"),
    "dead output": (IMAGE, f"{SILU}  y = Conv(a, zero)"),
    "shared weight": (IMAGE, f"{SILU}  c = Conv(a, p)  r = Relu(c)  y = Conv(r, p)"),
    "constant in a Concat": (IMAGE, f"{SILU}  j = Concat<axis=1>(a, grid)  y = Conv(j, joined)"),
    "scores in a Concat": (IMAGE, f"{SILU}  j = Concat<axis=1>(a, s)  y = Conv(j, joined)"),
    "maximum": (IMAGE, f"{SILU}  c = Conv(a, p)  t = Max(a, c)  y = Conv(t, p)"),
    "spatial gate": (IMAGE, f"{SILU}  c = Conv(a, single)  g = Sigmoid(c)  t = Mul(a, g)  y = Conv(t, p)"),
    "product": (IMAGE, f"{SILU}  c = Conv(a, p)  t = Mul(a, c)  y = Conv(t, p)"),
    "padded": (IMAGE, f"{SILU}  t = Pad(a, pads, full)  y = Conv(t, p)"),
    "pixel shuffle": (IMAGE, f"{SILU}  t = DepthToSpace<blocksize=2>(a)  y = Conv(t, pair)"),
    "layer norm": (IMAGE, f"{SILU}  t = LayerNormalization(a, ones)  y = Conv(t, p)"),
    "attention": (
        IMAGE,
        f"{SILU}  t = Transpose<perm=[0,1,3,2]>(a)  q = MatMul(a, t)  n = Softmax(q)  v = MatMul(n, a)"
        "  y = Conv(v, p)",
    ),
}
CONSTANTS = {
    "w": (8, 3, 3, 3),
    "b": (8,),
    "p": (8, 8, 1, 1),
    "m": (8, 8),
    "wide": (2048, 4),
    "line": (8, 3, 3),
    "grid": (1, 8, 16, 16),
    "joined": (4, 16, 1, 1),
    "single": (1, 8, 1, 1),
    "pair": (4, 2, 1, 1),
    "zero": np.zeros((8, 8, 1, 1)),
    "ones": np.ones(16),
    "full": np.float32(255),
    "pads": np.array([0, 0, 1, 1, 0, 0, 1, 1]),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_is_close_to_float_and_not_clearly_below_the_baseline(name):
    inputs, nodes = GRAPHS[name]
    proto = parse(f"g ({inputs}) => (float[] y) {{ {nodes} }}", **CONSTANTS)
    graph, random = intake(proto).original, np.random.default_rng(0)

    def sample():
        dtypes = {n: graph.types[n].dtype for n in graph.inputs}
        return {
            n: (random.random(graph.shape(n)) * (1 if d.kind == "f" else 255)).astype(d)
            for n, d in dtypes.items()
        }

    calib, fresh, reference = [sample() for _ in range(32)], [sample() for _ in range(8)], Session(graph)
    expected = np.array([reference(s)["y"] for s in fresh])
    results = [qsurgeon.apply(recipe, proto, calib=calib, score=False) for recipe in ("none", "default")]
    plain, repaired = (np.abs(np.array([r.run(s)["y"] for s in fresh]) - expected).mean() for r in results)
    assert repaired <= 1.25 * plain + 3e-3 * np.abs(expected).mean() + 1e-9


@needs_corpus
def test_repairs_a_real_detector_by_the_corpus_scorer(tmp_path):
    def scorer(*words):
        command = [sys.executable, "-B", CORPUS / "score.py", "yolox_nano", *words]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    scorer("--calib-npy", tmp_path / "calib.npy")
    calib = np.load(tmp_path / "calib.npy")[:32]
    qsurgeon.apply(
        "default", CORPUS / "models/yolox_nano.onnx", calib=calib, score=False, output=tmp_path / "out"
    )
    assert float(scorer(tmp_path / "out").split()[-1]) > 24  # 25.6 in float, and about 10 with no passes
