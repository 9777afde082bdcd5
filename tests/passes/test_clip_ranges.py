import numpy as np
import pytest
from helpers import load, samples_for
from hypothesis import given
from networks import after, chains, int8_error, network

from qsurgeon.graph.grids import assign_grids
from qsurgeon.graph.runtime import Session
from qsurgeon.passes import ClipRanges, Context
from qsurgeon.tflite.convert import convert
from qsurgeon.tflite.inner import Trace
from qsurgeon.tflite.run import TfliteRunner, operator_counts


@given(chains)
def test_leaves_the_graph_alone_and_gives_every_grid(steps):
    model = network(steps)
    clipped, _ = after(model, ClipRanges(), count=4)
    assert clipped.body.nodes() == model.body.nodes()
    assert all(0 < grid.scale < np.inf for grid in assign_grids(clipped.body, clipped.ranges).values())


@pytest.mark.parametrize(
    ("activation", "flat"), [("s = Sigmoid(z)  a = Mul(z, s)", -6.3), ("a = HardSwish(z)", -3)]
)
def test_a_negative_tail_that_the_activation_ignores_is_dropped(activation, flat):
    model = load(
        f"g (float[1,4,8,8] x) => (float[] y) {{ z = Conv(x, w, b)  {activation}  y = Conv(a, w2) }}",
        w=np.diag([1.0, 1, 1, 10]).reshape(4, 4, 1, 1),
        b=np.array([0.0, 0, 0, -100]),
        w2=(2, 4, 1, 1),
    )
    clipped, _ = after(model, ClipRanges())
    assert 1.05 * flat < clipped.ranges["z"].low < 0.9 * flat
    assert int8_error(model, clipped) < int8_error(model, model) / 3


def test_a_score_logit_keeps_room_above_what_calibration_saw():
    model = load(
        "g (float[1,4,8,8] x) => (float[] y) { z = Conv(x, w, b)  y = Sigmoid(z) }",
        w=(3, 4, 1, 1),
        b=np.full(3, -8.0),
    )
    assert after(model, ClipRanges())[0].ranges["z"].high >= 5


def test_a_dark_calibration_set_still_gives_exact_pixels():
    model = network(["relu"])
    pixels = np.random.default_rng(0).integers(0, 180, (8, 1, 3, 8, 8))
    ClipRanges().run(model, Context([{"x": (image / 255).astype(np.float32)} for image in pixels]))
    assert model.ranges["x"] == pytest.approx((0, 1))


def test_like_inputs_of_a_concat_get_one_range_and_need_no_requantizing():
    model, _ = after(network(["pointwise", "concat"], unevenness=1), ClipRanges())
    assert model.ranges["t0"] == model.ranges["t1c"]
    assert "QUANTIZE" not in operator_counts(convert(model))


def test_a_hard_gate_is_not_rounded_at_a_tie():
    text = "g (float[1,4,8,8] x) => (float[] y) { z = Conv(x, w)  a = HardSwish(z)  y = Conv(a, w) }"
    model, _ = after(load(text, w=2 * np.eye(4).reshape(4, 4, 1, 1)), ClipRanges())
    (add,) = model.body.nodes("Add")
    gate = model.body.sole_consumer(add.output).output
    found = Trace(model)(samples_for(model, 1)[0], [add.inputs[0], gate])
    np.testing.assert_allclose(found[gate], np.clip(found[add.inputs[0]] + 0.5, 0, 1), atol=1e-5)
    assert "MINIMUM" not in operator_counts(convert(model))


@pytest.mark.parametrize("shift", [1.5, 2.0, 2.5, 3.0])
def test_a_mean_is_not_biased_by_its_inputs_zero_point(shift):
    text = "g (float[1,32,16,16] x) => (float[] y) { t = Add(x, shift)  y = GlobalAveragePool(t) }"
    model = load(text, shift=np.full((32, 1, 1), shift))
    runner = TfliteRunner(convert(after(model, ClipRanges())[0]), kernels="builtin")
    errors = [runner(sample)["y"] - Session(model.body)(sample)["y"] for sample in samples_for(model, 16)]
    assert abs(np.mean(errors)) < 0.1 * runner.outputs["y"].scale
