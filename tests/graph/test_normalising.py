import numpy as np
import pytest
from helpers import load

from qsurgeon.graph.normalising import normalised_twice

RAMP = np.linspace(0, 1, 48, dtype=np.float32).reshape(1, 3, 4, 4)


@pytest.mark.parametrize(
    ("mean", "std", "right", "wrong"),
    [
        (0, 255, 255, 1),
        ((123, 117, 104), 1, 255, 1),
        (127.5, 128, 255, 1),
        (0.45, 0.22, 1, 255),
        (0, 1 / 255, 1, 255),
    ],
)
def test_only_samples_on_the_wrong_scale_are_named(mean, std, right, wrong):
    text = "g (float[1,3,4,4] x) => (float[] y) { c = Sub(x, mean) d = Div(c, std) y = Conv(d, w) }"
    body = load(text, mean=np.float32(mean).reshape(-1, 1, 1), std=np.float32(std), w=(2, 3, 1, 1)).body
    assert normalised_twice(body, [{"x": RAMP * right}]) == []
    (warning,) = normalised_twice(body, [{"x": RAMP * wrong}])
    assert f"'x' itself, which takes the calibration samples from 0..{wrong} " in warning


def test_a_graph_that_does_not_normalise_takes_any_scale():
    body = load("g (float[1,3,4,4] x) => (float[] y) { y = Conv(x, w) }", w=(2, 3, 1, 1)).body
    assert normalised_twice(body, [{"x": RAMP * 65535}]) == []
