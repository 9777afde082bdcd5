import os
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from helpers import load
from lowering import calibrated, converted, one

from qsurgeon.graph.ir import ints
from qsurgeon.passes import available
from qsurgeon.tflite import fallback
from qsurgeon.tflite.fallback import check_target
from qsurgeon.tflite.targets import TARGETS

IMAGE = (1, 4, 8, 8)
CONSTANTS = {
    "w": (4, 4, 3, 3),
    "grouped": (4, 2, 3, 3),
    "half": np.array([1, 1, 0.5, 0.5]),
    "dense": (3, 256),
}
FITS = """a = Conv<pads=[1,1,1,1]>(x, w) h = HardSwish(a) g = Conv<group=2, pads=[1,1,1,1]>(h, grouped)
    l = LeakyRelu(g) p = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(l)
    d = Resize<mode="linear">(l, , half) y = Add(p, d)"""
FALLS = "a = Conv(x, w) picked = Gather<axis=1>(a, picks) y = Conv(picked, w)"


def model_of(body):
    model = load(one(IMAGE, body), picks=ints(3, 0, 2, 1), twice=ints(1, 1, 2, 1), **CONSTANTS)
    calibrated(model)
    return model


def needs(module):
    return pytest.mark.skipif(not find_spec(module), reason=f"{module} is an optional extra")


def test_targets_name_exact_passes():
    assert all(available()[name].exact for target in TARGETS.values() for name in target.passes)


@pytest.mark.parametrize(
    ("body", "target", "has", "lacks"),
    [
        ("y = HardSwish(x)", "ethos-u", "HARD_SWISH", "MUL"),
        ("y = HardSwish(x)", "litert", "MUL", "HARD_SWISH"),
        ("y = HardSwish(x)", "edgetpu", "MUL", "HARD_SWISH"),
        ("y = LeakyRelu(x)", "edgetpu", "MAXIMUM", "LEAKY_RELU"),
        ("y = Conv<group=2>(x, grouped)", "tflite-micro", "CONCATENATION", None),
        ("y, z = Split<axis=1, num_outputs=2>(x)", "tidl", "STRIDED_SLICE", "SLICE"),
        ("y = Tile(x, twice)", "tflite-micro", "CONCATENATION", "TILE"),
        ("y = ConvTranspose<strides=[3,3]>(x, w)", "ethos-u", "CONV_2D", "TRANSPOSE_CONV"),
        ("f = Flatten(x) y = Gemm<transB=1>(f, dense)", "edgetpu", "CONV_2D", "FULLY_CONNECTED"),
    ],
)
def test_a_target_steers_lowering(body, target, has, lacks):
    counts = converted(model_of(body), target)
    assert has in counts
    assert lacks not in counts


@pytest.mark.parametrize(
    ("target", "body", "reason"),
    [
        ("tidl", "y = MaxPool<kernel_shape=[5,5]>(x)", "pools are validated only"),
        ("tidl", "y = Conv<strides=[1,2]>(x, w)", "same along both axes"),
        ("edgetpu", "y = Conv<dilations=[1,2]>(x, w)", "same along both axes"),
        ("edgetpu", "y = Softmax<axis=1>(x)", "one vector"),
        ("ethos-u", "y = Resize(x, , half)", "must grow"),
        ("tflite-micro", "y = Gelu(x)", "has no GELU"),
    ],
)
def test_the_table_lists_fallbacks_by_node(monkeypatch, target, body, reason):
    monkeypatch.setattr(fallback, "find_spec", lambda name: None)
    monkeypatch.setenv("PATH", "")
    check = check_target(model_of(body), target)
    (found,) = check.to_json()["fallbacks"]
    assert found["node"].endswith("'y'")
    assert reason in found["reason"]
    assert "table only" in check.method


@needs("ethosu")
def test_vela():
    fits, falls = (check_target(model_of(body), "ethos-u") for body in (FITS, FALLS))
    assert (fits.method, fits.fallbacks) == ("Compiled by Vela for ethos-u55-256.", [])
    assert falls.fallbacks == [("Gather 'picked'", "GATHER", "ethos-u has no GATHER")]


@needs("tflite_micro")
def test_tflite_micro():
    check = check_target(model_of(FITS), "tflite-micro")
    assert check.error is None
    assert check.steps <= 1
    rejected = check_target(model_of("y = Gelu(x)"), "tflite-micro")
    assert "GELU" in rejected.error
    assert [found.node for found in rejected.fallbacks] == ["Gelu 'y'"]


@pytest.mark.skipif(os.name != "posix", reason="the stand-in is a script")
def test_edgetpu_compiler_is_used_when_on_path(monkeypatch, tmp_path):
    """The stand-in maps nothing, and says so as the real compiler does."""
    script = tmp_path / "edgetpu_compiler"
    script.write_text(
        f"#!{sys.executable}\nimport shutil, sys\nshutil.copy(sys.argv[-1], 'model_edgetpu.tflite')\n"
        "print('TANH      1      More than one subgraph is not supported')\n"
    )
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    check = check_target(model_of("y = Tanh(x)"), "edgetpu")
    assert check.method == "Compiled by edgetpu_compiler."
    assert ("Tanh 'y'", "TANH", "More than one subgraph is not supported") in check.fallbacks
